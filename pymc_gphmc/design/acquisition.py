"""Where to call next: Rasmussen's exploration, by HMC on the energy mu - sigma."""

from collections.abc import Sequence

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.population import Population, tail_temperature
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.posterior.approximation import Approximation

_RUNS_PER_LEAD = 4
_LEAD_LENGTH = 0.5  # in standard deviations


@own_algebra()
def next_batch(
    q: Approximation, size: int, rng: np.random.Generator, leads: Sequence[Array] = ()
) -> tuple[Array, Array]:
    """Plain draws, which measure the error, and acquired points; also which are the plain.

    Up to half of the latter follow the `leads`: positions where the last fit was far too low.
    """
    needs = q.shares**0.25  # A light mode needs nearly as many runs as a heavy one.
    edges = np.rint(np.cumsum([0, *needs]) / needs.sum() * size).astype(int)
    batches, is_typical = [], []
    for index, n in enumerate(np.diff(edges)):
        n_plain = max((n + 1) // 2 if n < 24 else 12, int(0.4 * n))
        draws = q.modes[index].draws.position
        plain = rng.choice(draws, n_plain, replace=n_plain > len(draws))
        own = [each for each in leads if q.regions(each[None]) == index]
        batches += [plain, acquire(q, index, n - n_plain, own, rng)]
        is_typical += [q.shares[index] > 0.01] * n_plain + [False] * (n - n_plain)
    return np.concatenate(batches), np.array(is_typical)


@own_algebra()
def pilot_batch(q: Approximation, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """What exact chains would propose: draws from q, and a quarter from its heavy-tailed sketch."""
    positions = q.pooled_draws(size, rng)[rng.permutation(size)]
    is_typical = np.arange(size) >= size // 4
    if q.density.emulator.structure:  # In so many dimensions, no chain goes where the sketch leads.
        return positions, np.ones(size, bool)
    sketch = Mixture.of([mode.mixture for mode in q.modes], q.shares)
    positions[: size // 4, q.modes[0].joint] = sketch.sample(size // 4, rng)
    return positions, is_typical


def acquire(
    q: Approximation, mode: int, n: int, leads: Sequence[Array], rng: np.random.Generator
) -> Array:
    """Positions (n, D) in one mode that have density, are uncertain, and teach different things."""
    population = q.modes[mode]
    if q.density.emulator.structure:
        return _stretched(q, population, n, rng)
    temperature = tail_temperature(len(population.factor))
    hot = q.within(mode, q.density.optimistic).tempered(temperature)
    factor = population.dynamics.factor * np.sqrt(temperature)
    dynamics = population.dynamics._replace(factor=factor, jitter=4.0)

    def best(state: State, dynamics: Dynamics, n: int) -> Array:
        assert isinstance(q.density.emulator, Emulator)
        visited = [state := hmc_step(state, hot, dynamics, rng)[0] for _ in range(3 + n // 64)]
        candidates = State(*map(np.concatenate, zip(*visited, strict=True)))
        depth = np.median(population.draws.logp) - temperature * candidates.logp
        relevance = np.exp(-0.3 * np.maximum(depth, 0))
        covariance = q.density.emulator.covariance(
            q.density.factorisation.before(candidates.position)[0]
        )
        return candidates.position[most_informative(covariance, relevance, n)]

    n_led = min(n // 2, _RUNS_PER_LEAD * len(leads))
    found = best(population.walkers(hot, rng), dynamics, n - n_led)
    if not n_led:
        return found
    # A bent tail is a small target for walkers, but one run in it shows where the next ones lie.
    starts = hot.at(np.resize(leads[: 1 + n_led // 2], (population.n_walkers, len(leads[0]))))
    return np.r_[found, best(starts, dynamics.shortened(_LEAD_LENGTH), n_led)]


def _stretched(q: Approximation, mode: Population, n: int, rng: np.random.Generator) -> Array:
    """With hundreds of inputs every draw is new. These are widened to reach each expert's tails."""
    n_features = max(len(expert.hyper.input_map.axes) for expert in q.density.emulator.experts)
    draws, mean = mode.distinct(n, rng), mode.draws.position.mean(axis=0)
    return np.where(
        mode.continuous, mean + np.sqrt(tail_temperature(n_features)) * (draws - mean), draws
    )


def most_informative(covariance: Array, relevance: Array, n: int) -> Array:
    """Pick `n` indices, each the most uncertain given those before: a pivoted Cholesky."""
    variances = np.diag(covariance).copy()
    rows = np.zeros((n, len(variances)))
    picks: list[int] = []
    for i in range(n):
        scores = variances * relevance
        scores[picks] = -np.inf
        picks.append(pick := int(np.argmax(scores)))
        if variances[pick] > 1e-8 * covariance[pick, pick] > 0:
            rows[i] = (covariance[pick] - rows[:i, pick] @ rows[:i]) / np.sqrt(variances[pick])
            variances -= rows[i] ** 2
    return np.array(picks, dtype=int)
