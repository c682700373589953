"""Proposals for an exact chain, from a frozen surrogate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.emulation.landscape import Landscape
from pymc_gphmc.exploration.modes import Mode, pooled_draws
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.jumps import Proposal
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.state import zero_if_undefined
from pymc_gphmc.mcmc.walk import Walk

_FLOOR = 0.03
_N_TUNING_DRAWS = 512


@dataclass(frozen=True)
class Proposer:
    """Builds the walk over the `free` coordinates, for any values of the others.

    The walk's density is the surrogate plus a little of the heavy-tailed mixture. So it is
    nowhere zero, and a chain can reach and leave any place that the surrogate has got wrong.
    """

    landscape: Landscape
    proposal: Proposal
    dynamics: Sequence[Dynamics]
    anchors: Array  # fixed draws from the mixture, which scale it to the surrogate
    draws: Array  # from the surrogate
    lengths: tuple[int, int]  # the walk's numbers of candidates and trajectories

    @classmethod
    @own_algebra()
    def tuned(cls, landscape: Landscape, modes: Sequence[Mode], free: Array) -> "Proposer":
        rng, continuous = np.random.default_rng(0), landscape.factorisation.layout.continuous
        shares = np.array([mode.share for mode in modes])
        mixture = Mixture.of([mode.population.mixture for mode in modes], shares + 0.01)
        proposal = Proposal(mixture.marginal(free[continuous]), free)
        dynamics = [_holding_others(mode.population.dynamics, free) for mode in modes]
        draws = pooled_draws(modes, _N_TUNING_DRAWS, rng)
        anchors = proposal.mixture.sample(256 if free.all() else 16, rng)
        walk = cls(landscape, proposal, dynamics, anchors, draws, (1, 1)).walk(draws[0])
        walk = walk.tuned(draws, rng)
        lengths = walk.n_candidates, walk.n_trajectories
        return cls(landscape, proposal, dynamics, anchors, draws, lengths)

    def walk(self, position: Array) -> Walk:
        """The walk that holds the other coordinates where they are in `position`."""
        positions = np.tile(position, (len(self.anchors), 1))
        positions[:, self.proposal.free] = self.anchors
        landscape = self.landscape
        log_weights = self.proposal.weigh(positions, landscape.target.logp(positions)).log_weight
        log_mass = max(np.logaddexp.reduce(log_weights) - np.log(len(positions)), -1e10)
        target = landscape.target._replace(
            reshape=partial(self._floored, log_mass + np.log(_FLOOR))
        )
        within = [(landscape.within(i, target), each) for i, each in enumerate(self.dynamics)]
        return Walk(target, self.proposal, landscape.territories, within, *self.lengths)

    def _floored(self, log_height: float, positions: Array, logp: Array) -> Array:
        floor = log_height + self.proposal.mixture.logpdf(positions[:, self.proposal.free])
        return np.logaddexp(zero_if_undefined(logp), floor)


def _holding_others(dynamics: Dynamics, free: Array) -> Dynamics:
    """The dynamics with the conditional covariance of the `free` coordinates as its metric."""
    held = dynamics.factor[~free]
    n_constraints = int(held.any(axis=1).sum())
    if not n_constraints:
        return dynamics
    axes = np.linalg.qr(held[held.any(axis=1)].T, mode="complete")[0]
    return dynamics._replace(factor=free[:, None] * dynamics.factor @ axes[:, n_constraints:])
