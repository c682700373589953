import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge

from pymc_gphmc.gp import GradientGPR, Predictor
from pymc_gphmc.gp.radial import decay


@pytest.mark.parametrize("trend", [None, "constant", "linear", "quadratic"])
def test_equals_predict(kernel, problem, trend, queries):
    gp = GradientGPR(kernel, trend=trend, optimizer=None).fit(*problem.rows())
    predictor = pickle.loads(pickle.dumps(gp.predictor()))
    X = np.vstack([queries, problem.X[:2]])
    expected = gp.predict(X).reshape(len(X), -1)
    jacobian = gp.predict_gradient(X).reshape(*expected.shape, -1)
    cotangent = np.random.default_rng(2).normal(size=expected.shape)

    mean, pullback = predictor(X)
    gradient = pullback(cotangent)
    assert_allclose(predictor.mean(X), expected, atol=1e-11, strict=True)
    assert_allclose(mean, expected, atol=1e-11, strict=True)
    assert_allclose(gradient, np.einsum("br,brd->bd", cotangent, jacobian), atol=1e-11, strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("trend", [None, "quadratic"])
def test_only_non_finite_rows_give_nan(kernel, problem, trend, queries):
    predictor = GradientGPR(kernel, trend=trend, optimizer=None).fit(*problem.rows()).predictor()
    queries[:4, 1] = np.nan, np.inf, -np.inf, 1e30
    mean = predictor.mean(queries)
    for result in mean, predictor(queries)[1](np.ones_like(mean)):
        assert np.isnan(result[:3]).all()
        assert np.isfinite(result[3:]).all()


def test_is_unaffected_by_later_updates(gp, problem, queries):
    predictor = gp.predictor()
    before = predictor.mean(queries)
    gp.update(queries, problem.y[:5])
    assert_allclose(predictor.mean(queries), before)


def test_expansion_reproduces_a_kernel_regression(queries, differences):
    X = np.random.default_rng(0).normal(size=(60, 3))
    ridge = KernelRidge(kernel="rbf", gamma=0.3).fit(X, np.sin(X[:, :2]))
    predictor = Predictor.from_expansion(X, ridge.dual_coef_, (2 * ridge.gamma) ** -0.5)
    mean, pullback = predictor(queries)
    gradient = pullback(np.ones((5, 2)))
    assert_allclose(mean, ridge.predict(queries))
    assert_allclose(gradient, differences(lambda x: ridge.predict(x).sum(1), queries), atol=1e-8)


def test_decay_is_the_exponential_to_rounding_error():
    x = np.append(0, np.geomspace(1e-18, 200, 5000))
    assert_allclose([decay(value) for value in x], np.exp(-x), rtol=1e-15)
    assert decay(1e3) == decay(np.inf) == 0
    assert np.isnan(decay(np.nan))
