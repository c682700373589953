"""Simulators whose answers are huge, mostly missing, or not the same twice."""

import numpy as np
import pytest
from scipy import stats

from pymc_gphmc import GPHMCWarning, report
from pymc_gphmc.search import multistart, trust_region
from tests.factorised import Factorised, Normal, explored
from tests.handwritten import handwritten
from tests.linear import linear_factorised, predict
from tests.support import assert_moments, free_draws, gphmc, sample


@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
def test_huge_predictions_and_unread_nans_are_no_failures():
    def simulate(x):
        return [np.nan, -3e17 + 1e17 * x[0], np.inf if x[0] > 0.5 else 0]

    def reading_the_second(outputs):
        loglik, slope = Normal(-2e17, 1e17)(outputs[:, [1]])
        return loglik, slope * [0, 1, 0]

    surrogate = explored(Factorised(simulate, Normal(0, 1), reading_the_second, size=1))
    assert_moments(sample(gphmc(surrogate)).posterior["x"], 0.5, 0.5**0.5)
    assert not surrogate.failures


@pytest.mark.slow
def test_a_small_allowed_region_is_found():
    """On some seeds its edges stay ill known, and 20 draws make one effective draw."""
    factorised = Factorised(lambda x: 0.0 if -1.4 < x[0] < -1.2 else -1e20, Normal(0, 1), size=1)
    with pytest.warns(GPHMCWarning, match="calls failed.*sentinel"):
        surrogate = explored(factorised, max_calls=150)
    truth = stats.truncnorm(-1.4, -1.2)
    assert_moments(sample(gphmc(surrogate), 1500).posterior["x"], truth.mean(), truth.std())


@pytest.mark.parametrize("change", ["noise", "drift"])
def test_two_answers_for_one_input_are_not_endorsed(counter, change):
    rng = np.random.default_rng(0)

    def simulate(x):
        return predict(x) + (rng.normal(0, 0.01, 3) if change == "noise" else 1e-4 * len(counter))

    with pytest.warns(GPHMCWarning, match="two different answers.*stochastic=True"):
        surrogate = explored(linear_factorised(counter.counting(simulate)), max_calls=150)
    result = report(sample(gphmc(surrogate), 50), surrogate)
    assert not result.ok
    assert len(result.problems) == 1, "more draws are no remedy"
    assert "drift" in result.advice[0]


def test_drift_that_begins_in_the_chains_gets_one_warning(counter, caplog):
    def simulate(x):
        return predict(x) * (1 + 1e-3 * max(0, len(counter) - 250))

    surrogate = handwritten(linear_factorised(counter.counting(simulate)), predict)
    result = report(sample(gphmc(surrogate), 500), surrogate)
    assert "may drift" in result.problems[0]
    assert caplog.text.count("may drift") == 1


def test_a_simulator_that_is_unstable_over_most_of_the_prior_is_calibrated(counter):
    def feedback(x):
        return x[0] * np.cumsum(x[1] ** np.arange(120))

    likelihood = Normal(feedback([0.5, 0.6]), 0.01)
    surrogate = explored(Factorised(counter.counting(feedback), Normal(0.0, 3.0), likelihood))
    assert len(counter) < 1000
    np.testing.assert_allclose(free_draws(surrogate).mean(axis=(0, 1)), [0.5, 0.6], atol=0.01)


def test_a_search_that_would_never_end_is_ended_and_says_so(counter, monkeypatch):
    monkeypatch.setattr(multistart, "_MOST_CALLS", 100)
    monkeypatch.setattr(trust_region, "advance", lambda search, answers, context: search)
    with pytest.warns(GPHMCWarning, match="cut the search short"):
        explored(linear_factorised(counter.counting(predict)))
    assert len(counter) < 400
