"""The kernel that moves walkers on the surrogate, all at once, until they forget their starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics, Outcome, hmc_step
from pymc_gphmc.mcmc.resampling import Proposal, integer_step
from pymc_gphmc.mcmc.target import State, Target, one_region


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
class TransitionKernel:
    """Sweeps of importance resampling, steps of the `integers`, and a trajectory of HMC.

    Each part leaves `target` invariant. `region_of` says which of the `dynamics` apply at a
    position. A trajectory that ends in another region is rejected; resampling crosses between them.
    Where sweeps would not be enough, a move begins with new draws from a `source`.
    """

    target: Target
    dynamics: Sequence[Dynamics]
    proposal: Proposal | None
    n_candidates: int
    integers: Array  # the columns that take steps of their own
    region_of: Callable[[Array], Array] = one_region
    n_sweeps: int = 1
    source: Callable[[int, np.random.Generator], Array] | None = None

    def move(self, positions: Array, rng: np.random.Generator) -> Moves:
        """Make `n_sweeps` from each of the positions (B, D)."""
        state = self.target.at(self.source(len(positions), rng) if self.source else positions)
        n_steps = np.zeros(len(positions), int)
        for _ in range(self.n_sweeps):
            state, outcome = self.sweep(state, rng)
            n_steps += outcome.n_steps
        diverging = outcome.diverging & (self.source is None)  # Its draws need no trajectory.
        return Moves.of(state, outcome._replace(n_steps=n_steps, diverging=diverging))

    def sweep(self, state: State, rng: np.random.Generator) -> tuple[State, Outcome]:
        position, logp, _ = state
        if self.proposal:
            start = self.proposal.weigh(position, logp)
            position, logp, _ = self.proposal.resample(start, self.n_candidates, self.target, rng)
        for column in rng.permutation(self.integers):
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

    def run(self, positions: Array, n: int, rng: np.random.Generator) -> Moves:
        """Move the walkers again and again, until they have made `n` draws together.

        Related draws stand together, so that any memory shows in their ESS.
        """
        moves = [self.move(positions, rng)]
        while len(moves) * len(positions) < n:
            moves.append(self.move(moves[-1].position, rng))
        axis = 0 if self.source else 1
        fields = (np.stack(field, axis) for field in zip(*moves, strict=True))
        return Moves(*(field.reshape(-1, *field.shape[2:])[:n] for field in fields))
