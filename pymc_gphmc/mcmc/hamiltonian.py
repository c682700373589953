"""Hamiltonian Monte Carlo (Neal 2011)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.box import Box
from pymc_gphmc.mcmc.target import Density, State, Target, acceptance_probability

DIVERGENCE = 1000.0
"""The energy error beyond which a trajectory is reported as divergent, as in Stan and PyMC."""
LONGEST_STEP = 2.0
"""The largest step size. After jitter it is about a quarter period, which decorrelates a normal."""
_MAX_SHORT_STEPS = 16  # the most steps in a trajectory of `Dynamics.shortened`


class Dynamics(NamedTuple):
    """The settings of HMC trajectories: the metric, the step size and the number of steps.

    The inverse mass matrix is `factor @ factor.T`, with `factor` (D, k) dense or sparse. Momenta
    are kept whitened, as standard normals, and a zero row of `factor` holds a coordinate still.
    Each trajectory shrinks its step by a random ratio of up to `jitter`, which breaks
    resonances and lets it enter regions of higher curvature. If there is a `box`, trajectories
    run in its coordinates and with its metric.
    """

    factor: Any
    step_size: float
    n_steps: int
    jitter: float = 1.0
    box: Box | None = None

    def enter(self, state: State, target: Target) -> tuple[State, Target, Any]:
        """Return `state`, `target` and the metric, in the coordinates in which trajectories run."""
        if box := self.box:
            return box.enter(state), box.target(target), box.factor
        return state, target, self.factor

    def shortened(self, length: float) -> "Dynamics":
        """Return dynamics whose trajectories last between `length` / 4 and 2 * `length`.

        The trajectories are shorter if they would need more than `_MAX_SHORT_STEPS` steps.
        """
        n_steps = min(math.ceil(2 * length / self.step_size), _MAX_SHORT_STEPS)
        step_size = min(2 * length / n_steps, self.step_size)
        return self._replace(step_size=step_size, n_steps=n_steps, jitter=8.0)

    def widened(self, ratio: float) -> "Dynamics":
        """Return the dynamics for a target that is `ratio` times as wide."""
        box = self.box and self.box._replace(factor=ratio * self.box.factor)
        return self._replace(factor=ratio * self.factor, box=box)

    def halved(self) -> "Dynamics":
        """Return dynamics with twice as many steps, of half the size."""
        return self._replace(step_size=self.step_size / 2, n_steps=2 * self.n_steps)

    @property
    def dense_factor(self) -> Array:
        return self.factor.toarray() if isinstance(self.factor, csr_array) else self.factor

    def holding(self, held: Array) -> "Dynamics":
        """Return dynamics that keep the coordinates in the mask `held` fixed.

        The metric of the other coordinates becomes their covariance conditional on the held ones.
        """
        if not (rows := held & (abs(self.factor).sum(axis=1) > 0)).any():
            return self

        def conditional(factor: Array) -> Array:
            axes = np.linalg.qr(factor[rows].T, mode="complete")[0][:, rows.sum() :]
            return ~held[:, None] * (factor @ axes)

        box = self.box and Box(self.box.is_bounded & ~held, conditional(self.box.factor))
        return self._replace(factor=conditional(self.dense_factor), box=box)


class PhasePoint(NamedTuple):
    """Positions (B, D) and whitened momenta (B, k), with the log density and the force there."""

    position: Array
    momentum: Array
    logp: Array
    force: Array


Integrator = Callable[[PhasePoint, Density, Array, Array, Box | None], PhasePoint]
"""A function like `leapfrog`, of a point, a density, a factor, step sizes (B, 1) and a box."""


class Outcome(NamedTuple):
    """The statistics (B,) of each walker's trajectory in one HMC transition."""

    energy: Array
    acceptance_rate: Array
    step_size: Array
    n_steps: Array
    diverging: Array


def leapfrog(
    start: PhasePoint, density: Density, factor: Array, step_size: Array, box: Box | None
) -> PhasePoint:
    """Return the point after one step: half kick, drift, half kick (Neal 2011, section 2.3)."""
    return _kick_drift_kick(start, density, factor, step_size / 2, step_size, box)


def rotation(
    start: PhasePoint, density: Density, factor: Array, angle: Array | float, box: Box | None = None
) -> PhasePoint:
    """Return the point after one leapfrog step that is modified to be exact for a normal.

    The kick and the drift are rescaled so that the step rotates phase space by `angle` if the
    target is the normal with the metric's covariance. So the step size need not shrink as
    dimensions are added (Beskos et al. 2011).
    """
    return _kick_drift_kick(start, density, factor, np.tan(angle / 2), np.sin(angle), box)


def _kick_drift_kick(
    start: PhasePoint,
    density: Density,
    factor: Array,
    kick: Array | float,
    drift: Array | float,
    box: Box | None,
) -> PhasePoint:
    """Return the point after a kick, a drift and a second kick, of the given lengths.

    The step is reversible and preserves volume for any force that depends on position alone.
    """
    momentum = start.momentum + kick * (start.force @ factor)
    if box:
        position, momentum = box.drift(start.position, momentum, drift)
    else:
        position = start.position + (drift * momentum) @ factor.T
    logp, force = density(position)
    return PhasePoint(position, momentum + kick * (force @ factor), logp, force)


def energy(phase: PhasePoint) -> Array:
    """Return the Hamiltonian, which is the kinetic energy minus the log density."""
    return np.einsum("...k,...k->...", phase.momentum, phase.momentum) / 2 - phase.logp


def launch(state: State, dynamics: Dynamics, rng: np.random.Generator) -> tuple[PhasePoint, Array]:
    """Return a starting point with fresh momenta (B, k), and jittered step sizes (B, 1)."""
    momentum = rng.standard_normal((len(state.logp), dynamics.factor.shape[1]))
    step_size = dynamics.step_size / dynamics.jitter ** rng.random((len(state.logp), 1))
    return PhasePoint(state.position, momentum, state.logp, state.force), step_size


@np.errstate(all="ignore")
def hmc_step(
    state: State,
    target: Target,
    dynamics: Dynamics,
    rng: np.random.Generator,
    integrate: Integrator = rotation,
) -> tuple[State, Outcome]:
    """Return the state after one trajectory and its Metropolis test, and the statistics of both.

    The transition is reversible with respect to `target`. A trajectory is rejected once it
    diverges, or reaches a point where the density is zero.
    """
    box = dynamics.box
    start, target, factor = dynamics.enter(state, target)
    phase, step_size = launch(start, dynamics, rng)
    before = energy(phase)
    is_going = np.ones(len(before), bool)
    diverging = ~is_going
    n_steps = np.zeros(len(before), int)
    for _ in range(dynamics.n_steps):
        phase = integrate(phase, target.density, factor, step_size, box)
        n_steps += is_going
        has_ended = is_going & ~(energy(phase) - before < DIVERGENCE)
        diverging |= has_ended & (phase.logp > -np.inf)
        is_going &= ~has_ended
        if not is_going.any():
            break
    proposal = target.state(phase.position, phase.logp, phase.force)
    after = energy(phase._replace(logp=proposal.logp))
    rate = is_going * acceptance_probability(before - after)
    accepted = rng.random(len(rate)) < rate
    outcome = Outcome(np.where(accepted, after, before), rate, step_size[:, 0], n_steps, diverging)
    end = proposal.where(accepted, start)
    if not box:
        return end, outcome
    result = box.leave(end).where(accepted, state)
    return result, outcome._replace(energy=outcome.energy + end.logp - result.logp)
