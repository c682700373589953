"""The choice of calls for learning, by Rasmussen's rule: HMC on log q + sigma.

Here sigma is the emulator's standard deviation for log q.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step
from pymc_gphmc.mcmc.population import Population, tail_temperature
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.posterior.surrogate_density import MAX_OPTIMISM
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior

_HEATED_BETAS = 1 / 3, 1 / 10  # the powers of the likelihood at which a network gets runs
_TILT = 1.5  # the power of sigma by which those heated densities are multiplied
_CALLS_PER_FOLLOW_UP = 4  # the most calls that follow up each underpredicted point
_FOLLOW_UP_LENGTH = 0.5  # the length of the trajectories from those points, in standard deviations


def next_batch(
    q: SurrogatePosterior, size: int, rng: np.random.Generator, underpredicted: Sequence[Array] = ()
) -> tuple[Array, Array]:
    """Return `size` positions for a batch, and a mask of the plain draws that measure the error.

    Half of the positions are plain draws from q, although the mask leaves out those in modes with
    under 1% of the mass. The other half are acquired points, which go mostly to the most uncertain
    modes. Up to half of the acquired points lie near the `underpredicted` positions, where the last
    fit was far too low.
    """
    needs = q.shares**0.25  # A mode of little mass needs nearly as many runs as a large one.
    sigmas = [q.density.sigma(mode.draws.position[-64:]).mean() + 1e-100 for mode in q.modes]
    counts = zip(
        _apportion(size - size // 2, needs), _apportion(size // 2, needs * sigmas), strict=True
    )
    batches = []
    is_typical = []
    for index, (n_plain, n_acquired) in enumerate(counts):
        draws = np.unique(q.modes[index].draws.position, axis=0)  # A stuck walker repeats.
        plain = rng.choice(draws, n_plain, replace=n_plain > len(draws))
        own = [each for each in underpredicted if q.regions(each[None]) == index]
        batches += [plain, acquire(q, index, n_acquired, own, rng)]
        is_typical += [q.shares[index] > 0.01] * n_plain + [False] * n_acquired
    return np.concatenate(batches), np.array(is_typical)


def _apportion(n: int, weights: Array) -> Array:
    """Return whole numbers that are in proportion to `weights` and add up to `n`."""
    return np.diff(np.rint(np.cumsum([0, *weights]) / weights.sum() * n).astype(int))


def acquire(
    q: SurrogatePosterior,
    mode: int,
    n: int,
    underpredicted: Sequence[Array],
    rng: np.random.Generator,
) -> Array:
    """Return positions (n, D) in one mode that are probable, uncertain and unlike each other."""
    population = q.modes[mode]
    if q.density.emulator.structure:
        return _overdispersed_draws(q, population, n, rng)
    if q.density.emulator.has_network:
        return _heated_picks(q, mode, n, rng)
    temperature = tail_temperature(population.size)
    tempered = q.within(mode, q.density.optimistic).at_temperature(temperature)
    dynamics = population.dynamics.widened(np.sqrt(temperature))._replace(jitter=4.0)

    def best(state: State, dynamics: Dynamics, n: int) -> Array:
        visited = [state := hmc_step(state, tempered, dynamics, rng)[0] for _ in range(3 + n // 64)]
        candidates = State(*map(np.concatenate, zip(*visited, strict=True)))
        deficits = np.median(population.draws.logp) - temperature * candidates.logp
        return _picks(q, candidates.position, deficits, n)

    n_follow_ups = min(n // 2, _CALLS_PER_FOLLOW_UP * len(underpredicted))
    # Resampling reaches any mode that the fit has invented, as the chains' walkers would.
    kernel = replace(population.kernel(tempered, n_candidates=2), dynamics=[dynamics], n_sweeps=4)
    walkers = kernel.move(population.walkers(tempered, rng).position, rng).position
    found = best(tempered.at(walkers), dynamics, n - n_follow_ups)
    if not n_follow_ups:
        return found
    # Walkers rarely find a curved tail, but one run in the tail shows where to call next.
    starts = tempered.at(
        np.resize(
            underpredicted[: 1 + n_follow_ups // 2], (population.n_walkers, len(underpredicted[0]))
        )
    )
    return np.r_[found, best(starts, dynamics.shortened(_FOLLOW_UP_LENGTH), n_follow_ups)]


def _heated_picks(q: SurrogatePosterior, mode: int, n: int, rng: np.random.Generator) -> Array:
    """Return `n` informative positions from hot forms of the mode, tilted towards a large sigma.

    A network learns from runs however far they are from the posterior. Such runs find the sheets
    that branch off a known one, which q at first puts tens of nats too low.
    """

    def tilted(positions: Array, logp: Array) -> Array:
        return logp + _TILT * np.log(np.fmin(q.density.sigma(positions), MAX_OPTIMISM))

    population = q.modes[mode]
    typical = np.median(population.draws.logp)
    picks = []
    for beta, count in zip(_HEATED_BETAS, _apportion(n, np.ones(2)), strict=True):
        target = q.within(mode, q.density.tempered(beta)._replace(reshape=tilted))
        population = population.adapted(target, 4, 1, rng).adapted(target, 8 + n // 128, 1, rng)
        candidates = population.draws.position
        deficits = beta * (typical - q.density.target.logp(candidates))
        picks.append(_picks(q, candidates, deficits, count))
    return np.concatenate(picks)


def _picks(q: SurrogatePosterior, candidates: Array, deficits: Array, n: int) -> Array:
    """Return the `n` most informative `candidates`, preferring those with small `deficits`."""
    assert isinstance(q.density.emulator, Emulator)
    covariance = q.density.emulator.covariance(q.density.factorisation.before(candidates)[0])
    return candidates[most_informative(covariance, np.exp(-0.3 * np.maximum(deficits, 0)), n)]


def _overdispersed_draws(
    q: SurrogatePosterior, mode: Population, n: int, rng: np.random.Generator
) -> Array:
    """Return `n` draws from the mode, spread out to reach the tails of each expert's inputs.

    With many blocks every draw is informative, so there is no need to choose among them.
    """
    n_features = max(expert.hyper.input_map.n_features for expert in q.density.emulator.experts)
    draws = mode.sample(n, rng)
    mean = mode.draws.position.mean(axis=0)
    return np.where(
        mode.continuous, mean + np.sqrt(tail_temperature(n_features)) * (draws - mean), draws
    )


def most_informative(covariance: Array, weights: Array, n: int) -> Array:
    """Return `n` indices, each with the largest weighted variance given those before it.

    This is a pivoted Cholesky factorisation.
    """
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
