"""Draws from the surrogate itself: their audit, their evidence, and going on from them."""

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import GPHMC, GPHMCWarning, blackbox, explore
from pymc_gphmc.design.exploration import Search
from tests.linear import DATA, DESIGN, assert_right, linear_model, log_evidence, posterior, predict
from tests.support import Opaque, calls_made, sample


def test_the_trace_is_pymcs_but_marked_and_only_the_audit_costs_calls(counter):
    with pm.Model(coords={"axis": ["u", "v"], "day": [1, 2, 3]}):
        x, sigma = pm.Normal("x", 0, 3, dims="axis"), pm.LogNormal("sigma", 0, 0.01)
        solve = blackbox(counter.counting(predict), 3)
        pm.Normal("y", pm.Deterministic("predicted", solve(x), dims="day"), sigma, observed=DATA)
        surrogate = explore(max_calls=50, progressbar=False)
    explored = len(counter)
    trace = surrogate.sample(500, audit=30, random_seed=1)
    assert explored <= 50
    assert len(counter) == surrogate.n_calls == explored + 30
    assert_right(trace)
    draws = trace.posterior
    assert set(draws.data_vars) == {"x", "sigma", "predicted"}
    assert draws["predicted"].sizes == {"chain": 4, "draw": 500, "day": 3}
    np.testing.assert_allclose(draws["predicted"], draws["x"].values @ DESIGN.T, atol=1e-3)
    np.testing.assert_allclose(draws["sigma"], 1, atol=0.06)
    assert draws.attrs["approximate"] == draws.attrs["audit_passed"] == 1


def test_draws_with_no_audit_do_not_pass():
    surrogate = explore(linear_model(), progressbar=False)
    with pytest.warns(GPHMCWarning, match="not audited"):
        assert surrogate.sample(10, audit=0).posterior.attrs["audit_passed"] == 0


def test_the_audit_fails_a_wrong_surrogate_and_measures_its_shift():
    bias = np.array([0.8, 0.0, 0.4])
    fault = bias.copy()
    surrogate = explore(linear_model(lambda x: predict(x) + fault), progressbar=False)
    fault[:] = 0
    with pytest.warns(GPHMCWarning, match="audit failed.*refine"):
        attrs = surrogate.sample(10, audit=400, random_seed=1).posterior.attrs
    truth = posterior()
    shift = (truth.mean - posterior(data=DATA - bias).mean) / np.sqrt(np.diag(truth.cov))
    assert attrs["audit_passed"] == 0
    np.testing.assert_allclose(attrs["audit_shift_x"], shift, atol=0.25)
    assert attrs["audit_ess"] < 300
    with pytest.warns(GPHMCWarning, match="should not be trusted"):
        log_z, error = surrogate.log_evidence(random_seed=1)
    assert abs(log_z - log_evidence()) < 4 * error < 0.3


def test_the_audit_calls_in_a_mode_that_is_light_by_mistake():
    fault = [-9.0]

    def loglik(x):
        return np.logaddexp(-50 * (x - 1) ** 2, fault[0] - 50 * (x + 1) ** 2)

    with pm.Model():
        pm.Potential("loglik", blackbox(loglik)(pm.Normal("x")))
        surrogate = explore(progressbar=False)
    assert surrogate.sample(10, random_seed=1).posterior.attrs["audit_passed"]
    fault[0] = 0.0
    with pytest.warns(GPHMCWarning, match="audit failed"):
        attrs = surrogate.sample(10, audit=400, random_seed=2).posterior.attrs
    assert attrs["audit_total_variation"] == pytest.approx(0.5, abs=0.15)


def test_the_least_budget_cuts_the_search_short():
    with pytest.warns(GPHMCWarning, match="cut the search short"):
        explore(linear_model(), max_calls=10, progressbar=False)


def test_the_audit_fails_a_good_fit_whose_search_was_cut_short(monkeypatch):
    monkeypatch.setattr("pymc_gphmc.design.multistart.Multistart.result", Search(1, True, False))
    with pytest.warns(GPHMCWarning, match="cut the search short"):
        surrogate = explore(linear_model(), progressbar=False)
    with pytest.warns(GPHMCWarning, match="audit failed"):
        assert surrogate.sample(10, audit=30, random_seed=1).posterior.attrs["audit_passed"] == 0
    assert surrogate.last_audit.is_accurate


@pytest.mark.parametrize("emulate", [None, "loglik"])
def test_the_evidence_meets_its_closed_form(emulate):
    surrogate = explore(linear_model(noise=0.2), emulate=emulate, progressbar=False)
    log_z, error = surrogate.log_evidence(random_seed=1)
    assert abs(log_z - log_evidence(noise=0.2)) < 4 * error < 0.1


def test_an_improper_prior_has_no_evidence():
    with pm.Model():
        pm.Normal("y", Opaque(predict, [3])(pm.Flat("x", shape=2)), observed=DATA)
        surrogate = explore(progressbar=False)
    with pytest.raises(ValueError, match="prior of x is improper"):
        surrogate.log_evidence()


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_a_starved_surrogate_is_refined_and_then_gives_exact_draws(counter):
    def wavy(x):
        return predict(x) + 0.4 * np.sin(2 * predict(x))

    with linear_model(wavy, counter=counter):
        surrogate = explore(max_calls=16, progressbar=False)
        assert len(counter) == 16
        surrogate.sample(10, audit=30, random_seed=1)
        before = surrogate.last_audit.error
        surrogate.refine(100, progressbar=False).sample(10, audit=30, random_seed=1)
        assert len(counter) == surrogate.n_calls <= 16 + 30 + 100 + 30
        assert surrogate.last_audit.error < before / 3
        step = GPHMC(surrogate=surrogate)
        trace = sample(step, 100)
    assert len(counter) == calls_made(step, trace)
    assert trace.sample_stats["acceptance_rate"].mean() > 0.85
