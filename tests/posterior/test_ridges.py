"""On a thin bent ridge, walkers barely move. The ESS that users see must be honest even so."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from pymc_gphmc.diagnostics import verdict
from pymc_gphmc.mcmc import annealing
from pymc_gphmc.mcmc.convergence import Convergence
from pymc_gphmc.posterior import finalisation
from pymc_gphmc.posterior.draws import surrogate_draws
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.sampling.chain import Chain
from pymc_gphmc.sampling.proposer import Proposer
from tests.factorised import Factorised, Normal
from tests.handwritten import handwritten
from tests.mcmc.battery import FAILS, PASSES, mutate
from tests.sampling.test_walkers import draws_of
from tests.support import LIMIT, SEED, standard_errors

WIDTH = 0.002
TAPER = 0.4


def wave(size, taper=0.0):
    """A perfect surrogate. The first two parameters follow a sine, and the rest their prior.

    The ridge narrows by a factor of exp(`taper`) for each unit of the first.
    """

    def level(x):
        return (x[..., 1] - np.sin(2 * x[..., 0])) * np.exp(taper * x[..., 0])

    def gradient(x):
        across = np.exp(taper * x[:, 0])
        along = taper * level(x) - 2 * np.cos(2 * x[:, 0]) * across
        return np.c_[along, across, np.zeros((len(x), size - 2))]

    factorised = Factorised(lambda x: [level(x)], Normal(0, 1), Normal(0, WIDTH), size=size)
    return handwritten(factorised, level, gradient=gradient)


def errors_of(draws, taper=0.0):
    """Of the first parameter's mean and mean size, in Monte Carlo standard errors."""
    t = np.linspace(-7, 7, 10_001)
    weights = np.exp(-(t**2 + np.sin(2 * t) ** 2) / 2 - taper * t)
    truth = np.average([t, np.abs(t)], axis=1, weights=weights)
    return standard_errors(np.stack([draws[..., 0], np.abs(draws[..., 0])], axis=-1), truth)


def honesty(size, n_runs=8):
    """The p-value that the means of many runs miss the truth by no more than their ESS says."""
    surrogate = wave(size)
    proposer = Proposer.tuned(surrogate.exploration.q, error=0.0, acceptance=1.0)
    rng = np.random.default_rng(SEED)
    chains = (
        Chain(proposer, surrogate.true_density, np.ones(size, bool), rng) for _ in range(n_runs)
    )
    errors = [errors_of(draws_of(chain, 1024, size)) for chain in chains]
    return stats.chi2.sf(np.sum(np.square(errors)), 2 * n_runs)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 8, 30])
def test_the_ess_is_honest_on_a_thin_bent_ridge(size):
    assert honesty(size) > PASSES


@pytest.mark.slow
def test_the_same_test_catches_chains_that_share_one_unchecked_pool(monkeypatch):
    def unchecked(q, starts, rng):
        pool = Convergence(q.pooled_draws(512, rng), n_sweeps=1, autocorrelation=0.0, r_hat=1.0)
        return SurrogatePosterior(q.density, q.modes, q.shares, pool)

    monkeypatch.setattr(finalisation, "check_convergence", unchecked)
    assert honesty(30) < FAILS


@pytest.fixture(scope="module")
def laddered():
    return wave(4, TAPER).exploration


def test_draws_that_come_down_a_ladder_are_right_unless_it_weighs_wrongly(laddered, monkeypatch):
    def error():
        draws = surrogate_draws(laddered.q, 512, np.random.default_rng(SEED)).position[None]
        return np.abs(errors_of(draws, TAPER)).max()

    assert laddered.q.ladder
    assert not [*verdict.of_exploration(laddered)]
    assert error() < LIMIT
    mutate(monkeypatch, annealing.Particles.reweighted, "+ gains.", "- gains.")
    assert error() > LIMIT


def test_populations_that_disagree_are_a_problem(laddered):
    failed = laddered.q.convergence._replace(r_hat=1.2)
    q = SurrogatePosterior(laddered.q.density, laddered.q.modes, laddered.q.shares, failed)
    [finding] = verdict.of_exploration(replace(laddered, q=q))
    assert finding.is_problem
    assert "nested R-hat of 1.20" in finding.text
