"""Hamiltonian Monte Carlo (Neal 2011)."""

import math
from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.target import Density, State, Target, acceptance_probability

DIVERGENCE = 1000.0
"""The energy error beyond which a trajectory is reported as divergent, as in Stan and PyMC."""
_MAX_SHORT_STEPS = 16


class Dynamics(NamedTuple):
    """How trajectories run.

    The inverse mass matrix is `factor @ factor.T`, with `factor` of shape (D, k). Momenta are
    kept whitened, as standard normals, and a zero row of `factor` holds a coordinate still.
    Each trajectory shrinks its step by a random ratio of up to `jitter`, which breaks
    resonances and lets it enter regions of higher curvature. NUTS ignores `n_steps`.
    """

    factor: Array
    step_size: float
    n_steps: int
    jitter: float = 1.0

    def shortened(self, length: float) -> "Dynamics":
        """Trajectories of between a quarter of `length` and twice it."""
        n_steps = min(math.ceil(2 * length / self.step_size), _MAX_SHORT_STEPS)
        return Dynamics(self.factor, min(2 * length / n_steps, self.step_size), n_steps, 8.0)


class Phase(NamedTuple):
    position: Array
    momentum: Array
    logp: Array
    force: Array


class Outcome(NamedTuple):
    """What happened to each walker in one transition."""

    energy: Array
    energy_error: Array
    acceptance_rate: Array

    @property
    def diverging(self) -> Array:
        return ~(np.abs(self.energy_error) < DIVERGENCE)


def leapfrog(start: Phase, density: Density, factor: Array, step_size: Array | float) -> Phase:
    """Advance one step: half kick, drift, half kick (Neal 2011, section 2.3).

    Reversible and volume-preserving for any force that depends on position alone.
    """
    half_step = step_size / 2
    momentum = start.momentum + half_step * (start.force @ factor)
    position = start.position + (step_size * momentum) @ factor.T
    logp, force = density(position)
    return Phase(position, momentum + half_step * (force @ factor), logp, force)


def energy(phase: Phase) -> Array:
    """The Hamiltonian: kinetic energy less log density."""
    return np.einsum("...k,...k->...", phase.momentum, phase.momentum) / 2 - phase.logp


def launch(state: State, dynamics: Dynamics, rng: np.random.Generator) -> tuple[Phase, Array]:
    """Fresh momenta (B, k) and step sizes (B, 1)."""
    momentum = rng.standard_normal((len(state.logp), dynamics.factor.shape[1]))
    step_size = dynamics.step_size / dynamics.jitter ** rng.random((len(state.logp), 1))
    return Phase(state.position, momentum, state.logp, state.force), step_size


def hmc_step(
    state: State, target: Target, dynamics: Dynamics, rng: np.random.Generator
) -> tuple[State, Outcome]:
    """One trajectory and its Metropolis test. Reversible with respect to `target`."""
    phase, step_size = launch(state, dynamics, rng)
    before = energy(phase)
    for _ in range(dynamics.n_steps):
        phase = leapfrog(phase, target.density, dynamics.factor, step_size)
    proposal = target.state(phase.position, phase.logp, phase.force)
    error = energy(phase._replace(logp=proposal.logp)) - before
    rate = acceptance_probability(-error)
    accepted = rng.random(len(rate)) < rate
    outcome = Outcome(np.where(accepted, before + error, before), error, rate)
    return proposal.where(accepted, state), outcome
