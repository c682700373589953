"""Many draws from the surrogate itself, which cost no calls."""

import math
from typing import NamedTuple

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import Target
from pymc_gphmc.posterior.approximation import Approximation

N_WEIGHING = 20_000


class Draws(NamedTuple):
    """Positions (n, D), their log density, and the statistics of the trajectory behind each."""

    position: Array
    lp: Array
    energy: Array
    step_size: Array
    n_steps: Array
    diverging: Array


@own_algebra()
def surrogate_draws(
    q: Approximation,
    n: int,
    rng: np.random.Generator,
    temperature: float = 1.0,
    shares: Array | None = None,
) -> Draws:
    """Draws from q ** (1 / temperature), each walker's in a run of their own.

    The modes get their own mass, unless other `shares` are given.
    """
    shares = q.weighed(N_WEIGHING, rng, temperature).shares if shares is None else shares
    labels = rng.choice(len(q.modes), n, p=shares)
    parts = []
    for index, count in zip(*np.unique(labels, return_counts=True), strict=True):
        mode, target = q.modes[index], q.within(index).tempered(temperature)
        parts.append(
            _run(mode if temperature == 1 else mode.settled(target, rng), target, count, rng)
        )
    order = np.argsort(np.argsort(labels, kind="stable"))
    return Draws(*(np.concatenate(column)[order] for column in zip(*parts, strict=True)))


def _run(mode: Population, target: Target, n: int, rng: np.random.Generator) -> Draws:
    kernel = mode.kernel(target, n_candidates=8)
    state = mode.walkers(target, rng)
    sweeps = []
    for _ in range(math.ceil(n / len(state.logp))):
        state, outcome = kernel.sweep(state, rng)
        sweeps.append((*state[:2], outcome.energy, *outcome[2:]))
    columns = zip(*sweeps, strict=True)
    return Draws(*(np.concatenate(np.stack(column, axis=1))[:n] for column in columns))
