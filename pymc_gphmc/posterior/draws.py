"""Many draws from the surrogate itself, which cost no calls."""

from dataclasses import replace

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.kernel import Moves
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior


@sampler_arithmetic()
def surrogate_draws(q: SurrogatePosterior, n: int, rng: np.random.Generator) -> Moves:
    """Return `n` draws from q, which are independent if q `has_converged`."""
    kernel = q.kernel if q.mixes else replace(q.kernel, n_sweeps=1)
    walkers = q.walkers(min(n, 2 * q.modes[0].n_walkers), rng)
    return kernel.run(walkers, n, rng)


@sampler_arithmetic()
def tempered_draws(
    q: SurrogatePosterior, n: int, temperature: float, shares: Array, rng: np.random.Generator
) -> Array:
    """Return positions (n, D) from q ** (1 / `temperature`), with these `shares` for its modes."""
    parts = []
    for index, count in enumerate(rng.multinomial(n, shares)):
        target = q.within(index).at_temperature(temperature)
        mode = q.modes[index].equilibrated(target, rng)
        kernel = mode.kernel(target, n_candidates=8)
        parts.append(kernel.run(mode.walkers(target, rng).position, count, rng).position)
    return np.concatenate(parts)
