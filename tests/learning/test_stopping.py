"""When learning stops, from the record of its rounds alone."""

import numpy as np
import pytest

from pymc_gphmc.learning.stopping import has_stalled, is_worth_improving
from pymc_gphmc.state.validation import Validation
from tests.support import SEED


def would_pay(rounds, n_learnt, n_draws):
    return is_worth_improving(rounds, n_learnt, n_draws) and not has_stalled(rounds)


def validations(*errors, size=400):
    rng = np.random.default_rng(SEED)
    predicted = -rng.chisquare(5, size) / 2
    misses = rng.standard_normal(size)
    return [
        Validation(0, predicted, predicted + each * misses, np.ones(size, bool)) for each in errors
    ]


@pytest.mark.parametrize(
    ("errors", "n_learnt", "pays"),
    [
        ([0.4, 0.2], 100, True),
        ([0.4, 0.2], 4000, False),
        ([0.02, 0.01], 100, False),
        ([0.8, 0.01], 100, True),
        ([0.5] * 7, 100, False),
        ([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3], 100, True),
    ],
    ids=["early", "late", "good", "lucky", "stalled", "falling"],
)
def test_learning_goes_on_while_it_would_save_more_than_it_costs(errors, n_learnt, pays):
    assert would_pay(validations(*errors), n_learnt, 4000) == pays


def test_a_poor_fit_stalls_too_but_only_after_more_rounds():
    assert has_stalled(validations(*[0.5] * 7, size=50))
    assert not has_stalled(validations(*[3] * 8, size=50))
    assert has_stalled(validations(*[3] * 9, size=50))


def test_learning_that_pays_is_not_cut_off_however_long_it_has_taken():
    assert would_pay(validations(*np.geomspace(20, 1.5, 30)), 12_000, 4000)


def test_a_far_better_run_starts_the_count_of_rounds_again():
    *level, last = validations(*[0.5] * 8)
    better = Validation(0, last.predicted + 10, last.actual + 10, last.is_typical)
    assert has_stalled([*level, last])
    assert not has_stalled([*level, better])


def test_learning_does_not_end_on_a_poor_fit_however_much_of_it_is_accepted():
    earlier, last = validations(0.2, 0.2)
    holes = Validation(0, last.predicted + 10 * (np.arange(400) < 12), last.actual, last.is_typical)
    assert not would_pay([earlier, last], 4000, 4000)
    assert holes.acceptance > 0.8
    assert would_pay([earlier, holes], 4000, 4000)


def test_an_error_that_rose_with_new_ground_and_is_falling_again_has_not_stalled():
    assert not has_stalled(validations(0.3, 0.3, 0.3, 2, 1.7, 0.7, 0.6))


def test_learning_does_not_end_on_its_largest_error():
    assert not has_stalled(validations(*[0.5] * 6, 0.7))
    assert has_stalled(validations(*[0.5] * 6, 0.7, 0.6))


def test_one_good_round_after_a_rough_one_is_not_trusted():
    assert would_pay(validations(0.7, 0.3), 3000, 4000)
    assert not would_pay(validations(0.7, 0.3, 0.3), 3000, 4000)
