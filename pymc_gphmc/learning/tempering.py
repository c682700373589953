"""The search by tempering: sequential Monte Carlo on q, with calls between prior and posterior.

The walkers follow the mass, so this search needs neither an optimum nor finite differences
(Fielding, Nott and Liong 2011).
"""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.learning.fitting import fit_density, refit
from pymc_gphmc.mcmc.annealing import next_beta
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import State, zero_if_undefined
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior, separate
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.prior import Prior

# Each step multiplies beta by at least this. In many dimensions the importance weights allow only
# tiny steps, and the walkers' trajectories make up the rest.
_LEAST_BETA_RATIO = 2.0
# One fit serves until beta has grown by this factor, and is then made again.
_BETA_RATIO_PER_FIT = 8.0
_FIELD_BATCH = 50  # A ridge regression gives useful slopes from far fewer runs than inputs.
_N_SWEEPS = 3  # sweeps of the walkers after each fit and each step in beta


def annealed(prior: Prior, state: LoopState, rng: np.random.Generator) -> LoopState:
    """Return the state with q refitted, and beta raised for as long as the emulator is accurate.

    Beta rises by at least one step. Once it reaches 1, the walkers are divided among q's modes.
    """
    if state.q:
        [walkers] = state.q.modes
        last: SurrogateDensity | None = state.q.density
        beta = state.q.density.beta
    else:
        walkers, beta = _from_prior(prior, state, rng)
        last = None
    is_accurate = True
    while last is None or (is_accurate and beta < 1):
        emulator = last.emulator.untuned() if last else None
        last = fit_density(prior, state, [walkers.draws], emulator, 1.0, beta)
        walkers = _move(walkers, last, rng)
        while is_accurate and beta < _largest_beta(last):
            walkers, beta = _resample(walkers, last, rng)
            last = replace(last, beta=beta)
            walkers = _move(walkers, last, rng)
            is_accurate = _is_accurate(walkers, last)
        # A log-likelihood's emulator loses modes if refitted at a higher beta with no new calls.
        is_accurate &= not prior.factorisation.simulator.is_stochastic
    if beta < 1:
        q = SurrogatePosterior(last, [walkers], np.ones(1))
    else:
        q = refit(prior, state, separate(walkers, rng), last.emulator.untuned(), None, rng)
    return replace(state, q=q)


def batch_size(prior: Prior, state: LoopState) -> int:
    """Return the number of calls for one round of tempering: enough to fit a trend afresh."""
    d = prior.factorisation.simulator.n_inputs
    if state.blocks:
        return 4 * max(len(block.inputs) for block in state.blocks) + 8
    if prior.factorisation.simulator.is_stochastic:
        return d * d // 2 + 2 * d + 16  # A log-likelihood's trend is quadratic.
    return min(d // 2, _FIELD_BATCH) if d > MAX_DENSE else 2 * d + 8


def _from_prior(
    prior: Prior, state: LoopState, rng: np.random.Generator
) -> tuple[Population, float]:
    """Return walkers at the prior's draws, and a first beta that keeps half the runs effective."""
    log_prior = prior.factorisation.before(state.evaluations.positions)[1]
    loglik = state.evaluations.logp - log_prior
    beta = next_beta(loglik, 0.0)
    logp = np.resize((log_prior + beta * loglik)[loglik > -np.inf], len(prior.draws))
    walkers = Population.gaussian(prior.centre, 0.0, prior.basis, prior.factorisation.joint, rng)
    draws = State(prior.draws, logp, np.zeros_like(prior.draws))
    owners = prior.owners(state.blocks) if state.blocks else None
    return replace(walkers, draws=draws, owners=owners), beta


def _resample(
    walkers: Population, density: SurrogateDensity, rng: np.random.Generator
) -> tuple[Population, float]:
    """Return the walkers resampled towards the next beta, and that beta."""
    draws = walkers.draws
    loglik = zero_if_undefined(density.loglik(draws.position))
    # Where the emulator's ceiling makes the likelihood flat, the weights would allow any step.
    beta = min(next_beta(loglik, density.beta), _largest_beta(density))
    if loglik.max() > -np.inf:
        weights = softmax(np.where(loglik > -np.inf, (beta - density.beta) * loglik, -np.inf))
        draws = draws.rows(rng.choice(len(weights), len(weights), p=weights))
    beta = max(beta, _LEAST_BETA_RATIO * density.beta)
    return replace(walkers, draws=draws), min(beta, _largest_beta(density))


def _largest_beta(density: SurrogateDensity) -> float:
    """Return the largest beta for which the density's present fit may be used."""
    return min(1.0, _BETA_RATIO_PER_FIT * density.fitted_beta)


def _move(walkers: Population, density: SurrogateDensity, rng: np.random.Generator) -> Population:
    """Return the walkers after a few adaptive sweeps on `density`."""
    return walkers.adapted(density.target, _N_SWEEPS, min(4, walkers.most_components), rng)


def _is_accurate(walkers: Population, density: SurrogateDensity) -> bool:
    """Return whether sigma is under 1 nat, or under the walkers' spread in log-likelihood."""
    positions = walkers.draws.position[-64:]
    low, high = np.quantile(density.beta * density.loglik(positions), [0.16, 0.84])
    return bool(np.median(density.sigma(positions)) < max(1.0, (high - low) / 2))
