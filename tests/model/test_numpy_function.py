"""A graph that runs on NumPy gives what PyTensor's own function does."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc.model.numpy_function import NumPyFunction

GRAPHS = {
    "three factors": lambda x: x * pt.exp(x) * pt.cos(x) + x + 1,
    "special functions": lambda x: pt.softplus(400 * x) + pt.gammaln(x**2) + pt.sigmoid(x),
    "a switch": lambda x: pt.switch(x > 0, pt.log(x), pt.clip(x, -0.5, 0)),
    "small integers": lambda x: pt.sqrt(((x > 0) + 2).astype("int8")) * x,
    "indices and sums": lambda x: pt.inc_subtensor(x[:, [0, 0]], x.sum(axis=1, keepdims=True)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_it_matches_pytensor_also_once_it_is_pickled(name):
    x = pt.dmatrix("x")
    rows = np.random.default_rng(0).normal(size=(5, 3))
    function = NumPyFunction([x], [GRAPHS[name](x)])
    expected = pytensor.function([x], GRAPHS[name](x))(rows)
    for each in function, pickle.loads(pickle.dumps(function)):
        assert_allclose(each(rows.copy())[0], expected, rtol=1e-7)


def test_a_loop_is_left_to_the_compiler():
    x = pt.dvector("x")
    doubled = pytensor.scan(lambda last: 2 * last, outputs_info=x, n_steps=3, return_updates=False)
    with pytest.raises(NotImplementedError):
        NumPyFunction([x], [doubled])
