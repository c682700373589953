"""Draws from the surrogate itself: their trace, their warnings and their evidence."""

import numpy as np
import pymc as pm
import pytest
from scipy.stats import norm

from pymc_gphmc import GPHMCWarning, blackbox, report
from pymc_gphmc.model.factorisation import Factorisation
from tests.handwritten import handwritten
from tests.linear import DATA, assert_right, linear_model, log_evidence, posterior, predict
from tests.support import SEED, Opaque


def test_the_trace_is_pymcs_but_marked_and_only_the_audit_costs_calls(counter):
    with pm.Model(coords={"axis": ["u", "v"], "day": [1, 2, 3]}) as model:
        x = pm.Normal("x", 0, 3, dims="axis")
        sigma = pm.LogNormal("sigma", 0, 0.01)
        solve = blackbox(counter.counting(predict), 3)
        pm.Normal("y", pm.Deterministic("predicted", solve(x), dims="day"), sigma, observed=DATA)
    surrogate = handwritten(model, predict)
    explored = len(counter)
    trace = surrogate.sample(500, audit=30, random_seed=SEED)
    assert len(counter) == surrogate.n_calls == explored + 30
    assert_right(trace)
    draws = trace.posterior
    assert set(draws.data_vars) == {"x", "sigma", "predicted"}
    assert draws["predicted"].sizes == {"chain": 4, "draw": 500, "day": 3}
    np.testing.assert_allclose(draws["predicted"], predict(draws["x"].values), atol=1e-3)
    np.testing.assert_allclose(draws["sigma"], 1, atol=0.06)
    assert draws.attrs["approximate"] == draws.attrs["audit_passed"] == 1


def test_a_learnt_surrogate_gives_right_draws_and_the_evidence(linear):
    trace = linear.surrogate.sample(250, random_seed=SEED)
    log_z, error = linear.surrogate.log_evidence(random_seed=SEED)
    assert_right(trace)
    np.testing.assert_allclose(
        trace.posterior["predicted"], predict(trace.posterior["x"].values), atol=1e-3
    )
    assert abs(log_z - log_evidence()) < 4 * error < 0.1
    assert len(linear.counter) == 100, "the evidence uses the draws' audit"


def test_draws_with_no_audit_do_not_pass(linear):
    with pytest.warns(GPHMCWarning, match="not audited"):
        assert linear.surrogate.sample(10, audit=0).posterior.attrs["audit_passed"] == 0


@pytest.mark.parametrize("sizes", [{"draws": 10**12}, {"chains": 10**5}, {"audit": 100_001}])
def test_absurd_sizes_cost_no_calls(linear, sizes):
    with pytest.raises(ValueError, match="the limit is"):
        linear.surrogate.sample(**sizes)
    assert len(linear.counter) == 0


def test_a_wrong_surrogate_fails_aloud_with_its_shift_measured():
    bias = np.array([0.8, 0.0, 0.4])
    surrogate = handwritten(linear_model(), lambda x: predict(x) + bias)
    with pytest.warns(GPHMCWarning, match="audit failed.*refine"):
        trace = surrogate.sample(10, audit=400, random_seed=SEED)
    attrs = trace.posterior.attrs
    truth = posterior()
    shift = (truth.mean - posterior(data=DATA - bias).mean) / np.sqrt(np.diag(truth.cov))
    assert attrs["audit_passed"] == 0
    assert not report(trace, surrogate).ok
    np.testing.assert_allclose(attrs["audit_shift_x"], shift, atol=0.25)
    assert attrs["audit_ess"] < 300
    with pytest.warns(GPHMCWarning, match="should not be trusted"):
        log_z, error = surrogate.log_evidence(random_seed=SEED)
    assert abs(log_z - log_evidence()) < 4 * error < 0.3


def test_the_evidence_of_an_emulated_log_likelihood_meets_its_closed_form():
    factorisation = Factorisation(linear_model(noise=0.2), "loglik").compile()
    surrogate = handwritten(factorisation, lambda x: norm.logpdf(DATA, predict(x), 0.2).sum(axis=1))
    log_z, error = surrogate.log_evidence(random_seed=SEED)
    assert abs(log_z - log_evidence(noise=0.2)) < 4 * error < 0.1


def test_an_improper_prior_has_no_evidence():
    with pm.Model() as model:
        pm.Normal("y", Opaque(predict, [3])(pm.Flat("x", shape=2)), observed=DATA)
    with pytest.raises(ValueError, match="prior of x is improper"):
        handwritten(model, predict).log_evidence()
