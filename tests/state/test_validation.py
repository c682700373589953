"""What a batch of fresh calls says about the surrogate."""

import numpy as np
import pytest

from pymc_gphmc.learning.stopping import is_hopeless
from pymc_gphmc.state.validation import Validation


def batch(errors):
    predicted = np.linspace(-3, 0, len(errors))
    return Validation(100, predicted, predicted + errors, np.full(len(errors), True))


def batch_off_by(spread):
    return batch(spread * np.resize([1.0, -1.0], 50))


def test_the_error_is_a_spread_and_ignores_a_constant():
    assert batch(np.full(50, 7.0)).error == pytest.approx(0, abs=1e-12)
    assert batch_off_by(0.4).error == pytest.approx(0.4, rel=0.02)


def test_calls_with_no_density_add_to_the_error():
    assert 0.5 < batch(np.resize([0, -np.inf], 50)).error < np.inf
    assert batch(np.full(50, -np.inf)).error == np.inf


@pytest.mark.filterwarnings("error")
def test_a_call_where_neither_density_is_positive_raises_no_warning():
    logp = np.r_[np.linspace(-3, 0, 49), -np.inf]
    result = Validation(0, logp, logp, np.full(50, True))
    assert 0 < result.error < 0.1
    assert result.acceptance == pytest.approx(0.98)


def test_a_surrogate_that_is_too_low_wastes_more_than_one_that_is_too_high():
    too_high, too_low = (batch(np.r_[np.zeros(48), error, error]) for error in (-5, 5))
    assert too_high.error == pytest.approx(too_low.error)
    assert too_high.extra_calls < 0.1 < 0.9 < too_low.extra_calls


def test_a_refit_may_rise_only_as_far_as_its_batch_explains():
    gains = np.r_[np.zeros(90), np.full(10, 5.0)]
    assert batch_off_by(0.1).supports(gains / 10)
    assert not batch_off_by(0.1).supports(gains)
    assert batch(np.r_[np.zeros(49), 4.0]).supports(gains)


def test_a_surrogate_is_hopeless_only_after_many_calls_and_several_poor_batches():
    poor, fair = batch_off_by(5), batch_off_by(1)
    assert is_hopeless([poor] * 12)
    assert not is_hopeless([poor] * 4)
    assert not is_hopeless([poor] * 12 + [fair, poor])


def test_only_runs_with_real_density_are_underrated():
    actual = np.array([0.0, -1.0, -2.0, -3.0, -40.0, -np.inf, -1.0])
    predicted = np.array([0.0, -1.0, -4.0, -8.0, -90.0, 0.0, -1.0])
    assert Validation(0, predicted, actual, np.ones(7, bool)).underpredicted_rows.tolist() == [3, 2]
