"""Proposals for exact chains, from a frozen surrogate."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.interweaving import Inputs, Interweaving
from pymc_gphmc.mcmc.kernel import Kernel
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.resampling import Proposal
from pymc_gphmc.mcmc.target import zero_if_undefined
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.approximation import Approximation

_N_TUNING_DRAWS = 512


@dataclass(frozen=True)
class Proposer:
    """The frozen kernel that all chains share, over some coordinates and given the others.

    Its density is q plus a little of the heavy-tailed proposal: a defensive mixture (Hesterberg
    1995). So a chain can reach and leave any place that the surrogate has got wrong.
    """

    kernel: Kernel  # on q alone
    free: Array  # a mask of the coordinates that it moves
    anchors: Array  # fixed draws from the proposal, which scale it to q
    draws: Array  # from q
    defensive_share: float

    @classmethod
    @own_algebra()
    def tuned(cls, q: Approximation, free: Array, error: float) -> "Proposer":
        """For a surrogate whose log density is off by `error` nats."""
        rng, continuous, joint = np.random.default_rng(0), q.modes[0].continuous, q.modes[0].joint
        mixture = Mixture.of([mode.mixture for mode in q.modes], q.shares + 0.01)
        proposal = Proposal(mixture.marginal(free[joint]), free & joint)
        dynamics = [_holding_others(mode.dynamics, free) for mode in q.modes]
        draws = q.pooled_draws(_N_TUNING_DRAWS, rng)
        anchors = proposal.mixture.sample(256 if free.all() else 16, rng)
        integers = np.flatnonzero(free & ~continuous).tolist()
        # A chain waits at each lucky estimate. In a tail that costs most, and a wider q eases it.
        target = q.density.target
        target = (
            target.tempered(1 + min(q.density.noise, 1) / (1 + free.sum()))
            if q.density.noise
            else target
        )
        kernel = Kernel(target, proposal, q.regions, dynamics, integers=integers)
        if q.density.blocks:
            movable, factorisation = free & continuous, q.density.factorisation
            inputs = Inputs(partial(_inputs, factorisation), partial(_pullback, factorisation))
            sketch, origin = mixture.marginal(movable[joint]), draws.mean(axis=0)
            kernel = replace(
                kernel, interweaving=Interweaving.find(inputs, sketch, origin, movable)
            )
        # The worse the surrogate, the lower it may be somewhere, and the more defence is worth.
        untuned = cls(kernel, free, anchors, draws, min(0.03 + error / 2, 0.25))
        kernel = untuned.given(draws[0]).tuned(draws, rng)
        # A move of length t changes a smooth error by about t * error, and one nat is borne.
        share, length = float(np.clip(error - 0.6, 0, 0.9)), 1.5 / np.clip(error, 1, 30)
        kernel = replace(kernel, short_share=share, short_length=length)
        return replace(untuned, kernel=replace(kernel, target=target))

    def given(self, position: Array) -> Kernel:
        """The kernel that holds the other coordinates where they are in `position`."""
        target, proposal = self.kernel.target, self.kernel.proposal
        positions = np.tile(position, (len(self.anchors), 1))
        positions[:, proposal.free] = self.anchors
        log_weights = proposal.weigh(positions, target.logp(positions)).log_weight
        log_mass = max(np.logaddexp.reduce(log_weights) - np.log(len(positions)), -1e10)

        def defended(positions: Array, logp: Array) -> Array:
            floor = log_mass + np.log(self.defensive_share) + proposal.logpdf(positions)
            return np.logaddexp(zero_if_undefined(logp), floor)

        return replace(self.kernel, target=target._replace(reshape=defended))


def _inputs(factorisation: Factorisation, positions: Array) -> Array:
    return factorisation.before(positions)[0]


def _pullback(factorisation: Factorisation, positions: Array, by_inputs: Array) -> Array:
    return factorisation.pullback(positions, by_inputs)[1]


def _holding_others(dynamics: Dynamics, free: Array) -> Dynamics:
    """The dynamics with the conditional covariance of the `free` coordinates as its metric."""
    held = dynamics.factor[~free]
    n_constraints = int(held.any(axis=1).sum())
    if not n_constraints:
        return dynamics
    axes = np.linalg.qr(held[held.any(axis=1)].T, mode="complete")[0]
    return dynamics._replace(factor=free[:, None] * dynamics.factor @ axes[:, n_constraints:])
