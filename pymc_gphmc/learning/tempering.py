"""Sequential Monte Carlo on the surrogate, with real calls on the way from prior to posterior.

It follows mass, and so needs neither a peak nor a difference (Fielding, Nott and Liong 2011).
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

_LEAST_COOLING = 2.0  # In many dimensions weights allow only tiny steps, and trajectories do more.
_COOLING_PER_FIT = 8.0
_N_SWEEPS = 3


def annealed(prior: Prior, state: LoopState, rng: np.random.Generator) -> SurrogatePosterior:
    """q after learning from the runs, and cooling by one step and then for as long as it is sure.

    Once it is cold, its walkers are divided among its modes.
    """
    if state.q:
        [walkers] = state.q.modes
        last: SurrogateDensity | None = state.q.density
        beta = state.q.density.beta
    else:
        walkers, beta = _from_prior(prior, state, rng)
        last = None
    is_sure = True
    while last is None or (is_sure and beta < 1):
        emulator = last.emulator.untuned() if last else None
        last = fit_density(prior, state, [walkers.draws], emulator, 1.0, beta)
        walkers = _moved(walkers, last, rng)
        while is_sure and beta < _largest_beta(last):
            walkers, beta = _resampled(walkers, last, rng)
            last = replace(last, beta=beta)
            walkers = _moved(walkers, last, rng)
            is_sure = _is_sure(walkers, last)
        # Refitted to colder walkers with no new calls, a log-likelihood's emulator loses modes.
        is_sure &= not prior.factorisation.simulator.is_stochastic
    if beta < 1:
        return SurrogatePosterior(last, [walkers], np.ones(1))
    return refit(prior, state, separate(walkers, rng), last.emulator.untuned(), None, rng)


def batch_size(prior: Prior, state: LoopState) -> int:
    """Enough calls to fit a trend afresh."""
    d = prior.factorisation.simulator.n_inputs
    if state.blocks:
        return 4 * max(len(block.inputs) for block in state.blocks) + 8
    if prior.factorisation.simulator.is_stochastic:
        return d * d // 2 + 2 * d + 16  # A log-likelihood's trend is quadratic.
    return d // 2 if d > MAX_DENSE else 2 * d + 8


def _from_prior(
    prior: Prior, state: LoopState, rng: np.random.Generator
) -> tuple[Population, float]:
    """Walkers at the prior's draws, and a power of the likelihood that evens out the runs."""
    log_prior = prior.factorisation.before(state.evaluations.positions)[1]
    loglik = state.evaluations.logp - log_prior
    beta = next_beta(loglik, 0.0)
    logp = np.resize((log_prior + beta * loglik)[loglik > -np.inf], len(prior.draws))
    walkers = Population.gaussian(prior.centre, 0.0, prior.basis, prior.factorisation.joint, rng)
    draws = State(prior.draws, logp, np.zeros_like(prior.draws))
    owners = prior.owners(state.blocks) if state.blocks else None
    return replace(walkers, draws=draws, owners=owners), beta


def _resampled(
    walkers: Population, density: SurrogateDensity, rng: np.random.Generator
) -> tuple[Population, float]:
    """The walkers, weighted to the next power of the likelihood; and that power."""
    draws = walkers.draws
    loglik = zero_if_undefined(density.loglik(draws.position))
    # Where the emulator's ceiling makes the likelihood level, the weights would allow any step.
    beta = min(next_beta(loglik, density.beta), _largest_beta(density))
    if loglik.max() > -np.inf:
        weights = softmax(np.where(loglik > -np.inf, (beta - density.beta) * loglik, -np.inf))
        draws = draws.rows(rng.choice(len(weights), len(weights), p=weights))
    beta = max(beta, _LEAST_COOLING * density.beta)
    return replace(walkers, draws=draws), min(beta, _largest_beta(density))


def _largest_beta(density: SurrogateDensity) -> float:
    """The largest power of the likelihood for which its fit may serve."""
    return min(1.0, _COOLING_PER_FIT * density.fitted_beta)


def _moved(walkers: Population, density: SurrogateDensity, rng: np.random.Generator) -> Population:
    return walkers.adapted(density.target, _N_SWEEPS, min(4, walkers.most_components), rng)


def _is_sure(walkers: Population, density: SurrogateDensity) -> bool:
    """Whether the emulator's error is less than the likelihood's spread among the walkers."""
    positions = walkers.draws.position[-64:]
    low, high = np.quantile(density.beta * density.loglik(positions), [0.16, 0.84])
    return bool(np.median(density.sigma(positions)) < max(1.0, (high - low) / 2))
