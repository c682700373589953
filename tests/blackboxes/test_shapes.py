"""A blackbox's shape can follow its arguments."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_gphmc import GPHMCWarning, blackbox
from pymc_gphmc.common.errors import ResultError
from pymc_gphmc.model.factorisation import Factorisation


@pytest.mark.parametrize("shape", [4, None, (None,), lambda k, t: t.shape, lambda k, t: len(t)])
def test_values_slopes_and_failures_follow_new_data(shape):
    op = blackbox(lambda k, t: t * k if k else 1 / 0, shape, gradient=lambda k, t: (t, None))
    k, times = pt.dscalar(), pytensor.shared(np.arange(4.0))
    y = op(k, times)
    function = pytensor.function([k], [y, pt.grad(y.sum(), k)])
    for n in 4, 7, 4:
        times.set_value(np.arange(float(n)))
        values, slope = function(1.0)
        assert (values.tolist(), slope) == (list(range(n)), sum(range(n)))
    with pytest.warns(GPHMCWarning, match="failed"):
        np.testing.assert_array_equal(function(0.0)[0], np.full(4, np.nan), strict=True)


def test_a_length_that_equals_the_datas_by_chance_stays():
    data = pytensor.shared(np.ones(2))
    low, high = blackbox(lambda data: [data.min(), data.sum()], 2)(data)
    data.set_value(np.ones(5))
    assert (low + high).eval() == 6


def test_any_other_length_is_refused_with_the_remedy():
    data = pytensor.shared(np.ones(2))
    y = blackbox(lambda data: data[1:], 2)(data)
    data.set_value(np.ones(5))
    with pytest.raises(ResultError, match="shape=lambda"):
        y.eval()


def test_a_model_predicts_at_more_times_and_can_be_cut_again():
    with pm.Model() as model:
        times = pm.Data("times", np.arange(4.0))
        mean = blackbox(lambda k, t: k * t, 4)(pm.Normal("k"), times)
        pm.Normal("y", mean, observed=pm.Data("seen", np.zeros(4)), shape=times.shape)
        assert Factorisation(model).simulator.least_outputs() == 4
        pm.set_data({"times": np.arange(7.0), "seen": np.zeros(7)})
    assert pm.draw(model["y"], random_seed=1).shape == (7,)
    [outputs], _ = Factorisation(model).simulator(np.array([2.0]), False)
    assert outputs.tolist() == list(range(0, 14, 2))
