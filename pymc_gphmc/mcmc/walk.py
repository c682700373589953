"""The move that proposes an exact draw: reversible for the surrogate, and quick to forget."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step
from pymc_gphmc.mcmc.jumps import Proposal, choose
from pymc_gphmc.mcmc.state import Target

_MAX_TRAJECTORIES = 6
_MEMORY = 0.004  # the chance of staying put that is tolerated: it is all in the tails


class Stride(NamedTuple):
    """Where a move ended, and what its last trajectory did.

    It counts as `diverging` only if that trajectory diverged and nothing else moved the walker.
    """

    position: Array
    logp: float
    log_weight: float  # against the jumps' proposal
    energy: float = np.nan
    step_size: float = np.nan
    n_steps: int = 0
    diverging: bool = False


Departure = tuple[float, Stride]
"""The log of the summed weight of a first jump's candidates, and the move if one is taken."""


@dataclass(frozen=True)
class Walk:
    """A jump, some trajectories, and another jump.

    Each part is reversible for `target`, and the sequence reads the same backwards, so the whole
    is reversible too. Every mode has its own dynamics, and a trajectory that would leave its
    mode is rejected; jumps carry the walker between modes.
    """

    target: Target
    proposal: Proposal
    mode_of: Callable[[Array], Array]
    within: Sequence[tuple[Target, Dynamics]]
    n_candidates: int = 16
    n_trajectories: int = 1

    def stand(self, position: Array) -> Stride:
        """A walker at `position` (D,) that has not moved yet."""
        _, [logp], [log_weight] = self.proposal.weigh(
            position[None], self.target.logp(position[None])
        )
        return Stride(position, logp, log_weight)

    def move(self, start: Stride, departure: Departure, rng: np.random.Generator) -> Stride:
        """Move one walker, using up one of `departures`."""
        log_weight, stride = departure
        if log_weight + rng.logistic() > start.log_weight:
            return stride._replace(diverging=False)
        [stride] = self._after_first_jump(start.position[None], rng)
        is_stuck = np.array_equal(stride.position, start.position)
        return stride._replace(diverging=stride.diverging and is_stuck)

    def departures(
        self, position: Array, batch: int, rng: np.random.Generator
    ) -> Iterator[Departure]:
        """Moves worked out ahead, `batch` at a time, for a walker that is held as at `position`.

        Whether the first jump is taken depends on the walker; where it lands does not. So all
        that follows a jump can be done for many future moves at once.
        """
        while True:
            positions = np.tile(position, (batch, 1))
            candidates = self.proposal.candidates(positions, self.n_candidates, self.target, rng)
            landed, log_weights = choose(candidates, batch, rng)
            yield from zip(log_weights, self._after_first_jump(landed.position, rng), strict=True)

    def tuned(self, positions: Array, rng: np.random.Generator) -> "Walk":
        """The cheapest walk that leaves draws from the target, at `positions`, behind."""
        own = self.proposal.weigh(positions, self.target.logp(positions)).log_weight
        drawn = self.proposal.candidates(positions, 4, self.target, rng).log_weight
        odds = np.exp(np.logaddexp.reduce(drawn) - np.log(len(drawn)) - own)
        memory = self._trajectory_memory(positions, rng)
        sizes = (16, 32, 64) if np.nanmean(1 / (1 + 64 * odds)) < 0.7 else (2,)
        for n_trajectories, n_candidates in product(range(1, _MAX_TRAJECTORIES + 1), sizes):
            staying = 1 / (1 + n_candidates * odds)
            if np.nanmean(staying**2) * memory**n_trajectories < _MEMORY:
                break
        return replace(self, n_candidates=n_candidates, n_trajectories=n_trajectories)

    def _after_first_jump(self, positions: Array, rng: np.random.Generator) -> list[Stride]:
        strides: dict[int, Stride] = {}
        modes = self.mode_of(positions)
        for mode in np.unique(modes):
            rows, (target, dynamics) = np.flatnonzero(modes == mode), self.within[mode]
            state = target.at(positions[rows])
            for _ in range(self.n_trajectories):
                state, trajectory = hmc_step(state, target, dynamics, rng)
            start = self.proposal.weigh(state.position, state.logp)
            end = self.proposal.jump(start, self.n_candidates, self.target, rng)
            effort = dynamics.step_size, self.n_trajectories * dynamics.n_steps
            for row, *fields, diverging in zip(
                rows, *end, trajectory.energy, trajectory.diverging, strict=True
            ):
                strides[row] = Stride._make([*fields, *effort, bool(diverging)])
        return [strides[row] for row in range(len(positions))]

    def _trajectory_memory(self, positions: Array, rng: np.random.Generator) -> float:
        """The largest correlation, in any coordinate or its size, across one trajectory."""
        modes, worst = self.mode_of(positions), 0.2
        for mode, (target, dynamics) in enumerate(self.within):
            if np.sum(modes == mode) >= 30:
                before = target.at(positions[modes == mode])
                after, _ = hmc_step(before, target, dynamics, rng)
                a, b = (_standardised(s.position[:, self.proposal.free]) for s in (before, after))
                worst = np.fmax.reduce(np.mean(a * b, axis=0), initial=worst)
        return float(worst)


def _standardised(points: Array) -> Array:
    both = np.c_[points, np.abs(points - np.median(points, axis=0))]
    return (both - both.mean(axis=0)) / both.std(axis=0)
