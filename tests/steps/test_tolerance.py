"""With a tolerance, most draws go unchecked, and the checks correct for the rest."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc import GPHMC, blackbox, explore, report
from pymc_gphmc.posterior.exact import Batch
from pymc_gphmc.posterior.tolerance import Checking, EstimatedDensity, Tally
from tests.linear import DATA, DESIGN, assert_right, linear_model, predict
from tests.support import LIMIT, Opaque, calls_made, sample, standard_errors

pytestmark = pytest.mark.usefixtures("interpreted")


def traced_model(counter):
    with pm.Model() as model:
        predicted = blackbox(counter.counting(predict), 3)(pm.Normal("x", 0, 3, shape=2))
        pm.Normal("y", pm.Deterministic("predicted", predicted), observed=DATA)
    return model


def test_few_draws_are_checked_and_the_trace_says_so(counter):
    with traced_model(counter):
        step = GPHMC(tolerance=0.03, progressbar=False)
        trace = sample(step, 500)
    stats, result = trace.sample_stats, report(trace, step.surrogate)
    assert_right(trace)
    assert len(counter) == calls_made(step, trace) < step.surrogate.n_calls + 100
    assert 0 < stats["checked"].sum() <= stats["n_calls"].sum() + 2
    assert (stats["tolerance"] == 0.03).all()
    assert_allclose(trace.posterior["predicted"], trace.posterior["x"].values @ DESIGN.T, atol=0.01)
    assert result.ok
    assert "TOLERANCE" in result.title
    assert "assumes" in result.facts["Error bound"]


def test_it_resumes_from_a_store_with_workers(counter, tmp_path):
    def run():
        with traced_model(counter), ThreadPoolExecutor(3) as threads:
            options = {"store": tmp_path / "run.db", "executor": threads, "progressbar": False}
            return sample(GPHMC(tolerance=0.1, starts=1, **options), 100).posterior["x"].values

    first = run()
    counter.reset()
    assert np.array_equal(run(), first)
    assert len(counter) == 1


def test_it_works_beside_another_step(counter):
    with traced_model(counter):
        k = pm.Bernoulli("k", 0.5)
        pm.Normal("other", k, observed=1.0)
        step = GPHMC(tolerance=0.05, starts=1, progressbar=False)
        trace = sample(step, 150)
    assert_right(trace)
    assert abs(standard_errors(trace.posterior["k"], 1 / (1 + np.exp(-0.5)))) < LIMIT
    assert len(counter) < step.surrogate.n_calls + 60


@pytest.fixture(scope="module")
def mostly_checked(interpreted):
    """Checks 70% of the points, on a surrogate that was learnt from a wrong simulator."""
    gain = [0.6]
    model = linear_model(lambda x: gain[0] * predict(x))
    surrogate = explore(model, starts=1, progressbar=False)
    gain[0], exploration = 1.0, surrogate.exploration
    emulator = exploration.q.density.emulator.thawed(exploration.evaluations.runs)
    checking = Checking(replace(exploration.q.density, emulator=emulator), 0.0, 0.7, 0.0)
    return EstimatedDensity(surrogate.exact, checking, np.ones(2, bool))


def mean_estimate(density, position, monkeypatch):
    """Over the two outcomes of the decision to check, relative to the true density."""
    batch, estimates = Batch(position, "sample"), []
    for uniform in 0.0, 0.99:
        monkeypatch.setattr(EstimatedDensity, "_uniform", lambda *_, u=uniform: u)
        estimates.append(np.exp(density(batch).logp - density.exact(batch).logp))
    return np.array([0.7, 0.3]) @ estimates


def test_the_estimate_is_unbiased_unless_its_correction_is_skipped(mostly_checked, monkeypatch):
    positions = np.random.default_rng(1).normal(0.1, 0.3, (20, 2))
    assert_allclose(mean_estimate(mostly_checked, positions, monkeypatch), 1)
    monkeypatch.setattr(EstimatedDensity, "_corrected", lambda _, actual, chance: actual)
    assert np.abs(mean_estimate(mostly_checked, positions, monkeypatch) - 1).max() > 0.03


def spoilable(change):
    with pm.Model() as model:
        loglik = Opaque(lambda x: -(x**2) / 2 + change[0] * (0.5 < x < 0.8))
        pm.Potential("loglik", loglik(pm.Normal("x")))
    return model


@pytest.mark.parametrize("change", [-3.0, 2.0])
def test_a_spoiled_surrogate_is_checked_more(change):
    surrogate = explore(model := spoilable(fault := [0.0]), starts=1, progressbar=False)
    fault[0] = change
    with model:
        trace = sample(GPHMC(surrogate=surrogate, tolerance=0.02), 400)
    x, mass = trace.posterior["x"], 0.1108
    truth = 1 / (1 + (1 / mass - 1) * np.exp(-change))
    assert trace.sample_stats["checked"].mean() > 0.5
    assert abs(((x > 0.5) & (x < 0.8)).mean() - truth) < 0.02 + LIMIT * np.sqrt(truth / 400)


def test_checks_that_refute_the_bound_make_the_verdict_not_ok(caplog):
    with spoilable(fault := [0.0]):
        step = GPHMC(tolerance=0.05, starts=1, progressbar=False)
        fault[0] = -30.0
        result = report(sample(step, 1000), step.surrogate)
    assert any("not the tolerance of 0.05" in problem for problem in result.problems)
    assert caplog.text.count("not the tolerance") == 1


def test_clean_checks_leave_three_in_n_unverified():
    assert Tally(300, 0, 1).bound == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("tolerance", [1, -0.1, "1%", np.nan, True])
def test_a_tolerance_that_is_no_probability_is_refused_before_any_call(tolerance, counter):
    with linear_model(counter=counter), pytest.raises(ValueError, match="such as 0\\.01"):
        GPHMC(tolerance=tolerance)
    assert len(counter) == 0
