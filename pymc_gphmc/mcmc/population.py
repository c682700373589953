"""A population of walkers that learns its own step size, metric and proposal as it samples."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import eye_array

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.adaptation import (
    adapted_factor,
    adapted_n_steps,
    arrowhead_factor,
    fisher_factor,
    with_adapted_box,
    with_adapted_step,
)
from pymc_gphmc.mcmc.hamiltonian import LONGEST_STEP, Dynamics, hmc_step
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.records import joined
from pymc_gphmc.mcmc.resampling import Proposal, dequantised
from pymc_gphmc.mcmc.target import State, Target

N_WALKERS = 128
_MANY_DIMENSIONS = 64  # dimensions beyond which draws alone no longer determine a dense metric
_JITTER = 2.0  # the largest ratio by which a trajectory's step size is shrunk at random
_MOST_JITTER = 16.0  # the most to which that ratio is raised, to avoid divergences
_MAX_STEPS = 24  # the most steps in a trajectory
_INTEGER_STEPS = 16  # the most integer coordinates that one sweep updates during adaptation
_TINY_STEP_SIZE = 0.5 / _MAX_STEPS  # a step size, in standard deviations, that hardly moves walkers
_MAX_STAGES = 12  # the most stages of adaptation that wait for the population to stop changing
_N_ADDED = 6  # the components that `boosted` adds to the mixture


def tail_temperature(n_dimensions: int) -> float:
    """Return the temperature that moves a normal's typical draws well into its tails.

    At this temperature, the mean squared radius is two standard deviations above its usual value.
    """
    return 1 + 2 * (2 / n_dimensions) ** 0.5


@dataclass(frozen=True)
class Population:
    """Draws from one mode, and the moves that have been tuned on them.

    The last `n_walkers` draws are the walkers' current positions. The coordinates outside the mask
    `continuous` are integers, and get Metropolis steps. The *joint* coordinates, in the mask
    `joint`, are those that the resampling proposal covers. Integers among them carry a uniform
    offset within their unit cell.

    Attributes
    ----------
    fitted : Mixture or None
        The proposal's mixture, or None for a single component with the draws' mean and covariance.
    owners : ndarray of shape (D,), or None
        The block that each coordinate belongs to, or -1 for a shared coordinate. The blocks are
        taken to be independent given the shared coordinates, and so the metric is sparse.
    blocked : float
        The share of recent trajectories that diverged or had almost no chance of acceptance, as
        happens where a ridge bends too sharply.
    """

    draws: State
    continuous: Array
    joint: Array
    dynamics: Dynamics
    fitted: Mixture | None = None
    owners: Array | None = None
    blocked: float = 0.0

    @classmethod
    def gaussian(
        cls, mean: Array, logp: float, factor: Array, joint: Array, rng: np.random.Generator
    ) -> "Population":
        """Return a first guess at a population, with draws from a normal approximation.

        The normal has the log density `logp` at its `mean`, and the covariance root `factor` (D,
        k).
        """
        continuous = np.count_nonzero(factor, axis=1) > 0
        white = rng.standard_normal((8 * N_WALKERS, factor.shape[1]))
        positions = dequantised(mean + white @ factor.T, joint & ~continuous, rng)
        draws = State(positions, logp - np.sum(white**2, axis=1) / 2, np.zeros_like(positions))
        dynamics = Dynamics(factor, factor.shape[1] ** -0.25, 4, _JITTER)
        return cls(draws, continuous, joint, dynamics)

    @property
    def size(self) -> int:
        """Return the number of joint coordinates."""
        return int(self.joint.sum())

    @property
    def can_resample(self) -> bool:
        """Return whether there are few enough dimensions for resampling to accept any candidate."""
        return self.size <= _MANY_DIMENSIONS

    @property
    def mean(self) -> Array:
        """Return the mean of the joint coordinates."""
        return self.draws.position[:, self.joint].mean(axis=0)

    @cached_property
    def factor(self) -> Array:
        """Return a square root of the covariance of the joint coordinates."""
        is_integer = self.joint & ~self.continuous
        cells = np.eye(len(self.joint))[:, is_integer] / np.sqrt(12)  # a unit cell's spread
        factor = np.c_[self.dynamics.dense_factor, cells][self.joint]
        if (self.joint == self.continuous).all():
            return factor
        return adapted_factor(self.draws.position[:, self.joint], factor)

    @cached_property
    def mixture(self) -> Mixture:
        return self.fitted or Mixture.single(self.mean, self.factor)

    @property
    def proposal(self) -> Proposal:
        return Proposal(self.mixture, self.joint)

    @property
    def n_walkers(self) -> int:
        """Return the number of walkers, which falls in many dimensions, where each costs more."""
        return int(
            np.clip(N_WALKERS * _MANY_DIMENSIONS // len(self.continuous), N_WALKERS // 4, N_WALKERS)
        )

    @property
    def most_components(self) -> int:
        """Return the largest number of mixture components that are worth fitting to the draws.

        A box shows that the mode consists of flat sheets, which each need their own components.
        """
        return min(40, 2400 // self.size**2) if self.dynamics.box else min(12, 400 // self.size**2)

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        """Return the positions of `n` random draws, with no repeats unless there are too few."""
        positions = self.draws.position
        return rng.choice(positions, n, replace=n > len(positions))

    def subset(self, mask: Array, rng: np.random.Generator) -> "Population":
        """Return a population resampled from the draws in `mask`, with its metric refitted."""
        rows = np.flatnonzero(mask)
        factor = self.dynamics.dense_factor.copy()
        points = self.draws.position[rows][:, self.continuous]
        factor[self.continuous] = adapted_factor(points, factor[self.continuous])
        draws = self.draws.rows(rng.choice(rows, len(mask)))
        dynamics = self.dynamics._replace(factor=factor)
        return replace(self, draws=draws, dynamics=dynamics, fitted=None)

    def mixed_with(self, others: State, share: float, rng: np.random.Generator) -> "Population":
        """Return a population with a `share` of its draws from `others`, and a metric for both."""
        n = len(self.draws.logp)
        others = others.rows(rng.choice(len(others.logp), n))
        draws = others.where(rng.random(n) < share, self.draws)
        return replace(self, draws=draws).subset(np.ones(n, bool), rng)

    def restarted(self, draws: State, target: Target, rng: np.random.Generator) -> "Population":
        """Return a population adapted anew from other, perhaps wider, `draws` of `target`."""
        mode = replace(self, draws=draws).subset(np.ones(len(draws.logp), bool), rng)
        return mode.adapted(target, 4, 1, rng).adapted(target, 8, 1, rng)

    def equilibrated(
        self, target: Target, rng: np.random.Generator, n_components: int = 1
    ) -> "Population":
        """Return the population adapted to `target` until its mean and spread stop changing."""
        population = self
        for _ in range(_MAX_STAGES):
            last = population
            population = population.adapted(target, 4, n_components, rng)
            if population.resembles(last):
                break
        return population.adapted(target, 8, n_components, rng)

    def adapted(
        self, target: Target, n_sweeps: int, n_components: int, rng: np.random.Generator
    ) -> "Population":
        """Return the population after `n_sweeps` sweeps on `target`, with its moves refitted.

        Each sweep gives one new draw for each walker, and these replace the old draws.
        """
        state = self.walkers(target, rng)
        dynamics = self.dynamics._replace(jitter=_JITTER)
        kernel = self.kernel(target, n_candidates=16 if dynamics.box else 2)
        sweeps = []
        blocked = []
        for _ in range(n_sweeps):
            integers = rng.permutation(kernel.integers)[:_INTEGER_STEPS]
            state, outcome = replace(kernel, dynamics=[dynamics], integers=integers).sweep(
                state, rng
            )
            dynamics = with_adapted_step(dynamics, outcome, LONGEST_STEP)
            sweeps.append(state)
            rates = outcome.acceptance_rate
            blocked.append(np.mean(outcome.diverging | ((rates > 0) & (rates < 1e-4))))
        draws = joined(sweeps)
        dynamics = dynamics._replace(factor=self._metric(draws))
        if self.can_resample and target.bounded is not None and target.bounded.any():
            dynamics = with_adapted_box(dynamics, draws, target.bounded)
        n_steps = adapted_n_steps(state, target, dynamics, _MAX_STEPS, rng)
        moved = replace(
            self,
            draws=draws,
            dynamics=dynamics._replace(n_steps=n_steps),
            fitted=None,
            blocked=float(np.mean(blocked[n_sweeps // 2 :])),
        )
        if n_components <= 1:
            return moved
        points = draws.position[:, self.joint]
        return replace(moved, fitted=Mixture.fit(points, moved.factor, n_components, moved.in_box))

    def _metric(self, draws: State) -> Any:
        """Return the factor of a new metric, estimated from `draws`."""
        points = draws.position[:, self.continuous]
        forces = draws.force[:, self.continuous]
        if self.owners is not None and not self.can_resample:
            placing = eye_array(len(self.continuous), format="csr")[:, self.continuous]
            return placing @ arrowhead_factor(points, forces, self.owners[self.continuous])
        last = self.dynamics.factor[self.continuous]
        factor = np.zeros_like(self.dynamics.factor)
        factor[self.continuous] = (
            adapted_factor(points, last)
            if self.can_resample
            else fisher_factor(points, forces, last)
        )
        return factor

    def finalised(self, target: Target, rng: np.random.Generator) -> "Population":
        """Return the population with a closely fitted proposal, for a `target` that is now fixed.

        Draws are too rare in the tails to fit a mixture there, and a walker sticks wherever a
        curved tail leaves the mixture. So a part of the mixture is fitted to a tempered target.
        """
        n_components = self.most_components
        population = self.adapted(target, 16, n_components, rng)
        if n_components <= 1:
            return population
        if population.dynamics.step_size < _TINY_STEP_SIZE:
            # A funnel's density is highest in its neck, where walkers stick and shrink the shared
            # step size. Now that the mixture covers the neck, resampling gives it its true share.
            population = population.equilibrated(target, rng, n_components)
            population = population.adapted(target, 16, n_components, rng)
        if population.dynamics.box:  # Many components need many draws, which the first fit speeds.
            population = population.adapted(target, 24, n_components, rng)
        tempered = population
        tempered_target = target.at_temperature(tail_temperature(self.size))
        for n_sweeps in (4, 12):
            tempered = tempered.adapted(tempered_target, n_sweeps, min(n_components, 12), rng)
        mixture = Mixture.of([population.mixture, tempered.mixture], [0.75, 0.25])
        return replace(population, fitted=mixture)

    def boosted(
        self, walkers: Array, target: Target, rng: np.random.Generator
    ) -> tuple["Population", Array]:
        """Return the population with more components where `walkers` stick, and their next move.

        Small sheets branch off a large one or lie beside it, and a walker sticks in any that the
        mixture misses. Trajectories from the least covered walkers show the shapes of such sheets.
        """
        state = target.at(walkers)
        log_weights = self.proposal.weigh(walkers, state.logp).log_weight
        state = state.rows(np.repeat(np.argsort(-log_weights)[: self.n_walkers // 4], 4))
        visited = [state := hmc_step(state, target, self.dynamics, rng)[0] for _ in range(8)]
        points = joined(visited).position[:, self.joint]
        more = Mixture.fit(points, self.factor, _N_ADDED, self.in_box)
        population = replace(self, fitted=Mixture.of([self.mixture, more], [0.8, 0.2]))
        kernel = replace(population.kernel(target, n_candidates=16), n_sweeps=2)
        walkers = kernel.move(walkers, rng).position
        return population.stabilised(walkers, target, rng), walkers

    @property
    def in_box(self) -> Array | bool:
        """Return a mask of the joint coordinates that the dynamics take on their own scale."""
        return self.dynamics.box.is_bounded[self.joint] if self.dynamics.box else False

    def stabilised(self, walkers: Array, target: Target, rng: np.random.Generator) -> "Population":
        """Return the population with shorter steps among its others, if its trajectories diverge.

        Walkers cannot enter a part of the target where even their shortest steps diverge. The
        trajectories start from the draws, and from `walkers`, which may have reached other parts.
        """
        start = target.at(np.r_[self.sample(4 * self.n_walkers, rng), np.repeat(walkers, 4, 0)])
        dynamics = self.dynamics
        while dynamics.jitter < _MOST_JITTER:
            step_size = dynamics.step_size * _JITTER / dynamics.jitter
            shortest = dynamics._replace(step_size=step_size, jitter=_JITTER)
            if not hmc_step(start, target, shortest, rng)[1].diverging.any():
                break
            if dynamics.jitter == _JITTER:
                dynamics = dynamics._replace(n_steps=2 * dynamics.n_steps)
            dynamics = dynamics._replace(jitter=2 * dynamics.jitter)
        return replace(self, dynamics=dynamics)

    def walkers(self, target: Target, rng: np.random.Generator) -> State:
        """Return the walkers' state under `target`, with stranded walkers replaced.

        A walker whose log density is far below the median is replaced by a copy of another walker.
        """
        state = target.at(self.draws.position[-self.n_walkers :])
        finite = state.logp[state.logp > -np.inf]
        if not finite.size:
            return state
        is_safe = state.logp > np.median(finite) - 30 - state.position.shape[1]
        replacements = rng.choice(np.flatnonzero(is_safe), len(is_safe))
        return state.rows(np.where(is_safe, np.arange(len(is_safe)), replacements))

    def kernel(self, target: Target, n_candidates: int) -> TransitionKernel:
        """Return the transition kernel on `target` that uses this population's tuned moves."""
        proposal = self.proposal if self.can_resample else None
        integers = np.flatnonzero(~self.continuous)
        return TransitionKernel(target, [self.dynamics], proposal, n_candidates, integers)

    def resembles(self, other: "Population") -> bool:
        """Return whether `other` has much the same means, standard deviations and step size."""
        own, others = (each.draws.position[:, self.joint] for each in (self, other))
        spread = others.std(axis=0) + 1e-300
        stretch = (own.std(axis=0) + 1e-300) / spread
        shift = np.sqrt(np.mean(((self.mean - other.mean) / spread) ** 2))
        step = self.dynamics.step_size / other.dynamics.step_size
        return bool(np.abs(np.log([*stretch, step])).max() < np.log(2) and shift < 0.3)
