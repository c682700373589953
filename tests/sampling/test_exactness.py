"""Exact draws stay exact after a step, however wrong the surrogate is."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

from pymc_gphmc.sampling.chain import Chain
from tests.handwritten import handwritten
from tests.linear import assert_right, linear_factorised, posterior, predict
from tests.mcmc.battery import mutate
from tests.support import SEED, gphmc, sample

LEVEL = 1e-4


def misled(gain, bias):
    """A surrogate whose predictions are off by so much."""
    return handwritten(linear_factorised(), lambda x: gain * predict(x) + bias)


@pytest.fixture(scope="module", params=[(1.6, 0.5), (0.5, -0.3)], ids=["too narrow", "too wide"])
def wrong(request):
    return misled(*request.param)


def one_step_from_exact_draws(step, share=0.0, n=800):
    """The smallest p-value of three tests of the new draws, and the share of them that moved.

    Rasmussen's move makes a `share` of them, and swaps make the rest.
    """
    truth = posterior()
    before = truth.rvs(n, random_state=SEED)
    step.stop_tuning()
    step.step({"x": truth.mean})
    step._chain.tuning.share = share
    step._chain.tuning.reach = 4.0  # Short trajectories would hide a fault.
    after = np.array([step.step({"x": x})[0]["x"] for x in before])
    white = np.linalg.solve(np.linalg.cholesky(truth.cov), (after - truth.mean).T)
    tests = [stats.kstest(row, "norm") for row in white]
    tests.append(stats.kstest(np.sum(white**2, axis=0), stats.chi2(2).cdf))
    return min(test.pvalue for test in tests), np.mean(after != before)


@pytest.mark.parametrize(
    ("n_parallel", "share"), [(1, 0), (1, 1), pytest.param(3, 0.5, marks=pytest.mark.slow)]
)
def test_exact_draws_stay_exact(wrong, n_parallel, share):
    with ThreadPoolExecutor(1) as thread:
        step = gphmc(wrong, rng=SEED + 1, executor=thread, workers=n_parallel)
        p_value, moved = one_step_from_exact_draws(step, share)
    assert p_value > LEVEL
    assert 0.2 < moved < 0.8


@pytest.mark.parametrize(("move", "share"), [(Chain._swap, 0), (Chain._surrogate_trajectory, 1)])
def test_the_same_test_catches_a_move_that_is_not_judged(wrong, move, share, monkeypatch):
    mutate(monkeypatch, move, "rng.random()", "0")
    p_value, _ = one_step_from_exact_draws(gphmc(wrong, rng=SEED + 1), share)
    assert p_value < LEVEL**2


@pytest.mark.slow
def test_whole_chains_are_exact_on_a_wrong_surrogate():
    trace = sample(gphmc(misled(0.7, 0.4)), 800)
    assert_right(trace)
    assert trace.sample_stats["surrogate_error"].std() > 0.5


def test_a_surrogate_that_proves_useless_gets_a_warning_that_says_what_to_do(caplog):
    simulator = (factorised := linear_factorised(lambda x: 8 * predict(x) + 20)).simulator
    surrogate = handwritten(factorised, simulator.function)
    simulator.function = predict
    sample(gphmc(surrogate), 100)
    assert "surrogate is poor" in caplog.text
    assert "max_calls" in caplog.text
