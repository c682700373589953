"""Models that once gave a wrong posterior without a word."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import softmax

from pymc_gphmc import GPHMC, GPHMCWarning, blackbox, explore, report
from tests.linear import linear_model, predict
from tests.support import LIMIT, Opaque, assert_moments, calls_made, sample, standard_errors

pytestmark = pytest.mark.usefixtures("interpreted")


def gphmc(*args, **options):
    return GPHMC(*args, progressbar=False, **options)


def test_a_discrete_input_moves_with_the_rate_that_it_trades_off_against(counter):
    def delay(n_stages, rate):
        return np.array([n_stages / rate, np.sqrt(n_stages) / rate])

    seen, noise, counts = np.array([2.0, 0.95]), np.array([0.02, 0.08]), np.arange(1, 9)
    with pm.Model():
        n, rate = pm.DiscreteUniform("n", 1, 8), pm.LogNormal("rate", 1, 1)
        pm.Normal("y", blackbox(counter.counting(delay), 2)(n, rate), noise, observed=seen)
        step = gphmc()
        trace = sample(step, 500)
    rates = np.geomspace(0.1, 10, 5000)
    loglik = stats.norm.logpdf(seen, delay(counts, rates[:, None]).T, noise).sum(axis=-1)
    shares = softmax(loglik + stats.norm.logpdf(np.log(rates), 1)).sum(axis=1)
    is_each = trace.posterior["n"].values[..., None] == counts
    assert np.abs(standard_errors(is_each[..., 2:6], shares[2:6])).max() < LIMIT
    assert np.mean(np.diff(trace.posterior["n"]) != 0) > 0.4
    assert len(counter) == calls_made(step, trace) <= step.surrogate.n_calls + 2 * 505


@pytest.mark.filterwarnings("ignore:.*calls failed")
def test_a_step_beside_gibbs_sees_the_same_density_and_says_what_it_leaves(counter):
    def fussy(x, k):
        return 1 / 0 if k and x > 0 else x

    with pm.Model():
        x, k = pm.Normal("x"), pm.Bernoulli("k", 0.5)
        pm.Normal("y", blackbox(fussy)(x, k), 1, observed=0.0)
        with pytest.warns(GPHMCWarning, match="reads k, which vars leaves"):
            step = gphmc([x], starts=2)
        x = sample(step, 300).posterior["x"]
    assert abs(standard_errors(x > 0, 1 / 3)) < LIMIT


@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
def test_huge_predictions_and_unread_nans_are_no_failures():
    def simulate(x):
        return [np.nan, -3e17 + 1e17 * x, np.inf if x > 0.5 else 0]

    with pm.Model():
        pm.Normal("y", blackbox(simulate, 3)(pm.Normal("x"))[1], 1e17, observed=-2e17)
        step = gphmc()
        assert_moments(sample(step).posterior["x"], 0.5, 0.5**0.5)
    assert not step.surrogate.failures


def test_a_small_allowed_region_is_found():
    with pm.Model():
        loglik = Opaque(lambda x: 0.0 if -1.4 < x < -1.2 else -1e20)
        pm.Potential("loglik", loglik(pm.Normal("x")))
        with pytest.warns(GPHMCWarning, match="calls failed.*sentinel"):
            step = gphmc(max_calls=150)
        truth = stats.truncnorm(-1.4, -1.2)
        assert_moments(sample(step, 150).posterior["x"], truth.mean(), truth.std())


def test_a_drifting_simulator_is_not_endorsed(counter):
    with linear_model(lambda x: predict(x) + 1e-4 * len(counter), counter=counter):
        with pytest.warns(GPHMCWarning, match="two different answers"):
            step = gphmc()
        result = report(sample(step, 50), step.surrogate)
    assert not result.ok
    assert len(result.problems) == 1, "more draws are no remedy"
    assert "drift" in result.advice[0]


def test_drift_that_begins_in_the_chains_gets_one_warning(counter, caplog):
    with linear_model(
        lambda x: predict(x) * (1 + 1e-3 * max(0, len(counter) - 400)), counter=counter
    ):
        step = gphmc()
        result = report(sample(step, 500), step.surrogate)
    assert "may drift" in result.problems[0]
    assert caplog.text.count("may drift") == 1


def test_the_surrogate_is_proper_under_flat_priors():
    with pm.Model():
        rate = pm.HalfFlat("rate")
        pm.Normal("y", Opaque(np.log)(rate), pt.constant(0.3), observed=1.0)
        surrogate = explore(progressbar=False)
    far = surrogate.exploration.q.density.target.logp(np.array([[1.0], [30.0], [100.0], [600.0]]))
    assert (np.diff(far) < -20).all()
    log_rate = np.log(surrogate.sample(300, random_seed=1).posterior["rate"])
    assert_moments(log_rate, 1 + 0.3**2, 0.3)
