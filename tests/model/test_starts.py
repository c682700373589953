"""Where a search may begin."""

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc.model.factorisation import Factorisation
from tests.linear import linear_model
from tests.support import Opaque, assert_moments


@pytest.mark.parametrize(
    "initvals", [{"x": [51, 49]}, [{"x": [51, 49]}, None]], ids=["one", "by chain"]
)
def test_initvals_come_first_and_pymcs_own_point_is_kept(initvals):
    factorisation = Factorisation(linear_model(), initvals=initvals)
    assert factorisation.initial.tolist() == [51, 49]
    np.testing.assert_array_equal(factorisation.other_starts(), [[0, 0]])


def test_pymcs_own_point_is_not_tried_twice():
    assert Factorisation(linear_model()).other_starts() == []


def test_draws_follow_a_proper_prior_and_surround_the_start_in_a_flat_one():
    with pm.Model() as model:
        rate = pm.LogNormal("rate", 1, 2)
        level = pm.Flat("level", initval=10)
        pm.Potential("loglik", Opaque(np.add)(rate, level))
    log_rates, levels = Factorisation(model).prior_draws(200, np.random.default_rng(0)).T
    assert_moments(log_rates[None], 1, 2)
    assert_moments(levels[None], 10, 3**-0.5)
