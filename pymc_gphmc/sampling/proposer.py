"""The transition kernel that supplies the proposals for exact draws."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import logsumexp

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.resampling import Proposal
from pymc_gphmc.mcmc.target import Target, acceptance_probability, zero_if_undefined
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior

_N_TUNING_DRAWS = 512


@dataclass(frozen=True)
class Proposer:
    """The fixed kernel that all chains share, and the surrogate `q` that its walkers start from.

    Wherever the kernel can resample, its target is q plus a little of the heavy-tailed proposal,
    which makes a defensive mixture (Hesterberg 1995). A chain can then reach and leave any place
    that the surrogate has got wrong.
    """

    kernel: TransitionKernel
    q: SurrogatePosterior
    error: float  # of q's log density, in nats

    @classmethod
    @sampler_arithmetic()
    def tuned(
        cls, q: SurrogatePosterior, error: float, acceptance: float, *, moves_all: bool = False
    ) -> "Proposer":
        """Return a proposer whose target is wider than q, the more so the poorer q is.

        `error` and `acceptance` are those that were measured on q's last batch. Integers that the
        simulator does not read stay as they are, unless `moves_all` is set.
        """
        if q.ladder:  # A temperature ladder leads to q itself, and to no wider density.
            return cls(q.kernel, q, error)
        rng = np.random.default_rng(0)
        draws = q.pooled_draws(_N_TUNING_DRAWS, rng)
        mode = q.modes[0]
        # A chain sticks wherever q is too low, and wherever a noisy estimate of p came out high.
        # A wider q eases both, but must not cause more rejections than q does already. The bound
        # by the acceptance rate keeps one bad call in a tail, which inflates `error`, from
        # spoiling the proposals in the bulk.
        nats = min(error, error**2, 1 / (acceptance + 1e-300) - 1) + min(q.density.noise, 1) / 4
        target = q.density.broadened(nats, draws).target
        kernel = q.kernel
        moved = mode.joint | moves_all
        proposal = kernel.proposal
        if proposal and np.array_equal(moved, mode.joint):
            # The defensive component leaves the walkers' density nowhere zero. It has 3% to 25% of
            # q's mass: the worse the surrogate, the further too low it may be somewhere.
            # A proposal that mostly misses q, as it does a thin sheet, would miss those places too.
            log_mass, overlap = _log_mass_and_overlap(target, proposal, draws, rng)
            share = 0.03 + min(error / 2, 0.22) * min(2 * overlap, 1)
            log_weight = np.log(share) + log_mass
            target = target._replace(reshape=partial(_defensive_logp, proposal, log_weight))
        integers = np.flatnonzero(moved & ~mode.continuous)
        return cls(replace(kernel, target=target, integers=integers), q, error)


def _log_mass_and_overlap(
    target: Target, proposal: Proposal, draws: Array, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the log of `target`'s integral, and the share of its mass that `proposal` has too.

    The integral is the lower of two importance-sampling estimates, because one that was too high
    would let the defensive component swamp the target.
    """
    forwards = proposal.candidates(draws, 1, target, rng).log_weight
    backwards = -proposal.weigh(draws, target.logp(draws)).log_weight
    log_n = np.log(len(draws))
    log_mass = min(logsumexp(forwards) - log_n, log_n - logsumexp(backwards[backwards < np.inf]))
    log_mass = max(log_mass, -1e10)
    return log_mass, float(acceptance_probability(forwards - log_mass).mean())


def _defensive_logp(proposal: Proposal, log_weight: float, positions: Array, logp: Array) -> Array:
    """Return the log density of the defensive mixture, in which `proposal` has this log weight."""
    return np.logaddexp(zero_if_undefined(logp), log_weight + proposal.logpdf(positions))
