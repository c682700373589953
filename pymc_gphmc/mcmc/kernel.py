"""The kernel that moves walkers on the surrogate, all at once, until they forget their starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata, zscore

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics, Outcome, hmc_step
from pymc_gphmc.mcmc.resampling import Proposal, integer_step
from pymc_gphmc.mcmc.target import State, Target, one_region

MAX_SWEEPS = 64
_MEMORY = 0.05  # the correlation that a move may leave: an ESS is then too high by a tenth at most
_MEASURABLE = 0.35  # a correlation well above the largest that chance gives
_INTEGER_STEPS = 16
_RARE = 0.003  # a share of trajectories that diverge
_MOST_HALVINGS = 2


class Moves(NamedTuple):
    """Where walkers ended, and what their trajectories did. `kinetic` is that of the last one."""

    position: Array
    logp: Array
    kinetic: Array
    step_size: Array
    n_steps: Array
    diverging: Array

    @classmethod
    def of(cls, state: State, outcome: Outcome) -> "Moves":
        kinetic = outcome.energy + state.logp
        return cls(*state[:2], kinetic, outcome.step_size, outcome.n_steps, outcome.diverging)

    def rows(self, index: Any) -> "Moves":
        return Moves(*(field[index] for field in self))


@dataclass(frozen=True)
class Kernel:
    """Sweeps of importance resampling, steps of the `integers`, and a trajectory of HMC.

    Each part leaves `target` invariant. `region_of` says which of the `dynamics` apply at a
    position. A trajectory that ends in another region is rejected; resampling crosses between them.
    """

    target: Target
    dynamics: Sequence[Dynamics]
    proposal: Proposal | None
    n_candidates: int
    integers: Array  # the columns that take steps of their own
    region_of: Callable[[Array], Array] = one_region
    n_sweeps: int = 1

    def move(self, positions: Array, rng: np.random.Generator) -> Moves:
        """Make `n_sweeps` from each of the positions (B, D)."""
        state = self.target.at(positions)
        n_steps = np.zeros(len(positions), int)
        for _ in range(self.n_sweeps):
            state, outcome = self.sweep(state, rng)
            n_steps += outcome.n_steps
        return Moves.of(state, outcome._replace(n_steps=n_steps))

    def sweep(self, state: State, rng: np.random.Generator) -> tuple[State, Outcome]:
        position, logp, _ = state
        if self.proposal:
            start = self.proposal.weigh(position, logp)
            position, logp, _ = self.proposal.resample(start, self.n_candidates, self.target, rng)
        for column in rng.permutation(self.integers)[:_INTEGER_STEPS]:
            position, logp = integer_step(position, logp, self.target, column, rng)
        if position is not state.position:
            state = self.target.at(position)
        regions = self.region_of(position)
        parts = []
        for region in np.unique(regions):
            target = self.target.confined(self.region_of, region)
            end, outcome = hmc_step(
                state.rows(regions == region), target, self.dynamics[region], rng
            )
            parts.append((*end, *outcome))
        order = np.argsort(np.argsort(regions, kind="stable"))
        fields = [np.concatenate(column)[order] for column in zip(*parts, strict=True)]
        return State(*fields[:3]), Outcome(*fields[3:])

    def tuned(self, draws: Array, rng: np.random.Generator) -> "Kernel":
        """With steps that seldom diverge, and enough sweeps to leave `draws` from it behind."""
        kernel = self
        state = start = self.target.at(draws)
        for _ in range(_MOST_HALVINGS):
            if kernel.sweep(start, rng)[1].diverging.mean() < _RARE:
                break
            kernel = replace(kernel, dynamics=[each.halved() for each in kernel.dynamics])
        memories = [1.0]
        while memories[-1] > _MEASURABLE and len(memories) < MAX_SWEEPS // 2:
            state, _ = kernel.sweep(state, rng)
            memories.append(_memory(draws, state.position))
        decay = math.log(np.clip(memories[-1], _MEMORY, 0.999)) / (len(memories) - 1)
        return replace(kernel, n_sweeps=min(math.ceil(math.log(_MEMORY) / decay), MAX_SWEEPS))


def _memory(before: Array, after: Array) -> float:
    """The largest correlation of any coordinate's rank, or of how far out in a tail that lies."""
    is_moved = (before != after).any(axis=0)
    ranks = zscore(rankdata([before[:, is_moved], after[:, is_moved]], axis=1), axis=1)
    features = np.concatenate([ranks, zscore(ranks**4, axis=1)], axis=2)
    return float(np.fmax.reduce(features.prod(axis=0).mean(axis=0), initial=not is_moved.any()))
