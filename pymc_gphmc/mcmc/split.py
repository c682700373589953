"""Split HMC (Neal 2011, section 5.5.1): glide on the surrogate, and be kicked by its error.

The surrogate takes the stiff part of the force, so the steps between true gradients can be long.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics, Outcome, Phase, energy, launch, leapfrog
from pymc_gphmc.mcmc.target import Density, State, acceptance_probability, zero_if_undefined


class Stop(NamedTuple):
    """A state on a trajectory, the surrogate's log density there, and its test."""

    proposal: Phase
    logq: Array
    outcome: Outcome
    is_accepted: Array


def split_trajectory(
    start: State,
    true: Density,
    surrogate: Density,
    dynamics: Dynamics,
    inner_step: float,
    rng: np.random.Generator,
) -> Iterator[Stop]:
    """One stop for each call of `true`, and each is a transition from `start` in its own right.

    So every call gives a draw: the proposal if it is accepted, and otherwise `start` (Nishimura
    and Dunson 2020). Only the last may start the next trajectory. A walker that has diverged
    goes on as NaN, and costs no more calls.
    """
    factor, n_inner = dynamics.factor, math.ceil(dynamics.step_size / inner_step)
    real, step_size = launch(start, dynamics, rng)
    level, glide = energy(real), Phase(*real[:2], *surrogate(real.position))

    def kicked(glide: Phase, force: Array) -> Phase:
        error = np.nan_to_num(force - glide.force, nan=0.0)  # Any force of the position will do.
        return glide._replace(momentum=glide.momentum + step_size / 2 * (error @ factor))

    for _ in range(dynamics.n_steps):
        glide = kicked(glide, real.force)
        for _ in range(n_inner):
            glide = leapfrog(glide, surrogate, factor, step_size / n_inner)
        logp, force = true(glide.position)
        glide = kicked(glide, force)
        real = glide._replace(logp=zero_if_undefined(logp), force=force)
        error = energy(real) - level
        rate = acceptance_probability(-error)
        is_accepted = rng.random(len(rate)) < rate
        outcome = Outcome(np.where(is_accepted, level + error, level), error, rate)
        yield Stop(real, glide.logp, outcome, is_accepted)
        glide = glide._replace(
            position=np.where(outcome.diverging[:, None], np.nan, glide.position)
        )
