"""Many draws from the surrogate itself, which cost no calls."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.arithmetic import own_algebra
from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.surrogate_posterior import Approximation


class Draws(NamedTuple):
    """Positions (n, D), their log density, and the statistics of the trajectories behind each."""

    position: Array
    lp: Array
    energy: Array
    step_size: Array
    n_steps: Array
    diverging: Array


@own_algebra()
def surrogate_draws(q: Approximation, n: int, rng: np.random.Generator) -> Draws:
    """Draws that are independent, if q `has_converged`."""
    kernel = q.kernel if q.can_forget else replace(q.kernel, n_sweeps=1)
    walkers = q.walkers(min(n, 2 * q.modes[0].n_walkers), rng)
    moves = kernel.run(walkers, n, rng)
    return Draws(*moves._replace(kinetic=moves.kinetic - moves.logp))


@own_algebra()
def heated_draws(
    q: Approximation, n: int, temperature: float, shares: Array, rng: np.random.Generator
) -> Array:
    """Positions (n, D) from q ** (1 / `temperature`), with these `shares` for its modes."""
    parts = []
    for index, count in enumerate(rng.multinomial(n, shares)):
        target = q.within(index).tempered(temperature)
        mode = q.modes[index].settled(target, rng)
        kernel = mode.kernel(target, n_candidates=8)
        parts.append(kernel.run(mode.walkers(target, rng).position, count, rng).position)
    return np.concatenate(parts)
