"""The move that proposes each exact draw: reversible for the surrogate, and long enough to
forget where it began."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics, Trajectory, hmc_step
from pymc_gphmc.mcmc.jumps import Proposal, Weighted, jump
from pymc_gphmc.mcmc.state import State, Target

_MAX_TRAJECTORIES = 6
_MEMORY = 0.004  # the chance of staying put that is tolerated: it is all in the tails


class Stride(NamedTuple):
    """Where a move ended, its last trajectory, and the dynamics that ran it.

    It counts as `diverging` only if the trajectory diverged and no jump got the walker away.
    """

    state: State
    trajectory: Trajectory
    dynamics: Dynamics
    n_steps: int
    diverging: bool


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

    def move(
        self, start: State, candidates: Callable[[], Weighted], rng: np.random.Generator
    ) -> Stride:
        """Move one walker. `candidates` gives `n_candidates` unused ones each time."""
        state = jump(self.proposal.weigh(start), candidates(), rng)
        target, dynamics = self.within[self.mode_of(state.position)[0]]
        for _ in range(self.n_trajectories):
            state, trajectory = hmc_step(state, target, dynamics, rng)
        state = jump(self.proposal.weigh(state), candidates(), rng)
        diverging = state is start and bool(trajectory.diverging[0])
        return Stride(
            state, trajectory, dynamics, self.n_trajectories * dynamics.n_steps, diverging
        )

    def tuned(self, positions: Array, rng: np.random.Generator) -> "Walk":
        """The cheapest walk that leaves draws from the surrogate, at `positions`, behind."""
        start = self.target.at(positions)
        own = self.proposal.weigh(start).log_weight
        drawn = self.proposal.candidates(positions, 4, self.target, rng).log_weight
        mean_weight = np.logaddexp.reduce(drawn) - np.log(len(drawn))
        memory = self._trajectory_memory(start, rng)
        for n_trajectories in range(1, _MAX_TRAJECTORIES + 1):
            for n_candidates in (8, 16, 32, 64):
                staying = 1 / (1 + n_candidates * np.exp(mean_weight - own))
                if np.nanmean(staying**2) * memory**n_trajectories < _MEMORY:
                    return replace(self, n_candidates=n_candidates, n_trajectories=n_trajectories)
        n_candidates = 64 if np.nanmean(staying) < 0.7 else 8
        return replace(self, n_candidates=n_candidates, n_trajectories=_MAX_TRAJECTORIES)

    def _trajectory_memory(self, start: State, rng: np.random.Generator) -> float:
        """The largest correlation, in any coordinate or its size, across one trajectory."""
        modes, worst = self.mode_of(start.position), 0.2
        for mode, (target, dynamics) in enumerate(self.within):
            before = start.rows(modes == mode)
            if len(before.logp) >= 30:
                after, _ = hmc_step(before, target, dynamics, rng)
                a, b = (_standardised(s.position[:, self.proposal.free]) for s in (before, after))
                worst = max(worst, np.nanmax(np.mean(a * b, axis=0)))
        return float(worst)


def _standardised(points: Array) -> Array:
    both = np.c_[points, np.abs(points - np.median(points, axis=0))]
    return (both - both.mean(axis=0)) / both.std(axis=0)
