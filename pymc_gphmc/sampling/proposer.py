"""Proposals for exact draws, from a frozen surrogate."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import logsumexp

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.resampling import Proposal
from pymc_gphmc.mcmc.target import Target, zero_if_undefined
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior

_N_TUNING_DRAWS = 512


@dataclass(frozen=True)
class Proposer:
    """The frozen kernel that all chains share, and the surrogate `q` that its walkers start from.

    Wherever it can resample, its density is q plus a little of the heavy-tailed proposal: a
    defensive mixture (Hesterberg 1995). So a chain can reach and leave any place that the
    surrogate has got wrong.
    """

    kernel: TransitionKernel
    q: SurrogatePosterior
    error: float  # of q's log density, in nats

    @classmethod
    @sampler_arithmetic()
    def tuned(
        cls, q: SurrogatePosterior, error: float, acceptance: float, *, moves_all: bool = False
    ) -> "Proposer":
        """Given the `error` and `acceptance` of q's last batch.

        Integers that the simulator does not read stay as they are, unless it `moves_all`.
        """
        if q.ladder:  # It leads to q, and to no other density.
            return cls(q.kernel, q, error)
        rng = np.random.default_rng(0)
        draws = q.pooled_draws(_N_TUNING_DRAWS, rng)
        mode = q.modes[0]
        # A chain waits wherever q is too low, and at each lucky estimate. A wider q eases both,
        # but must not cost more rejections than q has already.
        nats = min(error, error**2, 1 / (acceptance + 1e-300) - 1) + min(q.density.noise, 1) / 4
        target = q.density.broadened(nats, draws).target
        kernel = q.kernel
        moved = mode.joint | moves_all
        proposal = kernel.proposal
        if proposal and np.array_equal(moved, mode.joint):
            # The worse the surrogate, the lower it may be somewhere, and the more defence is worth.
            level = np.log(min(0.03 + error / 2, 0.25)) + _log_mass(target, proposal, draws, rng)
            target = target._replace(reshape=partial(_defended, proposal, level))
        integers = np.flatnonzero(moved & ~mode.continuous)
        return cls(replace(kernel, target=target, integers=integers), q, error)


def _log_mass(target: Target, proposal: Proposal, draws: Array, rng: np.random.Generator) -> float:
    """Of `target`, by importance sampling each way. Too high a figure would drown it."""
    forwards = proposal.candidates(draws, 1, target, rng).log_weight
    backwards = -proposal.weigh(draws, target.logp(draws)).log_weight
    log_n = np.log(len(draws))
    log_mass = min(logsumexp(forwards) - log_n, log_n - logsumexp(backwards[backwards < np.inf]))
    return max(log_mass, -1e10)


def _defended(proposal: Proposal, level: float, positions: Array, logp: Array) -> Array:
    return np.logaddexp(zero_if_undefined(logp), level + proposal.logpdf(positions))
