"""A population of walkers that learns its own step size, metric and proposal as it samples."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import eye_array

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.adaptation import (
    TARGET_ACCEPTANCE,
    adapted_factor,
    adapted_n_steps,
    adapted_step_size,
    arrowhead_factor,
    fisher_factor,
)
from pymc_gphmc.mcmc.hamiltonian import LONGEST_STEP, Dynamics, hmc_step
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.resampling import Proposal, dequantised
from pymc_gphmc.mcmc.target import State, Target

N_WALKERS = 128
_MANY = 64  # dimensions, in which draws alone no longer pin down a dense metric
_JITTER = 2.0
_MAX_STEPS = 24
_INTEGER_STEPS = 16
_CRAWLING = 0.5 / _MAX_STEPS  # a step size, in standard deviations
_MAX_STAGES = 12
_MOST_HALVINGS = 2
_RARE = 0.003  # a share of the trajectories


def tail_temperature(n_dimensions: int) -> float:
    """The temperature at which a normal's typical draws lie two deviations out in its tails."""
    return 1 + 2 * (2 / n_dimensions) ** 0.5


@dataclass(frozen=True)
class Population:
    """Draws from one mode, the walkers' last, and the moves that suit them.

    The coordinates outside the mask `continuous` are integers, and have steps of their own.
    The proposal covers those in the mask `joint`, whose integers carry a uniform offset.

    Attributes
    ----------
    fitted : Mixture or None
        The proposal, unless that is a single component with the draws' mean and covariance.
    owners : ndarray of shape (D,), or None
        The block that each coordinate belongs to, or -1 for one that they share. Given those
        that are shared, the blocks are taken to be independent, and so the metric is sparse.
    blocked : float
        The share of the last trajectories that had no chance, as where a ridge bends too sharply.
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
        """A first guess: a normal that peaks at `logp`, with covariance root `factor` (D, k)."""
        continuous = np.count_nonzero(factor, axis=1) > 0
        white = rng.standard_normal((8 * N_WALKERS, factor.shape[1]))
        positions = dequantised(mean + white @ factor.T, joint & ~continuous, rng)
        draws = State(positions, logp - np.sum(white**2, axis=1) / 2, np.zeros_like(positions))
        dynamics = Dynamics(factor, factor.shape[1] ** -0.25, 4, _JITTER)
        return cls(draws, continuous, joint, dynamics)

    @property
    def size(self) -> int:
        """The number of joint coordinates."""
        return int(self.joint.sum())

    @property
    def can_resample(self) -> bool:
        """In many dimensions, no candidate is ever taken."""
        return self.size <= _MANY

    @property
    def mean(self) -> Array:
        """Of the joint coordinates."""
        return self.draws.position[:, self.joint].mean(axis=0)

    @cached_property
    def factor(self) -> Array:
        """A square root of the joint coordinates' covariance."""
        factor = _widened(self.dynamics.dense_factor, self.continuous, self.joint)
        is_real = (self.joint == self.continuous).all()
        return factor if is_real else adapted_factor(self.draws.position[:, self.joint], factor)

    @cached_property
    def mixture(self) -> Mixture:
        return self.fitted or Mixture.single(self.mean, self.factor)

    @property
    def proposal(self) -> Proposal:
        return Proposal(self.mixture, self.joint)

    @property
    def n_walkers(self) -> int:
        """Fewer in many dimensions, where each walker fills the processor by itself."""
        return int(np.clip(N_WALKERS * _MANY // len(self.continuous), N_WALKERS // 4, N_WALKERS))

    @property
    def most_components(self) -> int:
        """As many as the draws can pin down."""
        return min(12, 400 // self.size**2)

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        """`n` of the draws' positions, and no draw twice unless there are too few."""
        positions = self.draws.position
        return rng.choice(positions, n, replace=n > len(positions))

    def subset(self, mask: Array, rng: np.random.Generator) -> "Population":
        """A population made of some of the draws."""
        rows, factor = np.flatnonzero(mask), self.dynamics.dense_factor.copy()
        points = self.draws.position[rows][:, self.continuous]
        factor[self.continuous] = adapted_factor(points, factor[self.continuous])
        draws = self.draws.rows(rng.choice(rows, len(mask)))
        dynamics = self.dynamics._replace(factor=factor)
        return replace(self, draws=draws, dynamics=dynamics, fitted=None)

    def mixed_with(self, others: State, share: float, rng: np.random.Generator) -> "Population":
        """With a `share` of the draws taken from `others`, and a metric that spans both."""
        n = len(self.draws.logp)
        others = others.rows(rng.choice(len(others.logp), n))
        draws = others.where(rng.random(n) < share, self.draws)
        return replace(self, draws=draws).subset(np.ones(n, bool), rng)

    def restarted(self, draws: State, target: Target, rng: np.random.Generator) -> "Population":
        """Begin again from other `draws` of `target`, which may reach further."""
        mode = replace(self, draws=draws).subset(np.ones(len(draws.logp), bool), rng)
        return mode.adapted(target, 4, 1, rng).adapted(target, 8, 1, rng)

    def equilibrated(
        self, target: Target, rng: np.random.Generator, n_components: int = 1
    ) -> "Population":
        """Follow `target`, adapting until the population's mean and spread stop changing."""
        population = self
        for _ in range(_MAX_STAGES):
            last, population = population, population.adapted(target, 4, n_components, rng)
            if population.resembles(last):
                break
        return population.adapted(target, 8, n_components, rng)

    def adapted(
        self, target: Target, n_sweeps: int, n_components: int, rng: np.random.Generator
    ) -> "Population":
        """Draw `n_sweeps` times from each walker, and refit the moves."""
        state = self.walkers(target, rng)
        dynamics = self.dynamics
        kernel = self.kernel(target, n_candidates=2)
        sweeps, blocked = [], []
        for _ in range(n_sweeps):
            integers = rng.permutation(kernel.integers)[:_INTEGER_STEPS]
            state, outcome = replace(kernel, dynamics=[dynamics], integers=integers).sweep(
                state, rng
            )
            rates = outcome.acceptance_rate
            rate = float(rates.mean())
            step_size = adapted_step_size(dynamics.step_size, rate, TARGET_ACCEPTANCE, gain=1.5)
            dynamics = dynamics._replace(step_size=min(step_size, LONGEST_STEP))
            sweeps.append(state)
            blocked.append(np.mean(outcome.diverging | ((rates > 0) & (rates < 1e-4))))
        draws = State(*map(np.concatenate, zip(*sweeps, strict=True)))
        dynamics = dynamics._replace(factor=self._metric(draws))
        n_steps = adapted_n_steps(state, target, dynamics, _MAX_STEPS, rng)
        moved = replace(self, draws=draws, dynamics=dynamics._replace(n_steps=n_steps), fitted=None)
        moved = replace(moved, blocked=float(np.mean(blocked[n_sweeps // 2 :])))
        if n_components <= 1:
            return moved
        points = draws.position[:, self.joint]
        return replace(moved, fitted=Mixture.fit(points, moved.factor, n_components))

    def _metric(self, draws: State) -> Any:
        """The next factor of the dynamics."""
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
        """Fit the proposal closely, for a target that will not change again.

        Draws are too rare in the tails to fit a mixture there, and a walker sticks wherever a
        curved tail leaves the mixture. So a part of it is fitted to a heated target.
        """
        n_components = self.most_components
        population = self.adapted(target, 16, n_components, rng)
        if n_components <= 1:
            return population.stabilised(target, rng)
        if population.dynamics.step_size < _CRAWLING:
            # A funnel peaks in its neck, where walkers stay and shrink the step for all the others.
            # Now that the neck has a component, resampling leaves it only the share that it is due.
            population = population.equilibrated(target, rng, n_components)
            population = population.adapted(target, 16, n_components, rng)
        hot, heated = population, target.at_temperature(tail_temperature(self.size))
        for n_sweeps in (4, 12):
            hot = hot.adapted(heated, n_sweeps, n_components, rng)
        mixture = Mixture.of([population.mixture, hot.mixture], [0.75, 0.25])
        return replace(population, fitted=mixture).stabilised(target, rng)

    def stabilised(self, target: Target, rng: np.random.Generator) -> "Population":
        """With shorter steps, if trajectories diverge: walkers cannot enter where they do."""
        start, dynamics = target.at(self.sample(4 * self.n_walkers, rng)), self.dynamics
        for _ in range(_MOST_HALVINGS):
            if hmc_step(start, target, dynamics, rng)[1].diverging.mean() < _RARE:
                break
            dynamics = dynamics.halved()
        return replace(self, dynamics=dynamics)

    def walkers(self, target: Target, rng: np.random.Generator) -> State:
        """The walkers under `target`; those stranded far below the others join the others."""
        state = target.at(self.draws.position[-self.n_walkers :])
        ranked = np.sort(state.logp[state.logp > -np.inf])
        if not ranked.size:
            return state
        is_safe = state.logp > np.median(ranked) - 30 - state.position.shape[1]
        rescuers = rng.choice(np.flatnonzero(is_safe), len(is_safe))
        return state.rows(np.where(is_safe, np.arange(len(is_safe)), rescuers))

    def kernel(self, target: Target, n_candidates: int) -> TransitionKernel:
        """The moves that suit these walkers."""
        proposal = self.proposal if self.can_resample else None
        integers = np.flatnonzero(~self.continuous)
        return TransitionKernel(target, [self.dynamics], proposal, n_candidates, integers)

    def resembles(self, other: "Population") -> bool:
        """Whether each coordinate's centre and spread are much the same, and the step size too."""
        own, others = (each.draws.position[:, self.joint] for each in (self, other))
        spread = others.std(axis=0) + 1e-300
        stretch = (own.std(axis=0) + 1e-300) / spread
        shift = np.sqrt(np.mean(((self.mean - other.mean) / spread) ** 2))
        step = self.dynamics.step_size / other.dynamics.step_size
        return bool(np.abs(np.log([*stretch, step])).max() < np.log(2) and shift < 0.3)


def _widened(factor: Array, continuous: Array, joint: Array) -> Array:
    """The metric over the joint coordinates, with a unit cell's spread for each integer."""
    cells = np.eye(len(joint))[:, joint & ~continuous] / np.sqrt(12)
    return np.c_[factor, cells][joint]
