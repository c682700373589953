"""Where to call next: Rasmussen's exploration, by HMC on the energy mu - sigma."""

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.emulation.training import Training
from pymc_gphmc.mcmc.hamiltonian import hmc_step
from pymc_gphmc.mcmc.population import Population, tail_temperature
from pymc_gphmc.mcmc.state import State, Target
from pymc_gphmc.model.factorisation import Factorisation

_MAX_OPTIMISM = 3.0  # nats: more uncertainty than this is no further attraction


def scout(
    factorisation: Factorisation,
    target: Target,
    population: Population,
    training: Training,
    n: int,
    rng: np.random.Generator,
) -> Array:
    """Positions (n, D) that have density and are uncertain, and teach different things."""

    def optimistic(positions: Array, logp: Array) -> Array:
        sigma = training.uncertainty(factorisation.before(positions)[0])
        return target.reshape(positions, logp) + np.minimum(sigma, _MAX_OPTIMISM)

    temperature = tail_temperature(len(population.factor))
    hot = target._replace(reshape=optimistic).tempered(temperature)
    factor = population.dynamics.factor * np.sqrt(temperature)
    dynamics = population.dynamics._replace(factor=factor, jitter=4.0)
    state, visited = population.walkers(hot, rng), []
    for _ in range(3 + n // 64):
        state, _ = hmc_step(state, hot, dynamics, rng)
        visited.append(state)
    candidates = State(*map(np.concatenate, zip(*visited, strict=True)))
    depth = np.median(population.draws.logp) - temperature * candidates.logp
    relevance = np.exp(-0.3 * np.maximum(depth, 0))
    features = training.emulator.features(factorisation.before(candidates.position)[0])
    return candidates.position[most_informative(training.gp.latent_cov(features), relevance, n)]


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
