"""With a tolerance, most draws go unchecked, and the checks correct for the rest."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from pymc_gphmc import GPHMC, GPHMCWarning, blackbox, report
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.sampling.tolerance import CheckingRule, EstimatedDensity, Tally
from tests.factorised import Factorised, Normal
from tests.handwritten import handwritten
from tests.linear import DATA, assert_right, linear_factorised, linear_model, predict, traced_model
from tests.support import LIMIT, audited, calls_made, gphmc, postprocess, sample, standard_errors


def test_few_draws_are_checked_and_the_trace_says_so(linear):
    step = gphmc(linear.surrogate, tolerance=0.03)
    trace = sample(step, 500)
    stats = trace.sample_stats
    result = report(trace, step.surrogate)
    assert_right(trace)
    n_calls = linear.surrogate.n_calls + len(linear.counter)
    assert n_calls == calls_made(step, trace) < step.surrogate.n_calls + 100
    assert 0 < stats["checked"].sum() <= stats["n_calls"].sum() + 2
    assert (stats["tolerance"] == 0.03).all()
    assert_allclose(trace.posterior["predicted"], predict(trace.posterior["x"].values), atol=0.01)
    assert result.ok
    assert "TOLERANCE" in result.title
    assert "95% confidence, provided that the places" in result.facts["Error bound"]


def test_it_resumes_from_a_store_with_workers(counter, tmp_path):
    surrogate = handwritten(linear_factorised(counter.counting(predict)), predict)

    def run():
        with ThreadPoolExecutor(3) as threads:
            step = gphmc(surrogate, tolerance=0.1, store=tmp_path / "run.db", executor=threads)
            return sample(step, 100).posterior["x"].values

    first = run()
    counter.reset()
    assert np.array_equal(run(), first)
    assert len(counter) == 1


@pytest.mark.slow
def test_it_works_beside_another_step(counter):
    with traced_model(counter.counting(predict)) as model:
        k = pm.Bernoulli("k", 0.5)
        pm.Normal("other", k, observed=1.0)
    step = gphmc(handwritten(model, predict), tolerance=0.05)
    trace = sample(step, 150)
    assert_right(trace)
    assert abs(standard_errors(trace.posterior["k"], 1 / (1 + np.exp(-0.5)))) < LIMIT
    assert len(counter) < step.surrogate.n_calls + 60


def mean_estimate(density, position, monkeypatch):
    """Over the two outcomes of the decision to check, relative to the true density."""
    batch = Batch(position, "sample")
    estimates = []
    for uniform in 0.0, 0.99:
        monkeypatch.setattr(EstimatedDensity, "_uniform", lambda *_, u=uniform: u)
        estimates.append(np.exp(density(batch).logp - density.true_density(batch).logp))
    chances = np.where(position[:, 0] > 0, 0.9, 0.7)
    return chances * estimates[0] + (1 - chances) * estimates[1]


def test_the_estimate_is_unbiased_unless_its_correction_is_skipped(monkeypatch):
    wrong = handwritten(
        linear_factorised(), lambda x: 0.6 * predict(x), sigma=lambda x: x[:, 0] > 0
    )
    checking = CheckingRule(wrong.exploration.q.density, log_scale=0.0, least=0.7, per_sigma=0.2)
    density = EstimatedDensity(wrong.true_density, checking, np.ones(2, bool))
    positions = np.random.default_rng(1).normal(0.1, 0.3, (20, 2))
    assert_allclose(mean_estimate(density, positions, monkeypatch), 1)
    monkeypatch.setattr(EstimatedDensity, "_corrected", lambda _, actual, chance: actual)
    assert np.abs(mean_estimate(density, positions, monkeypatch) - 1).max() > 0.03


def spoilable(change):
    """A surrogate that is right, until `change[0]` is added to the density in one stretch."""

    def loglik(x):
        return -(x[0] ** 2) / 2 + change[0] * (0.5 < x[0] < 0.8)

    return handwritten(Factorised(loglik, Normal(0.0, 1.0), size=1), lambda x: -(x**2) / 2)


@pytest.mark.parametrize("change", [-3.0, 2.0])
def test_a_spoiled_surrogate_is_checked_more(change):
    surrogate = spoilable(fault := [0.0])
    fault[0] = change
    trace = sample(gphmc(surrogate, tolerance=0.02), 400)
    x = trace.posterior["x"]
    truth = 1 / (1 + (1 / 0.1108 - 1) * np.exp(-change))  # The stretch had 0.1108 of the mass.
    assert trace.sample_stats["checked"].mean() > 0.5
    assert abs(((x > 0.5) & (x < 0.8)).mean() - truth) < 0.02 + LIMIT * np.sqrt(truth / 400)


@pytest.mark.slow
def test_checks_that_refute_the_bound_make_the_verdict_not_ok(caplog):
    """One proposal in 50 is checked, so the chains must be long to meet the stretch often."""
    step = gphmc(spoilable(fault := [0.0]), tolerance=0.05)
    fault[0] = -30.0
    result = report(sample(step, 4000), step.surrogate)
    assert any("not the tolerance of 0.05" in problem for problem in result.problems)
    assert caplog.text.count("not the tolerance") == 1


def test_clean_checks_leave_three_in_n_unverified():
    assert Tally(300, 0, 1).bound == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("tolerance", [1, -0.1, "1%", np.nan, True])
def test_a_tolerance_that_is_no_probability_is_refused_before_any_call(tolerance, counter):
    with linear_model(counter=counter), pytest.raises(ValueError, match="such as 0\\.01"):
        GPHMC(tolerance=tolerance)
    assert len(counter) == 0


def wave(x):
    return np.stack([2 * x, np.sin(200 * x)], axis=-1)


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("is_learnt", [True, False])
def test_every_draw_is_checked_if_an_unread_output_is_badly_predicted(is_learnt, is_recorded):
    with pm.Model() as model:
        outputs = blackbox(wave, 2)(pm.Normal("x"))
        pm.Normal("y", outputs[0], 0.5, observed=1.0)
        if is_recorded:
            pm.Deterministic("wave", outputs[1])
    surrogate = handwritten(model, lambda x: wave(x[:, 0]) * [1, is_learnt])
    trace = sample(gphmc(surrogate, tolerance=0.05), 50)
    assert trace.sample_stats["checked"].all() != is_learnt
    if is_recorded:
        assert_allclose(trace.posterior["wave"], np.sin(200 * trace.posterior["x"]), atol=1e-9)
        audit = audited(surrogate, 30)
        assert (audit.passed, "predicts wave badly" in audit.verdict) == (is_learnt, not is_learnt)


def test_a_mapped_deterministic_costs_no_call_here_or_from_the_store(counter, tmp_path):
    def step():
        with pm.Model() as model:
            solver = pt.vectorize(blackbox(counter.counting(predict), 3), signature="(i)->(t)")
            predicted = pm.Deterministic("predicted", solver(pm.Normal("x", shape=(3, 2))))
            pm.Normal("y", predicted, observed=np.zeros((3, 3)))
        surrogate = handwritten(model, lambda x: predict(x.reshape(-1, 3, 2)))
        return gphmc(surrogate, tolerance=0.1, store=tmp_path / "run.db")

    first = step()
    counter.reset()
    trace = sample(first, 60)
    assert len(counter) == 3 * trace.sample_stats["total_calls"][:, -1].sum() < 120
    second = step()  # Its blackbox is another, and has seen nothing.
    counter.reset()
    postprocess(second.model, trace)
    assert len(counter) == 0


def test_a_deterministic_that_would_undo_the_saving_is_named():
    factorisation = Factorisation(traced_model(), "loglik").compile()
    surrogate = handwritten(factorisation, lambda x: norm.logpdf(predict(x), DATA).sum(axis=1))
    with pytest.warns(GPHMCWarning, match="cannot give predicted.*saves nothing"):
        gphmc(surrogate, tolerance=0.1)
