"""Many draws from the surrogate itself, which cost no calls."""

import math
from collections.abc import Sequence

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.emulation.landscape import Landscape
from pymc_gphmc.exploration.modes import Mode, weighed
from pymc_gphmc.mcmc.population import N_WALKERS


@own_algebra()
def surrogate_draws(
    landscape: Landscape,
    modes: Sequence[Mode],
    n: int,
    rng: np.random.Generator,
    temperature: float = 1.0,
) -> Array:
    """Positions (n, D) from q ** (1 / temperature), each walker's draws in a run of their own."""
    targets = [landscape.within(index).tempered(temperature) for index in range(len(modes))]
    shares = [mode.share for mode in weighed(modes, targets, 20_000, rng)]
    labels = rng.choice(len(modes), n, p=shares)
    draws = np.empty((n, landscape.factorisation.layout.size))
    for index, (mode, target) in enumerate(zip(modes, targets, strict=True)):
        count = int(np.sum(labels == index))
        population = mode.population if temperature == 1 else mode.population.settled(target, rng)
        state, sweeps = population.walkers(target, rng), []
        for _ in range(math.ceil(count / N_WALKERS)):
            for _ in range(2):
                state, _ = population.sweep(state, target, population.dynamics, rng)
            sweeps.append(state.position)
        if count:
            draws[labels == index] = np.concatenate(np.stack(sweeps, axis=1))[:count]
    return draws
