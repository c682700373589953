"""The transition kernel that moves all the walkers on the surrogate at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics, Outcome, hmc_step
from pymc_gphmc.mcmc.records import ungrouped
from pymc_gphmc.mcmc.resampling import Proposal, integer_step
from pymc_gphmc.mcmc.target import State, Target, one_region


class Moves(NamedTuple):
    """The walkers' positions after a move, and the statistics of their trajectories.

    `kinetic` is the kinetic energy at the end of the last trajectory.
    """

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
    """A Markov kernel whose sweeps combine importance resampling, integer steps and HMC.

    Each part of a sweep leaves `target` invariant. The HMC trajectory is for shapes that the
    mixture of the `proposal` fits badly, such as a thin helix, and for many dimensions.

    `region_of` says which of the `dynamics` apply at a position. A trajectory that ends in another
    region is rejected, so it is resampling that crosses between regions. Where sweeps would not
    mix, each move begins with new draws from a `source`, such as a temperature ladder.
    """

    target: Target
    dynamics: Sequence[Dynamics]
    proposal: Proposal | None
    n_candidates: int
    integers: Array  # the columns of the integer coordinates, which get Metropolis steps
    region_of: Callable[[Array], Array] = one_region
    n_sweeps: int = 1
    source: Callable[[int, np.random.Generator], Array] | None = None

    def move(self, positions: Array, rng: np.random.Generator) -> Moves:
        """Return the result of `n_sweeps` sweeps from each of the `positions` (B, D).

        If there is a `source`, as many new draws from it replace the positions first.
        """
        state = self.target.at(self.source(len(positions), rng) if self.source else positions)
        n_steps = np.zeros(len(positions), int)
        diverging = np.zeros(len(positions), bool)
        for _ in range(self.n_sweeps):
            state, outcome = self.sweep(state, rng)
            n_steps += outcome.n_steps
            diverging = self._telling_divergences(state, outcome, diverging)
        return Moves.of(state, outcome._replace(n_steps=n_steps, diverging=diverging))

    def _telling_divergences(self, state: State, outcome: Outcome, earlier: Array) -> Array:
        """Return whether each walker's latest trajectory with short steps showed a barrier.

        A divergence shows a part of the target that walkers cannot enter only if the step was
        within a factor of two of the shortest. It shows nothing if the walker began where only the
        target's `reshape` has put any mass, or if the draws come from a `source`.
        """
        shortest = np.array([each.step_size / each.jitter for each in self.dynamics])
        is_short = outcome.step_size <= 2 * shortest[self.region_of(state.position)]
        diverging = outcome.diverging & is_short & (self.source is None)
        if diverging.any():
            own = state.rows(diverging)
            diverging[diverging] = self.target.density(own.position)[0] > own.logp - np.log(2)
        return np.where(is_short, diverging, earlier)

    def sweep(self, state: State, rng: np.random.Generator) -> tuple[State, Outcome]:
        """Return the state after one sweep, and the statistics of the sweep's trajectories."""
        position, logp, _ = state
        if self.proposal:
            position, logp = self.proposal.resample(
                position, logp, self.n_candidates, self.target, rng
            )
        for column in rng.permutation(self.integers):
            position, logp = integer_step(position, logp, self.target, column, rng)
        if position is not state.position:
            state = self.target.at(position)
        regions = self.region_of(position)
        parts = []
        for region in np.unique(regions):
            target = self.target.confined(self.region_of, region)
            start = state.rows(regions == region)
            parts.append(hmc_step(start, target, self.dynamics[region], rng))
        ends, outcomes = zip(*parts, strict=True)
        return ungrouped(ends, regions), ungrouped(outcomes, regions)

    def jump(self, positions: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the positions after resampling and integer steps, and the fall in log density.

        Those come in a random order, so unlike a sweep, a jump is reversible.
        """
        logp = before = self.target.logp(positions)
        for column in rng.permutation([*self.integers, *[-1] * bool(self.proposal)]):
            if column >= 0:
                positions, logp = integer_step(positions, logp, self.target, column, rng)
            elif self.proposal:
                positions, logp = self.proposal.resample(
                    positions, logp, self.n_candidates, self.target, rng
                )
        return positions, before - logp

    def run(self, positions: Array, n: int, rng: np.random.Generator) -> Moves:
        """Return `n` draws, made by moving the walkers at `positions` as often as needed.

        Correlated draws are in adjacent rows, so that any autocorrelation shows in their ESS.
        """
        moves = [self.move(positions, rng)]
        while len(moves) * len(positions) < n:
            moves.append(self.move(moves[-1].position, rng))
        axis = 0 if self.source else 1
        fields = (np.stack(field, axis) for field in zip(*moves, strict=True))
        return Moves(*(field.reshape(-1, *field.shape[2:])[:n] for field in fields))
