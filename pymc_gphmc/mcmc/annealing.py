"""Independent populations of walkers, each by sequential Monte Carlo from a tempered target.

Walkers cannot travel along a thin curved ridge, nor enter its thinner end. Tempering widens the
ridge until they cross it freely. While beta rises back to 1, the walkers only have to equilibrate
across the ridge, and their weights give each part of it the right mass (Del Moral, Doucet and Jasra
2006).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.adaptation import force_factor, with_adapted_step
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import State, Target

N_POPULATIONS = 16
N_PARTICLES = 512  # walkers in each population that makes draws
_EASY_STEP_SIZE = 0.5  # a step size, in standard deviations, above which a mode is easy to cross
_THIN_STEP_SIZE = 0.06  # a step size below which a trajectory crosses only part of a mode
_MAX_BLOCKED = 0.05  # a share of blocked trajectories above which a mode is hard to cross
_MAX_LEVELS = 12  # the most times that beta is lowered
_MAX_RUNGS = 300
_ESS_SHARE = 0.95  # the effective share of the particles after one rung's reweighting

TemperingPath = Callable[[float], Target]
"""A map from a power beta to a density, which is the target at 1 and wider for a smaller beta."""


class Rung(NamedTuple):
    """One power beta of a ladder, and the dynamics that equilibrate the particles at that power."""

    beta: float
    dynamics: Dynamics


class Particles(NamedTuple):
    """P populations of n weighted walkers, with `log_weights` of the shape (P, n).

    Particles with a common ancestor are in adjacent rows.
    """

    state: State
    log_weights: Array

    @classmethod
    def at(cls, target: Target, positions: Array, n_populations: int) -> "Particles":
        """Return equally weighted particles at `positions`, split into `n_populations`."""
        return cls(target.at(positions), np.zeros(len(positions)).reshape(n_populations, -1))

    def reweighted(self, target: Target, rng: np.random.Generator) -> "Particles":
        """Return the particles weighted for a new `target`, and resampled if the ESS is too low."""
        state = target.at(self.state.position)
        with np.errstate(invalid="ignore"):
            gains = np.nan_to_num(state.logp - self.state.logp, nan=-np.inf).clip(-1e30, 1e30)
        particles = Particles(state, self.log_weights + gains.reshape(self.log_weights.shape))
        return particles.resampled(rng, least_effective=0.5)

    def resampled(self, rng: np.random.Generator, least_effective: float = np.inf) -> "Particles":
        """Return the particles after systematic resampling within each population.

        A population is resampled only if its ESS, as a share of its size, is under
        `least_effective`.
        """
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
    """A temperature ladder: the fixed `rungs` that anneal walkers from the power `beta` to 1.

    `modes` and `walkers` are the tuned populations and the starting positions at `beta`. Of the
    particles that reach 1, one in `thinning` is taken as a draw. In the methods, `tempered` is the
    transition kernel at `beta`.
    """

    beta: float
    modes: Sequence[Population]
    walkers: Array
    rungs: Sequence[Rung]
    thinning: int = 1

    def draws(
        self, tempered: TransitionKernel, path: TemperingPath, n: int, rng: np.random.Generator
    ) -> Array:
        """Return `n` positions (n, D) from new populations, with related ones in adjacent rows.

        Every move takes new populations. So no two chains share a population, and a population's
        error shows in R-hat and the ESS.
        """
        n_populations = math.ceil(n * self.thinning / N_PARTICLES)
        positions = self.annealed(tempered, path, n_populations, n_populations, rng).position
        return positions[((np.arange(n) + rng.random()) * len(positions) / n).astype(int)]

    def annealed(
        self,
        tempered: TransitionKernel,
        path: TemperingPath,
        n_moves: int,
        n_populations: int,
        rng: np.random.Generator,
    ) -> State:
        """Return equally weighted particles that have been annealed through all the rungs.

        The particles start from `n_moves` independent moves of the `walkers`, which are divided
        among `n_populations`.
        """
        starts = [tempered.move(self.walkers, rng).position for _ in range(n_moves)]
        particles = Particles.at(path(self.beta), np.concatenate(starts), n_populations)
        for beta, dynamics in self.rungs:
            target = path(beta)
            particles = particles.reweighted(target, rng)
            state, _ = hmc_step(particles.state, target, dynamics, rng)
            particles = particles._replace(state=state)
        return particles.resampled(rng).state

    def lengthened(self) -> "Ladder":
        """Return a copy whose trajectories have three times as many steps."""
        rungs = [Rung(beta, each._replace(n_steps=3 * each.n_steps)) for beta, each in self.rungs]
        return replace(self, rungs=rungs)


def is_thin(mode: Population) -> bool:
    """Return whether the mode is so thin or curved that its walkers need annealing to cover it.

    The answer is False in very many dimensions, where annealing takes too long.
    """
    is_blocked = mode.blocked > 2 * _MAX_BLOCKED and not mode.dynamics.box
    return mode.can_resample and (_has_tiny_steps(mode) or is_blocked)


def needs_annealing(mode: Population) -> bool:
    """Return whether the mode is thin, or is a sheet whose walkers would miss where it bends."""
    return is_thin(mode) or bool(mode.dynamics.box)


def has_short_trajectories(mode: Population) -> bool:
    """Return whether trajectories are too short to travel along the mode.

    Only resampling then moves the walkers along the mode, so they miss whatever the mixture misses.
    """
    _, step_size, n_steps, jitter, _ = mode.dynamics
    return _has_tiny_steps(mode) and n_steps * step_size / math.sqrt(jitter) < 0.85


def _has_tiny_steps(mode: Population) -> bool:
    """Return whether the steps are so small that only annealing can take walkers along the mode.

    Along a sheet that a box has flattened, walkers travel with much smaller steps than along a
    bend. Annealing would serve them worse, as its particles collect in the sheet's wide parts.
    """
    return mode.dynamics.step_size * (4 if mode.dynamics.box else 1) < _THIN_STEP_SIZE


def _is_easy_to_cross(mode: Population) -> bool:
    """Return whether trajectories cross the mode easily, or the dimension rules out annealing."""
    return not mode.can_resample or (
        mode.dynamics.step_size > _EASY_STEP_SIZE and mode.blocked < _MAX_BLOCKED
    )


def annealed_draws(
    mode: Population, path: TemperingPath, rng: np.random.Generator, *, until_easy: bool = True
) -> State:
    """Return draws from `mode`, by tempering it and annealing `N_POPULATIONS` independently.

    If `until_easy` is False, beta is lowered only once, even if the mode is still hard to cross.
    """
    [tempered], beta = tempered_modes([mode], [path], rng, _MAX_LEVELS if until_easy else 1)
    return choose_rungs(path, beta, tempered, tempered.sample(N_PARTICLES, rng), rng)[1]


def tempered_modes(
    modes: Sequence[Population],
    paths: Sequence[TemperingPath],
    rng: np.random.Generator,
    max_levels: int = _MAX_LEVELS,
    beta: float = 1.0,
) -> tuple[Sequence[Population], float]:
    """Return the modes tempered until each is easy to cross, and the power that this took.

    The power is lowered from `beta` at least once, and at most `max_levels` times.
    """
    for _ in range(max_levels):
        slopes = _beta_slopes(paths[0], beta, modes[0].draws.position[-modes[0].n_walkers :])
        beta /= 1 + 2 / np.fmax(beta * np.std(slopes[np.isfinite(slopes)]), 0.5)
        pairs = zip(modes, paths, strict=True)
        modes = [mode.adapted(path(beta), 4, 1, rng) for mode, path in pairs]
        if all(map(_is_easy_to_cross, modes)):
            break
    return modes, beta


def choose_rungs(
    path: TemperingPath,
    beta: float,
    tempered: Population,
    positions: Array,
    rng: np.random.Generator,
) -> tuple[list[Rung], State]:
    """Return rungs from `beta` to 1, and the particles at 1 of the annealing that chose them.

    The particles start at `positions`, and `tempered` is the mode's population at `beta`.
    """
    particles = Particles.at(path(beta), positions, N_POPULATIONS)
    dynamics = tempered.dynamics._replace(step_size=0.7, n_steps=3, jitter=3.0, box=None)
    rungs: list[Rung] = []
    while beta < 1:
        slopes = _beta_slopes(path, beta, particles.state.position[::4])
        least = beta ** (1 - 1 / (_MAX_RUNGS - len(rungs)))
        beta = max(least, next_beta(slopes, beta, _ESS_SHARE))
        target = path(beta)
        particles = particles.reweighted(target, rng)
        if tempered.can_resample:
            factor = force_factor(particles.state.force, dynamics.factor, tempered.dynamics.factor)
            dynamics = dynamics._replace(factor=factor)
        rungs.append(Rung(beta, dynamics))
        state, outcome = hmc_step(particles.state, target, dynamics, rng)
        particles = particles._replace(state=state)
        dynamics = with_adapted_step(dynamics, outcome, longest=1.0)
    return rungs, particles.resampled(rng).state


def next_beta(loglik: Array, beta: float, kept: float = 0.5) -> float:
    """Return the largest power, up to 1, at which reweighting leaves the share `kept` effective.

    `loglik` holds the log-likelihoods of draws that were made at the power `beta`.
    """
    loglik = loglik[loglik > -np.inf]
    steps = (1 - beta) * np.geomspace(1, 1e-30, 300)
    if not loglik.size:
        return 1.0
    is_safe = kept * len(loglik) * np.sum(softmax(np.outer(steps, loglik), axis=1) ** 2, axis=1) < 1
    is_safe[-1] = True
    return 1.0 if is_safe[0] else float(beta + steps[is_safe.argmax()])


@np.errstate(invalid="ignore")
def _beta_slopes(path: TemperingPath, beta: float, positions: Array) -> Array:
    """Return the derivative (n,) of the log density by beta, from a finite difference."""
    slopes = (path(beta).logp(positions) - path(0.9 * beta).logp(positions)) / (0.1 * beta)
    return np.nan_to_num(slopes, nan=-np.inf, neginf=-np.inf)
