"""Sequential Monte Carlo on the surrogate, with real calls on the way from prior to posterior.

It follows mass, and so needs neither a peak nor a difference (Fielding, Nott and Liong 2011).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.starts import prior_scales
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import State, zero_if_undefined
from pymc_gphmc.posterior.density import SurrogateDensity
from pymc_gphmc.posterior.exact import Evaluations

_LEAST_COOLING = 2.0  # In many dimensions weights allow only tiny steps, and trajectories do more.
_COOLING_PER_FIT = 8.0
_N_SWEEPS = 3
_SIMMER = 0.15  # a power at which walkers cross valleys of 25 nats
_LEARNT = 0.25  # nats


@dataclass(frozen=True)
class Annealing:
    """Walkers under the prior times the surrogate's likelihood to the power `beta`."""

    history: History
    walkers: Population
    beta: float
    density: SurrogateDensity | None = None

    @classmethod
    def from_prior(
        cls, history: History, draws: Array, rng: np.random.Generator, evaluations: Evaluations
    ) -> Self:
        """Start at `draws` from the prior, and at a power that evens out some `evaluations`."""
        factorisation = history.factorisation
        log_prior = factorisation.before(evaluations.positions)[1]
        beta = next_beta(loglik := evaluations.logp - log_prior, 0.0)
        logp = np.resize((log_prior + beta * loglik)[loglik > -np.inf], len(draws))
        centre = np.median(draws, axis=0)
        basis = prior_scales(factorisation, draws)
        walkers = Population.gaussian(centre, 0.0, basis, factorisation.joint, rng)
        return cls(history, replace(walkers, draws=State(draws, logp, 0 * draws)), beta)

    @own_algebra()
    def cooled(self, rng: np.random.Generator) -> Self:
        """Learn from the runs, and cool by one step, and then for as long as the fit is sure."""
        state = self
        while True:
            state = state.refitted(rng)
            limit = min(1.0, _COOLING_PER_FIT * state.beta)
            while state.beta < limit:
                state = state.stepped(rng)
                if not state.is_sure:
                    return state
            if state.beta == 1:
                return state

    def cooled_to(self, beta: float, rng: np.random.Generator) -> Self:
        """Go on to `beta` at least, however unsure the fit is."""
        state = self
        while state.beta < beta:
            state = state.cooled(rng)
        return state

    @own_algebra()
    def hedged(self, n: int, rng: np.random.Generator) -> Array:
        """Where to call if rounds are dear: some of `n` here, and the rest further on, on trust."""
        ahead = self.cooled_to(min(1, _COOLING_PER_FIT * self.beta), rng)
        return np.r_[self.walkers.distinct(n // 2, rng), ahead.walkers.distinct(n - n // 2, rng)]

    @property
    def is_sure(self) -> bool:
        """Whether the emulator's error is less than the likelihood's spread among the walkers."""
        assert self.density is not None
        positions = self.walkers.draws.position[-64:]
        low, high = np.quantile(self.beta * self.density.loglik(positions), [0.16, 0.84])
        return bool(np.median(self.density.sigma(positions)) < max(1.0, (high - low) / 2))

    @own_algebra()
    def refitted(self, rng: np.random.Generator) -> Self:
        last = self.density.emulator.untuned() if self.density else None
        density = self.history.fit([self.walkers.draws], last, 1.0, self.beta)
        return replace(self, density=density).moved(rng)

    @own_algebra()
    def stepped(self, rng: np.random.Generator) -> Self:
        assert self.density is not None
        draws = self.walkers.draws
        loglik = zero_if_undefined(self.density.loglik(draws.position))
        if (beta := next_beta(loglik, self.beta)) > self.beta and loglik.max() > -np.inf:
            weights = softmax((beta - self.beta) * loglik)
            draws = draws.rows(rng.choice(len(weights), len(weights), p=weights))
        beta = min(1.0, max(beta, _LEAST_COOLING * self.beta))
        walkers, density = replace(self.walkers, draws=draws), replace(self.density, beta=beta)
        return replace(self, walkers=walkers, beta=beta, density=density).moved(rng)

    def moved(self, rng: np.random.Generator) -> Self:
        assert self.density is not None
        n_components = min(4, self.walkers.most_components)
        walkers = self.walkers.adapted(self.density.target, _N_SWEEPS, n_components, rng)
        return replace(self, walkers=walkers)


def temper(
    annealing: Annealing, size: int, max_calls: float, rng: np.random.Generator
) -> Asking[Annealing]:
    """Cool as far as `max_calls` allow, with `size` calls wherever the fit becomes unsure."""
    history = annealing.history
    last_call = history.n_calls + min(max_calls, history.remaining)
    while annealing.beta < 1 or annealing.density is None:
        if history.n_calls + size > last_call:
            break
        annealing = annealing.cooled(rng)
        yield from history.evaluate(annealing.walkers.distinct(size, rng), "explore")
    return annealing


def simmer(
    history: History, prior: Array, size: int, max_calls: float, rng: np.random.Generator
) -> Asking[None]:
    """Learn the hot posterior around the best runs, until it stops rising and is predicted well.

    There the valleys between rival optima are shallow, so walkers find any better one nearby.
    Each batch has `size` hot calls, and as many where the walkers go when they are cooled.
    """
    high = Evaluations(e for e in history.evaluations if _SIMMER * (history.best - e.logp) < 6)
    draws = rng.choice(high.positions, len(prior))
    blur = 0.02 * prior.std(axis=0) * history.factorisation.layout.continuous
    annealing = Annealing.from_prior(history, rng.normal(draws, blur), rng, high)
    annealing = replace(annealing, beta=_SIMMER)
    for _ in range(int(max_calls // (2 * size))):
        last, best = annealing.walkers, history.best
        annealing = cold = annealing.refitted(rng)
        while cold.beta < 1:
            cold = cold.stepped(rng)
        positions = np.r_[annealing.walkers.distinct(size, rng), cold.walkers.distinct(size, rng)]
        answers = yield from history.evaluate(np.unique(positions, axis=0), "explore")
        assert cold.density is not None
        with own_algebra():
            errors = answers.logp - cold.density.target.logp(answers.positions)
        is_learnt = np.median(_SIMMER * np.abs(errors)) < _LEARNT
        if is_learnt and history.best < best + _LEARNT and annealing.walkers.resembles(last):
            return


def batch_for_tempering(history: History) -> int:
    """Enough calls to fit a trend afresh."""
    d = history.factorisation.simulator.n_inputs
    if history.blocks:
        return 4 * max(len(block.inputs) for block in history.blocks) + 8
    if history.factorisation.simulator.is_stochastic:
        return d * d // 2 + 2 * d + 16  # A log-likelihood's trend is quadratic.
    return d // 2 if d > MAX_DENSE else 2 * d + 8


def next_beta(loglik: Array, beta: float) -> float:
    """The largest power of the likelihood, up to 1, at which half of the draws stay effective."""
    loglik = loglik[loglik > -np.inf]
    for step in (1 - beta) * np.geomspace(1, 1e-30, 300):
        if not loglik.size or np.sum(softmax(step * loglik) ** 2) < 2 / len(loglik):
            break
    return min(1.0, beta + step)
