"""Sequential Monte Carlo on the surrogate, from the prior to the posterior, with real calls at
each temperature (Fielding, Nott and Liong 2011). It follows mass, and so needs no peak.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import zero_if_undefined
from pymc_gphmc.model.discrete import joint_mask
from pymc_gphmc.posterior.density import SurrogateDensity
from pymc_gphmc.posterior.exact import Evaluations

_MAX_ROUNDS = 8
_STEPS_PER_ROUND = 3
_N_COMPONENTS = 4


def temper(
    history: History,
    from_prior: Evaluations,
    basis: Array,
    max_calls: float,
    rng: np.random.Generator,
) -> Asking[None]:
    """Add runs to `history`, starting from those of draws `from_prior`, whose scales are `basis`."""
    factorisation, last_call = history.factorisation, history.n_calls + max_calls
    log_prior = factorisation.before(from_prior.positions)[1]
    beta = next_beta(from_prior.logp - log_prior, 0.0)
    centre, peak = np.median(from_prior.positions, axis=0), float(log_prior.max())
    centre = np.where(factorisation.layout.continuous, centre, np.rint(centre))
    walkers = Population.gaussian(centre, peak, basis, joint_mask(factorisation), rng)
    size, density = max(history.width, 2 * factorisation.simulator.n_inputs + 8), None
    # Tempering only adds to the search, so a fit that fails merely ends it.
    with suppress(np.linalg.LinAlgError, ValueError):
        for _ in range(_MAX_ROUNDS):
            if history.n_calls + size > last_call or (density and density.beta == 1):
                break
            walkers, density = _cooled(history, walkers, density, beta, rng)
            beta = density.beta
            yield from history.evaluate(rng.choice(walkers.draws.position, size), "search")


def next_beta(loglik: Array, beta: float) -> float:
    """The largest power of the likelihood, up to 1, at which half of the draws stay effective."""
    loglik = loglik[loglik > -np.inf]
    for step in (1 - beta) * np.geomspace(1, 1e-30, 300):
        if np.sum(softmax(step * loglik) ** 2) < 2 / len(loglik):
            break
    return beta + step


@own_algebra()
def _cooled(
    history: History,
    walkers: Population,
    last: SurrogateDensity | None,
    beta: float,
    rng: np.random.Generator,
) -> tuple[Population, SurrogateDensity]:
    """Fit at `beta`, and take the walkers through a few colder temperatures on that fit."""
    density = SurrogateDensity.fit(
        history.factorisation,
        history.evaluations,
        [walkers.draws],
        last and last.emulator,
        1.0,
        False,
        beta,
    )
    for _ in range(_STEPS_PER_ROUND):
        walkers = walkers.adapted(density.target, 3, _N_COMPONENTS, rng)
        positions = walkers.draws.position
        colder = replace(density, beta=1.0).value(positions) - density.value(positions)
        loglik = zero_if_undefined(colder / max(1 - density.beta, 1e-300))
        beta = next_beta(loglik, density.beta)
        weights = softmax(np.where(loglik > -np.inf, (beta - density.beta) * loglik, -np.inf))
        walkers = replace(
            walkers, draws=walkers.draws.rows(rng.choice(len(weights), len(weights), p=weights))
        )
        density = replace(density, beta=beta)
    return walkers.adapted(density.target, 3, _N_COMPONENTS, rng), density
