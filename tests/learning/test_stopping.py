"""When learning stops, from the record of its rounds alone."""

import numpy as np
import pytest

from pymc_gphmc.learning.stopping import would_pay
from pymc_gphmc.state.validation import Validation
from tests.support import SEED


def validations(*errors):
    rng = np.random.default_rng(SEED)
    predicted = -rng.chisquare(5, 400) / 2
    misses = rng.standard_normal(400)
    return [
        Validation(0, predicted, predicted + each * misses, np.ones(400, bool)) for each in errors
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


def test_a_fit_that_has_just_gone_wrong_has_not_stalled():
    *level, last = validations(*[0.5] * 7)
    too_high = Validation(
        0, last.predicted + 5 * (np.arange(400) % 2), last.actual, last.is_typical
    )
    assert would_pay([*level, too_high], 100, 4000)


def test_learning_does_not_end_on_a_poor_fit_however_much_of_it_is_accepted():
    earlier, last = validations(0.2, 0.2)
    holes = Validation(0, last.predicted + 10 * (np.arange(400) < 12), last.actual, last.is_typical)
    assert not would_pay([earlier, last], 4000, 4000)
    assert holes.acceptance > 0.8
    assert would_pay([earlier, holes], 4000, 4000)
