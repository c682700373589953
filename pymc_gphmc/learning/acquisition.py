"""Where to call next: Rasmussen's exploration, by HMC on the energy mu - sigma."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.mcmc.annealing import annealed_draws, is_thin
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step
from pymc_gphmc.mcmc.population import Population, tail_temperature
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior

_RUNS_PER_LEAD = 4
_LEAD_LENGTH = 0.5  # in standard deviations


def next_batch(
    q: SurrogatePosterior, size: int, rng: np.random.Generator, underpredicted: Sequence[Array] = ()
) -> tuple[Array, Array]:
    """Plain draws, which measure the error, and acquired points; also which are the plain.

    The latter go mostly to the modes that are least sure. Up to half of them follow the `underpredicted`:
    positions where the last fit was far too low.
    """
    needs = q.shares**0.25  # A light mode needs nearly as many runs as a heavy one.
    doubts = [q.density.sigma(mode.draws.position[-64:]).mean() + 1e-100 for mode in q.modes]
    counts = zip(
        _divided(size - size // 2, needs), _divided(size // 2, needs * doubts), strict=True
    )
    batches = []
    is_typical = []
    for index, (n_plain, n_acquired) in enumerate(counts):
        draws = q.modes[index].draws.position
        plain = rng.choice(draws, n_plain, replace=n_plain > len(draws))
        own = [each for each in underpredicted if q.regions(each[None]) == index]
        batches += [plain, acquire(q, index, n_acquired, own, rng)]
        is_typical += [q.shares[index] > 0.01] * n_plain + [False] * n_acquired
    return np.concatenate(batches), np.array(is_typical)


def _divided(n: int, weights: Array) -> Array:
    """Whole numbers in proportion to `weights`, whose sum is `n`."""
    return np.diff(np.rint(np.cumsum([0, *weights]) / weights.sum() * n).astype(int))


def acquire(
    q: SurrogatePosterior,
    mode: int,
    n: int,
    underpredicted: Sequence[Array],
    rng: np.random.Generator,
) -> Array:
    """Positions (n, D) in one mode that have density, are uncertain, and teach different things."""
    population = q.modes[mode]
    if q.density.emulator.structure:
        return _stretched(q, population, n, rng)
    temperature = tail_temperature(population.size)
    hot = q.within(mode, q.density.optimistic).at_temperature(temperature)
    factor = population.dynamics.factor * np.sqrt(temperature)
    dynamics = population.dynamics._replace(factor=factor, jitter=4.0)

    def best(state: State, dynamics: Dynamics, n: int) -> Array:
        assert isinstance(q.density.emulator, Emulator)
        visited = [state := hmc_step(state, hot, dynamics, rng)[0] for _ in range(3 + n // 64)]
        candidates = State(*map(np.concatenate, zip(*visited, strict=True)))
        deficit = np.median(population.draws.logp) - temperature * candidates.logp
        weights = np.exp(-0.3 * np.maximum(deficit, 0))
        covariance = q.density.emulator.covariance(
            q.density.factorisation.before(candidates.position)[0]
        )
        return candidates.position[most_informative(covariance, weights, n)]

    n_led = min(n // 2, _RUNS_PER_LEAD * len(underpredicted))
    if is_thin(population):  # Only annealing takes scouts to its ends, and beyond the guards.
        path = replace(q, density=q.density.with_wide_guards).path(mode)
        scouts = annealed_draws(population, path, rng).position[::2]
    else:  # Resampling reaches any mode that the fit has invented, as the chains' walkers would.
        kernel = replace(population.kernel(hot, n_candidates=2), dynamics=[dynamics], n_sweeps=4)
        scouts = kernel.move(population.walkers(hot, rng).position, rng).position
    found = best(hot.at(scouts), dynamics, n - n_led)
    if not n_led:
        return found
    # A bent tail is a small target for walkers, but one run in it shows where the next ones lie.
    starts = hot.at(
        np.resize(underpredicted[: 1 + n_led // 2], (population.n_walkers, len(underpredicted[0])))
    )
    return np.r_[found, best(starts, dynamics.shortened(_LEAD_LENGTH), n_led)]


def _stretched(q: SurrogatePosterior, mode: Population, n: int, rng: np.random.Generator) -> Array:
    """With hundreds of inputs every draw is new. These are widened to reach each expert's tails."""
    n_features = max(len(expert.hyper.input_map.axes) for expert in q.density.emulator.experts)
    draws, mean = mode.sample(n, rng), mode.draws.position.mean(axis=0)
    return np.where(
        mode.continuous, mean + np.sqrt(tail_temperature(n_features)) * (draws - mean), draws
    )


def most_informative(covariance: Array, weights: Array, n: int) -> Array:
    """Pick `n` indices, each the most uncertain given those before: a pivoted Cholesky."""
    variances = np.diag(covariance).copy()
    rows = np.zeros((n, len(variances)))
    picks: list[int] = []
    for i in range(n):
        scores = variances * weights
        scores[picks] = -np.inf
        picks.append(pick := int(np.argmax(scores)))
        if variances[pick] > 1e-8 * covariance[pick, pick] > 0:
            rows[i] = (covariance[pick] - rows[:i, pick] @ rows[:i]) / np.sqrt(variances[pick])
            variances -= rows[i] ** 2
    return np.array(picks, dtype=int)
