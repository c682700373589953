"""The audit's figures against their closed forms, on surrogates whose errors are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import genpareto, norm

from pymc_gphmc.common.compat import pareto_k
from pymc_gphmc.diagnostics.audit import audit_batch
from pymc_gphmc.mcmc.population import tail_temperature
from pymc_gphmc.state.loop_state import SearchStatus
from pymc_gphmc.state.validation import Validation
from tests.factorised import Factorised, Normal
from tests.handwritten import handwritten, zero
from tests.support import LIMIT, SEED, assert_moments, audited

SD = 3.0  # of q, which is the prior
SHIFT = 0.5  # of p, in those
LOG_RATIO = 7.0


def with_flat_emulator(loglik, noise=0.0):
    factorised = Factorised(loglik, Normal(0.0, SD), size=1, stochastic=noise > 0)
    return handwritten(factorised, zero, noise=noise)


def tilt(x):
    """The log-likelihood that moves the prior by `SHIFT`, and multiplies its mass."""
    return LOG_RATIO + SHIFT * x[0] / SD - SHIFT**2 / 2


@pytest.fixture(scope="module")
def perfect():
    return audited(with_flat_emulator(lambda x: 0.0), 30)


def test_a_perfect_surrogate_has_no_error(perfect):
    figures = perfect.error, perfect.total_variation, perfect.largest_shift, perfect.log_ratio
    assert figures == pytest.approx([0, 0, 0, 0], abs=1e-9)
    assert perfect.ess == pytest.approx(30)
    assert perfect.passed
    assert perfect.verdict.startswith("The audit passed")


def test_the_figures_of_a_shifted_normal():
    n = 2000
    audit = audited(with_flat_emulator(tilt), n)
    overlap_lost = 2 * norm.cdf(SHIFT / 2) - 1
    assert audit.error == pytest.approx(SHIFT, rel=0.08)
    assert audit.shifts["x"] == pytest.approx([SHIFT], rel=0.15)
    assert audit.total_variation == pytest.approx(overlap_lost, rel=0.08)
    assert audit.distance == pytest.approx(overlap_lost, rel=0.08)
    assert audit.ess == pytest.approx(n * np.exp(-(SHIFT**2)), rel=0.08)
    assert audit.pareto_k < 0.5
    assert audit.log_ratio_error == pytest.approx(np.sqrt(np.expm1(SHIFT**2) / n), rel=0.3)
    assert abs(audit.log_ratio - LOG_RATIO) < LIMIT * audit.log_ratio_error
    assert not audit.passed


def test_a_parameter_in_small_units_is_judged_alike():
    factorised = Factorised(lambda x: tilt(1000 * x), Normal(0.0, SD / 1000), size=1)
    audit = audited(handwritten(factorised, zero), 2000)
    assert audit.shifts["x"] == pytest.approx([SHIFT], rel=0.15)
    assert audit.distance == pytest.approx(2 * norm.cdf(SHIFT / 2) - 1, rel=0.08)


def test_heavy_tailed_weights_show_in_pareto_k():
    """Even the tempered q is far narrower than this p."""
    assert audited(with_flat_emulator(lambda x: (x[0] / SD) ** 2), 400).pareto_k > 0.7


def test_too_few_calls_give_no_pareto_k():
    assert np.isnan(audited(with_flat_emulator(tilt), 24).pareto_k)


def test_calls_that_fail_take_their_mass_with_them():
    audit = audited(with_flat_emulator(lambda x: 0.0 if x[0] < 0 else 1 / 0), 400)
    assert audit.total_variation == pytest.approx(0.5, abs=0.12)
    assert audit.largest_shift == pytest.approx(np.sqrt(2 / np.pi), abs=0.2)
    assert 0.5 < audit.error < np.inf
    assert not audit.passed


def test_the_audits_error_is_the_one_that_learning_measures():
    audit = audited(with_flat_emulator(lambda x: 0.0 if x[0] < SD else 1 / 0), 400)
    batch = Validation(0, audit.predicted, audit.actual, audit.is_typical)
    assert 0.1 < audit.error == pytest.approx(batch.error)


def test_a_rough_error_that_is_too_large_for_noise_is_kept():
    def estimate(x, rng):
        return 2 * np.sign(np.sin(20 * x[0])) + rng.normal(0.0, 0.5)

    assert audited(with_flat_emulator(estimate, noise=0.5), 1000).error == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("slope", [0, 1], ids=["right", "shifted"])
def test_a_stochastic_simulators_noise_is_no_error_and_hides_none(slope):
    def estimate(x, rng):
        return slope * tilt(x) + rng.normal(-0.5, 1.0)

    audit = audited(with_flat_emulator(estimate, noise=1.0), 1000)
    assert audit.error == pytest.approx(slope * SHIFT, abs=0.15)
    assert audit.passed == (not slope)
    assert abs(audit.log_ratio - slope * LOG_RATIO) < LIMIT * audit.log_ratio_error < 0.4


def test_seven_in_ten_calls_are_draws_from_q_and_the_rest_are_tempered():
    q = with_flat_emulator(tilt).exploration.q
    plan = audit_batch(q, 1000, np.random.default_rng(SEED))
    positions = plan.batch.positions
    assert (plan.batch.phase, plan.is_typical.sum()) == ("audit", 700)
    assert len(np.unique(positions)) > 950  # Picks with replacement would give under 900.
    assert_moments(positions[None, plan.is_typical], 0.0, SD)
    assert_moments(positions[None, ~plan.is_typical], 0.0, SD * tail_temperature(1) ** 0.5)


@pytest.mark.parametrize(("n_calls", "n_pooled"), [(10, 2000), (3000, 3000)])
def test_the_calls_are_picked_from_many_draws(n_calls, n_pooled):
    plan = audit_batch(with_flat_emulator(tilt).exploration.q, n_calls, np.random.default_rng(SEED))
    assert list(map(len, plan.pools)) == [n_pooled, n_pooled]


@pytest.mark.parametrize(("log_odds", "lost"), [(-30.0, 0.0), (0.0, 0.5)])
def test_it_calls_in_a_mode_that_may_be_light_by_mistake(log_odds, lost):
    def wells(x, log_odds=-30.0):
        return np.logaddexp(-50 * (x[..., 0] - 1) ** 2, log_odds - 50 * (x[..., 0] + 1) ** 2)

    factorised = Factorised(lambda x: wells(x, log_odds), Normal(0, 1), size=1)
    audit = audited(handwritten(factorised, wells, centres=[[1.0], [-1.0]]), 400)
    assert audit.total_variation == pytest.approx(lost, abs=0.15)
    assert audit.passed == (not lost)


@pytest.mark.parametrize(
    ("total_variation", "distance", "pareto_k", "is_accurate"),
    [
        (0.059, 0.5, 2.0, True),
        (0.061, 0.071, 0.1, False),
        (0.199, 0.069, 0.69, True),
        (0.201, 0.01, 0.1, False),
        (0.1, 0.01, 0.71, False),
        (0.1, 0.01, np.nan, False),
    ],
)
def test_what_counts_as_accurate(perfect, total_variation, distance, pareto_k, is_accurate):
    audit = replace(perfect, total_variation=total_variation, distance=distance, pareto_k=pareto_k)
    assert audit.passed == audit.attrs()["audit_passed"] == is_accurate
    assert ("refine" in audit.verdict) != is_accurate


def test_a_problem_fails_a_good_fit_and_a_mere_cost_does_not():
    surrogate = with_flat_emulator(lambda x: 0.0)
    surrogate.exploration = replace(surrogate.exploration, gradient_fault="is zero")
    assert audited(surrogate, 10).passed
    surrogate.exploration = replace(
        surrogate.exploration, search_status=SearchStatus(1, True, False)
    )
    audit = audited(surrogate, 10)
    assert audit.is_accurate
    assert not audit.passed
    assert "cut the search short" in audit.verdict
    assert "the fit is good" in audit.verdict
    assert "the fit is poor" in replace(audit, total_variation=1.0).verdict


def test_the_attributes_hold_each_figure(perfect):
    shifts = {"a": np.array([[0.1], [-0.3]]), "b": np.array(0.2), "none": np.zeros(0)}
    attrs = replace(perfect, shifts=shifts, distance=0.01).attrs()
    assert (attrs["audit_calls"], attrs["audit_distance"]) == (30, 0.01)
    assert attrs["audit_largest_shift"] == 0.3
    assert attrs["audit_shift_a"].tolist() == [0.1, -0.3]


@pytest.mark.parametrize("n_lower", [0, 50, 79])
def test_weights_whose_largest_tie_have_no_tail(n_lower):
    assert pareto_k(np.r_[-1 - np.arange(n_lower), np.zeros(100 - n_lower)]) == -np.inf


def test_the_shape_of_a_known_tail():
    weights = genpareto.ppf((np.arange(4000) + 0.5) / 4000, 0.6)
    assert pareto_k(np.log(weights)) == pytest.approx(0.6, abs=0.03)
