"""Independent populations of walkers, each by sequential Monte Carlo from a tempered target.

Walkers cannot travel a thin bent ridge, nor enter its thinner end. Tempering widens it until they
cross it freely. On the way back they need only settle across it, and their weights give each part
its share (Del Moral, Doucet and Jasra 2006).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.adaptation import TARGET_ACCEPTANCE, adapted_step_size, force_factor
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import State, Target

N_POPULATIONS = 16
N_PARTICLES = 512
_ROUND = 0.5  # a step size, in standard deviations, at which walkers cross a mode with ease
_THIN = 0.06  # one at which a trajectory goes only part of the way
_BLOCKED = 0.05  # a share of the trajectories, at which something walls the walkers in
_MAX_LEVELS = 12
_MAX_RUNGS = 300
_KEPT = 0.95  # the share of the particles that a rung leaves effective

TemperingPath = Callable[[float], Target]
"""From a power beta to a density: the target at 1, and wider below."""


class Rung(NamedTuple):
    """A power on the way back to 1, and the trajectories that settle particles there."""

    beta: float
    dynamics: Dynamics


class Particles(NamedTuple):
    """Populations (P, n) of weighted walkers. Those with a common ancestor stand together."""

    state: State
    log_weights: Array

    @classmethod
    def at(cls, target: Target, positions: Array, n_populations: int) -> "Particles":
        return cls(target.at(positions), np.zeros(len(positions)).reshape(n_populations, -1))

    def reweighted(self, target: Target, rng: np.random.Generator) -> "Particles":
        state = target.at(self.state.position)
        with np.errstate(invalid="ignore"):
            gains = np.nan_to_num(state.logp - self.state.logp, nan=-np.inf).clip(-1e30, 1e30)
        particles = Particles(state, self.log_weights + gains.reshape(self.log_weights.shape))
        return particles.resampled(rng, least_effective=0.5)

    def resampled(self, rng: np.random.Generator, least_effective: float = np.inf) -> "Particles":
        """Systematically, in each population of which a smaller share than that is effective."""
        weights = softmax(self.log_weights, axis=1)
        size = weights.shape[1]
        is_due = size * np.sum(weights**2, axis=1, keepdims=True) > 1 / least_effective
        edges = np.floor(size * weights.cumsum(axis=1) + rng.random(is_due.shape)).clip(max=size)
        edges[:, -1] = size
        counts = np.where(is_due, np.diff(edges, axis=1, prepend=0), 1).astype(int)
        rows = np.repeat(np.arange(weights.size), counts.ravel())
        return Particles(self.state.rows(rows), np.where(is_due, 0, self.log_weights))


@dataclass(frozen=True)
class Ladder:
    """The fixed way from `walkers` in the `modes` of a target at the power `beta`, back to 1.

    One in `thinning` of the particles that arrive is taken for a draw.
    """

    beta: float
    modes: Sequence[Population]
    walkers: Array
    rungs: Sequence[Rung]
    thinning: int = 1

    def draws(
        self, hot: TransitionKernel, path: TemperingPath, n: int, rng: np.random.Generator
    ) -> Array:
        """Positions (n, D) from new populations. Any that are related stand together."""
        n_populations = math.ceil(n * self.thinning / N_PARTICLES)
        positions = self.annealed(hot, path, n_populations, n_populations, rng).position
        return positions[((np.arange(n) + rng.random()) * len(positions) / n).astype(int)]

    def annealed(
        self,
        hot: TransitionKernel,
        path: TemperingPath,
        n_moves: int,
        n_populations: int,
        rng: np.random.Generator,
    ) -> State:
        """The ends of `n_moves` of the walkers, shared among populations and brought down to 1."""
        starts = [hot.move(self.walkers, rng).position for _ in range(n_moves)]
        particles = Particles.at(path(self.beta), np.concatenate(starts), n_populations)
        for beta, dynamics in self.rungs:
            target = path(beta)
            particles = particles.reweighted(target, rng)
            state, _ = hmc_step(particles.state, target, dynamics, rng)
            particles = particles._replace(state=state)
        return particles.resampled(rng).state

    def lengthened(self) -> "Ladder":
        """With three times the trajectories' steps."""
        rungs = [Rung(beta, each._replace(n_steps=3 * each.n_steps)) for beta, each in self.rungs]
        return replace(self, rungs=rungs)


def is_thin(mode: Population) -> bool:
    """Whether walkers need annealing to keep up. In very many dimensions, it takes too long."""
    return mode.can_resample and (mode.dynamics.step_size < _THIN or mode.blocked > 2 * _BLOCKED)


def has_short_trajectories(mode: Population) -> bool:
    """Whether only resampling moves walkers along it, so that they miss what the mixture does."""
    step_size, n_steps = mode.dynamics.step_size, mode.dynamics.n_steps
    return step_size < _THIN and step_size * n_steps < 1.2


def _is_round(mode: Population) -> bool:
    return not mode.can_resample or (mode.dynamics.step_size > _ROUND and mode.blocked < _BLOCKED)


def annealed_draws(
    mode: Population, path: TemperingPath, rng: np.random.Generator, *, goes_far: bool = True
) -> State:
    """Draws from the mode, by `N_POPULATIONS` that are heated, and then cooled independently."""
    [hot], beta = tempered_modes([mode], [path], rng, _MAX_LEVELS if goes_far else 1)
    return choose_rungs(path, beta, hot, hot.sample(N_PARTICLES, rng), rng)[1]


def tempered_modes(
    modes: Sequence[Population],
    paths: Sequence[TemperingPath],
    rng: np.random.Generator,
    max_levels: int = _MAX_LEVELS,
    beta: float = 1.0,
) -> tuple[Sequence[Population], float]:
    """The modes at a power that is one level below `beta`, and more until each is round."""
    for _ in range(max_levels):
        energies = _energies(paths[0], beta, modes[0].draws.position[-modes[0].n_walkers :])
        beta /= 1 + 2 / np.fmax(beta * np.std(energies[np.isfinite(energies)]), 0.5)
        pairs = zip(modes, paths, strict=True)
        modes = [mode.adapted(path(beta), 4, 1, rng) for mode, path in pairs]
        if all(map(_is_round, modes)):
            break
    return modes, beta


def choose_rungs(
    path: TemperingPath, beta: float, hot: Population, positions: Array, rng: np.random.Generator
) -> tuple[list[Rung], State]:
    """Choose rungs from `beta` to 1 by cooling populations from `positions`; also their ends."""
    particles = Particles.at(path(beta), positions, N_POPULATIONS)
    dynamics = hot.dynamics._replace(step_size=0.7, n_steps=3, jitter=3.0)
    rungs: list[Rung] = []
    while beta < 1:
        energies = _energies(path, beta, particles.state.position[::4])
        least = beta ** (1 - 1 / (_MAX_RUNGS - len(rungs)))
        beta = max(least, next_beta(energies, beta, _KEPT))
        target = path(beta)
        particles = particles.reweighted(target, rng)
        if hot.can_resample:
            factor = force_factor(particles.state.force, dynamics.factor, hot.dynamics.factor)
            dynamics = dynamics._replace(factor=factor)
        rungs.append(Rung(beta, dynamics))
        state, outcome = hmc_step(particles.state, target, dynamics, rng)
        particles = particles._replace(state=state)
        rate = float(outcome.acceptance_rate.mean())
        step_size = adapted_step_size(dynamics.step_size, rate, TARGET_ACCEPTANCE, gain=1.5)
        dynamics = dynamics._replace(step_size=min(step_size, 1.0))
    return rungs, particles.resampled(rng).state


def next_beta(loglik: Array, beta: float, kept: float = 0.5) -> float:
    """The largest power of the likelihood, up to 1, that leaves this share of draws effective."""
    loglik = loglik[loglik > -np.inf]
    steps = (1 - beta) * np.geomspace(1, 1e-30, 300)
    if not loglik.size:
        return 1.0
    is_safe = kept * len(loglik) * np.sum(softmax(np.outer(steps, loglik), axis=1) ** 2, axis=1) < 1
    is_safe[-1] = True
    return 1.0 if is_safe[0] else float(beta + steps[is_safe.argmax()])


@np.errstate(invalid="ignore")
def _energies(path: TemperingPath, beta: float, positions: Array) -> Array:
    """The slope (n,) of the log density by beta."""
    slopes = (path(beta).logp(positions) - path(0.9 * beta).logp(positions)) / (0.1 * beta)
    return np.nan_to_num(slopes, nan=-np.inf, neginf=-np.inf)
