"""Exact draws stay exact after a step, however wrong the surrogate is."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_gphmc import GPHMC, explore
from pymc_gphmc.posterior import chain
from tests.linear import assert_right, linear_model, posterior, predict
from tests.support import Opaque, sample

pytestmark = pytest.mark.usefixtures("interpreted")

LEVEL = 1e-4


def misled(gain, bias):
    """A model, and a surrogate that was learnt while its simulator was off by so much."""
    fault = [gain, bias]
    model = linear_model(lambda x: fault[0] * predict(x) + fault[1])
    surrogate = explore(model, progressbar=False)
    fault[:] = 1.0, 0.0
    return model, surrogate


@pytest.fixture(scope="module", params=[(1.6, 0.5), (0.5, -0.3)], ids=["too narrow", "too wide"])
def wrong(request, interpreted):
    return misled(*request.param)


def one_step_from_exact_draws(step, n=800):
    """The smallest p-value of three tests of the new draws, and the share of them that moved."""
    truth = posterior()
    before = truth.rvs(n, random_state=0)
    step.stop_tuning()
    after = np.array([step.step({"x": x})[0]["x"] for x in before])
    white = np.linalg.solve(np.linalg.cholesky(truth.cov), (after - truth.mean).T)
    tests = [stats.kstest(row, "norm") for row in white]
    tests.append(stats.kstest(np.sum(white**2, axis=0), stats.chi2(2).cdf))
    return min(test.pvalue for test in tests), np.mean(after != before)


@pytest.mark.parametrize("width", [1, 3])
def test_exact_draws_stay_exact(wrong, width):
    model, surrogate = wrong
    with model, ThreadPoolExecutor(1) as thread:
        step = GPHMC(surrogate=surrogate, rng=2, executor=thread, workers=width)
        p_value, moved = one_step_from_exact_draws(step)
    assert p_value > LEVEL
    assert 0.2 < moved < 0.8


def test_the_same_test_catches_a_sampler_that_skips_the_metropolis_test(wrong, monkeypatch):
    model, surrogate = wrong
    monkeypatch.setattr(chain, "sweep", lambda log_weights, index, rng: [1 - index])
    p_value, _ = one_step_from_exact_draws(GPHMC(model=model, surrogate=surrogate, rng=1))
    assert p_value < LEVEL**2


def test_whole_chains_are_exact_on_a_wrong_surrogate():
    model, surrogate = misled(0.7, 0.4)
    with model:
        trace = sample(GPHMC(surrogate=surrogate), 800)
    assert_right(trace)
    assert trace.sample_stats["surrogate_error"].std() > 0.5


def test_a_useless_surrogate_gets_a_warning_that_says_what_to_do(caplog):
    model, surrogate = misled(8.0, 20.0)
    with model:
        sample(GPHMC(surrogate=surrogate), 100)
    assert "surrogate is poor" in caplog.text
    assert "max_calls" in caplog.text


@pytest.mark.filterwarnings("ignore:The surrogate is poor")
def test_short_moves_keep_a_chain_going_where_the_surrogate_stays_poor():
    """Ripples in a hundred directions leave an error of two nats, as the budget is too small."""
    waves = np.random.default_rng(0).normal(0, 0.7, (100, 12))
    ripples = Opaque(lambda x: 0.3 * np.cos(waves @ x + np.arange(100)).sum())
    with pm.Model():
        pm.Potential("loglik", ripples(pm.Normal("x", shape=12)))
        step = GPHMC(max_calls=200, starts=1, progressbar=False)
        short = sample(step, 200).sample_stats["acceptance_rate"].mean()
        step._proposer = replace(
            step._proposer, kernel=replace(step._proposer.kernel, short_share=0)
        )
        long = sample(step, 200).sample_stats["acceptance_rate"].mean()
    assert step.surrogate.error > 1.5
    assert short > long + 0.1
