"""The kernel that proposes an exact draw: reversible for the surrogate, and quick to forget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step
from pymc_gphmc.mcmc.interweaving import Interweaving
from pymc_gphmc.mcmc.nuts import Trajectory, nuts_step
from pymc_gphmc.mcmc.resampling import Proposal, choose, integer_step
from pymc_gphmc.mcmc.target import Target

_MAX_TRAJECTORIES = 6
_MEMORY = 0.004  # the chance of staying put that is tolerated: it is all in the tails


class Transition(NamedTuple):
    """Where a move ended, and what its trajectories did. `kinetic` is that of the last one."""

    position: Array
    logp: float
    log_weight: float  # against the resampling's proposal
    kinetic: float = np.nan
    step_size: float = np.nan
    n_steps: int = 0
    diverging: bool = False


class Prefetched(NamedTuple):
    """The summed weight of a first resampling's candidates, and the move if one is taken."""

    log_weight: float
    transition: Transition


@dataclass(frozen=True)
class Kernel:
    """Importance resampling, some trajectories of NUTS, and importance resampling again.

    Each part is reversible for `target`, and the sequence reads the same backwards, so the whole
    is reversible too. `region_of` says which of the `dynamics` apply at a position. A trajectory
    that ends in another region is rejected; resampling carries the walker between them.

    Where the surrogate is poor, the true density rejects a long move and not a short one, as the
    error is smooth. So a `short_share` of the moves are one trajectory of HMC instead, of about
    `short_length` standard deviations. A random choice among reversible kernels is reversible.
    """

    target: Target
    proposal: Proposal
    region_of: Callable[[Array], Array]
    dynamics: Sequence[Dynamics]
    n_candidates: int = 16
    n_trajectories: int = 1
    integers: Sequence[int] = ()  # the columns that take steps of their own
    short_share: float = 0.0
    short_length: float = 1.0
    interweaving: Interweaving | None = None  # a step before the trajectories, and one after

    def stay(self, positions: Array) -> list[Transition]:
        """Walkers at `positions` (B, D) that have not moved yet."""
        weighted = self.proposal.weigh(positions, self.target.logp(positions))
        return [Transition(*row) for row in zip(*weighted, strict=True)]

    def prefetch(self, positions: Array, rng: np.random.Generator) -> list[Prefetched]:
        """One move worked out ahead for each row, of which only the fixed coordinates matter.

        Whether a candidate is taken depends on the walker, and which one it would be does not.
        So all that follows can be done for many future moves at once (Brockwell 2006).
        """
        if not self.n_candidates:
            return [Prefetched(-np.inf, Transition(row, -np.inf, -np.inf)) for row in positions]
        candidates = self.proposal.candidates(positions, self.n_candidates, self.target, rng)
        chosen, log_weights = choose(candidates, len(positions), rng)
        return list(map(Prefetched, log_weights, self._finish(chosen.position, rng)))

    def move(
        self, starts: Sequence[Transition], ahead: Sequence[Prefetched], rng: np.random.Generator
    ) -> list[Transition]:
        """Move each walker once, using up one prefetched move for each."""
        ends = [each.transition for each in ahead]
        is_short = rng.random(len(starts)) < self.short_share
        odds = np.subtract([each.log_weight for each in ahead], [s.log_weight for s in starts])
        is_taken = odds + rng.logistic(size=len(starts)) > 0
        for mask, move in (is_short, self._short_moves), (~is_short & ~is_taken, self._finish):
            if rows := np.flatnonzero(mask).tolist():
                moved = move(np.array([starts[row].position for row in rows]), rng)
                for row, end in zip(rows, moved, strict=True):
                    ends[row] = end
        return ends

    def tuned(self, draws: Array, rng: np.random.Generator) -> "Kernel":
        """The cheapest kernel that leaves `draws` from the target behind."""
        own = self.proposal.weigh(draws, self.target.logp(draws)).log_weight
        drawn = self.proposal.candidates(draws, 4, self.target, rng).log_weight
        odds = np.exp(np.logaddexp.reduce(drawn) - np.log(len(drawn)) - own)
        memory = self._trajectory_memory(draws, rng)
        missed = np.nanmean(1 / (1 + 64 * odds))
        tolerated = _MEMORY * max(1, draws.shape[1] / 10)  # Trajectories get dear as they get wide.
        sizes: tuple[int, ...] = (16, 32, 64) if missed < 0.03 else (64,)
        if missed > (0.1 if self.interweaving else 0.7):
            sizes = (2 * (len(self.dynamics) > 1),)
        # A move that cannot be worked out ahead is far dearer.
        most = _MAX_TRAJECTORIES if missed < 0.1 else _MAX_TRAJECTORIES // 2
        for n_trajectories, n_candidates in product(range(1, most + 1), sizes):
            staying = 1 / (1 + n_candidates * odds)
            if np.nanmean(staying**2) * memory**n_trajectories < tolerated:
                break
        return replace(self, n_candidates=n_candidates, n_trajectories=n_trajectories)

    def _short_moves(self, positions: Array, rng: np.random.Generator) -> list[Transition]:
        regions, ends = self.region_of(positions), dict[int, Transition]()
        for region in np.unique(regions):
            rows, target = regions == region, self.target.confined(self.region_of, region)
            dynamics = self.dynamics[region].shortened(self.short_length)
            end, outcome = hmc_step(target.at(positions[rows]), target, dynamics, rng)
            weighted, kinetic = (
                self.proposal.weigh(end.position, end.logp),
                outcome.energy + end.logp,
            )
            for row, *fields, diverging in zip(
                np.flatnonzero(rows), *weighted, kinetic, outcome.diverging, strict=True
            ):
                ends[row] = Transition._make([*fields, *dynamics[1:3], diverging])
        return [ends[row] for row in range(len(positions))]

    def _finish(self, positions: Array, rng: np.random.Generator) -> list[Transition]:
        """All that follows the first resampling."""
        if len(self.integers):
            positions, _ = self._integer_steps(positions, self.target.logp(positions), rng)
        positions, logp, trajectory = self._glide(positions, self.n_trajectories, rng)
        positions, logp = self._integer_steps(positions, logp, rng)
        start = self.proposal.weigh(positions, logp)
        end = self.proposal.resample(start, self.n_candidates, self.target, rng)
        return [Transition(*row) for row in zip(*end, *trajectory, strict=True)]

    def _integer_steps(
        self, positions: Array, logp: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """In a random order, since a fixed one would not be reversible."""
        for column in rng.permutation(self.integers):
            positions, logp = integer_step(positions, logp, self.target, column, rng)
        return positions, logp

    def _glide(
        self, positions: Array, n: int, rng: np.random.Generator
    ) -> tuple[Array, Array, Trajectory]:
        """The moves of the continuous coordinates, with the results of `_trajectories`."""
        if self.interweaving is None:
            return self._trajectories(positions, n, rng)
        positions = self.interweaving.step(positions, self.target, rng)
        positions, _, trajectory = self._trajectories(positions, n, rng)
        positions = self.interweaving.step(positions, self.target, rng)
        return positions, self.target.logp(positions), trajectory

    def _trajectories(
        self, positions: Array, n: int, rng: np.random.Generator
    ) -> tuple[Array, Array, Trajectory]:
        """Where `n` trajectories end, the log density there, and all their steps together."""
        regions, positions, size = self.region_of(positions), positions.copy(), len(positions)
        logp, kinetic, step_size = np.empty((3, size))
        n_steps, diverging = np.zeros(size, int), np.zeros(size, bool)
        for region in np.unique(regions):
            rows, target = regions == region, self.target.confined(self.region_of, region)
            for _ in range(n):
                positions[rows], logp[rows], last = nuts_step(
                    positions[rows], target, self.dynamics[region], rng
                )
                kinetic[rows], step_size[rows] = last.kinetic, last.step_size
                n_steps[rows] += last.n_steps
                diverging[rows] |= last.diverging
        return positions, logp, Trajectory(kinetic, step_size, n_steps, diverging)

    def _trajectory_memory(self, draws: Array, rng: np.random.Generator) -> float:
        """The largest correlation, in any coordinate or its size, across one trajectory."""
        regions, ends, worst = self.region_of(draws), self._glide(draws, 1, rng)[0], 0.2
        for region in np.flatnonzero(np.bincount(regions) >= 30):
            a, b = (
                _standardised(x[regions == region][:, self.proposal.free]) for x in (draws, ends)
            )
            worst = np.fmax.reduce(np.mean(a * b, axis=0), initial=worst)
        return float(worst)


def _standardised(points: Array) -> Array:
    both = np.c_[points, np.abs(points - np.median(points, axis=0))]
    return (both - both.mean(axis=0)) / both.std(axis=0)
