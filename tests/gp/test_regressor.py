import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.utils.estimator_checks import parametrize_with_checks

from pymc_gphmc.gp import GradientGPR, PolynomialTrend, posterior


@parametrize_with_checks([GradientGPR(max_iter=5)])
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
@pytest.mark.parametrize("trend", [None, "constant", "linear", "quadratic"])
def test_equals_the_parent_without_gradients(kernel, trend, shape, queries):
    rng = np.random.default_rng(0)
    X, y, noise = rng.normal(size=(15, 3)), rng.normal(size=(15, *shape)), rng.uniform(size=15)
    ours = GradientGPR(kernel, trend=trend, optimizer=None).fit(X, y, noise=noise)
    parent = GaussianProcessRegressor(ours.kernel_, alpha=noise + 1e-10, optimizer=None).fit(X, y)
    for name in ["X_train_", "y_train_", "L_", "alpha_", "log_marginal_likelihood_value_"]:
        assert_allclose(getattr(ours, name), getattr(parent, name), atol=1e-9, strict=True)

    white = kernel.k2.noise_level
    mean, std = parent.predict(queries, return_std=True)
    _, cov = parent.predict(queries, return_cov=True)
    cov[np.diag_indices(len(queries))] -= white
    assert_allclose(ours.predict(queries), mean, strict=True)
    assert_allclose(ours.predict(queries, return_std=True)[1] ** 2, std**2 - white, strict=True)
    assert_allclose(ours.predict(queries, return_cov=True)[1], cov, atol=1e-9, strict=True)
    assert ours.sample_y(queries, 4).shape == parent.sample_y(queries, 4).shape

    theta = ours.kernel_.theta + 0.3
    evidence = [np.hstack(gp.log_marginal_likelihood(theta, True)) for gp in (ours, parent)]
    assert_allclose(*evidence)


def test_predicts_from_the_prior_before_fit(queries):
    kernel = 2.0 * RBF(1.5) + PolynomialTrend([0.1, 0.2, 0.3])
    mean, cov = GradientGPR(kernel + WhiteKernel()).predict(queries, return_cov=True)
    assert_array_equal(mean, np.zeros(len(queries)), strict=True)
    assert_allclose(cov, kernel(queries))


def test_mean_gradient_meets_differences(gp, queries, differences):
    expected = differences(gp.predict, queries)
    assert_allclose(gp.predict_gradient(queries), expected, atol=1e-7, strict=True)


def test_std_gradient_meets_differences(gp, queries, differences):
    expected = differences(gp.latent_std, queries)
    assert_allclose(gp.predict_std_gradient(queries), expected, atol=1e-7, strict=True)


def test_std_and_gradient_confine_a_bad_row(gp, queries):
    expected = gp.latent_std(queries), gp.predict_std_gradient(queries)
    queries[:2, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        found = gp.latent_std_and_gradient(queries)
    for ours, whole in zip(found, expected, strict=True):
        assert np.isnan(ours[:2]).all()
        assert_allclose(ours[2:], whole[2:])


def test_std_and_gradient_check_the_shape(queries):
    gp = GradientGPR(optimizer=None).fit(queries, np.ones(5))
    assert [part.shape for part in gp.latent_std_and_gradient(queries[:0])] == [(0,), (0, 3)]
    with pytest.raises(ValueError, match=r"must be \(k, 3\)"):
        gp.latent_std_and_gradient(queries[:, :2])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("trend", "cubic"),
        ("max_iter", 0),
        ("length_scale_spread", 0.0),
        ("alpha", -1.0),
        ("alpha", np.ones(5)),
        ("optimizer", "adam"),
    ],
)
def test_rejects_bad_parameters(queries, name, value):
    with pytest.raises(ValueError, match=name):
        GradientGPR(**{name: value}).fit(queries, np.ones(5))


def test_latent_std_is_the_root_of_the_covariance_diagonal(gp, queries):
    assert_allclose(gp.latent_std(queries) ** 2, gp.latent_cov(queries).diagonal())


def test_batching_changes_nothing(gp, queries, monkeypatch):
    methods = [gp.predict, gp.predict_gradient, gp.latent_std, gp.predict_std_gradient]
    whole = [method(queries) for method in methods]
    monkeypatch.setattr(posterior, "_BATCH_ENTRIES", 1)
    for method, expected in zip(methods, whole, strict=True):
        assert_allclose(method(queries), expected, atol=1e-10)


def test_interpolates_noiseless_observations(kernel, problem):
    X, y, gradients, _ = problem.rows()
    gp = GradientGPR(kernel.k1, optimizer=None).fit(X, y, gradients)
    assert_allclose(gp.predict(X), y, atol=1e-6)
    if gradients is not None:
        observed = ~np.isnan(gradients)
        assert_allclose(gp.predict_gradient(X)[observed], gradients[observed], atol=1e-6)


def test_white_and_known_noise_are_interchangeable(kernel, problem):
    X, y, gradients, _ = problem.rows()
    white = GradientGPR(kernel.k1 + WhiteKernel(0.3), optimizer=None).fit(X, y, gradients)
    known = GradientGPR(kernel.k1, optimizer=None).fit(X, y, gradients, np.full(len(X), 0.3))
    assert_allclose(white.L_, known.L_, atol=1e-12)


def test_update_equals_refit(gp, problem, queries):
    grown = GradientGPR(gp.kernel_, optimizer=None).fit(*problem.rows(slice(6)))
    grown.update(*problem.rows(slice(6, 7))).update(*problem.rows(slice(7, None)))
    for name in ["X_train_", "y_train_", "L_", "alpha_", "log_marginal_likelihood_value_"]:
        assert_allclose(getattr(grown, name), getattr(gp, name), atol=1e-9, strict=True)
    assert_allclose(grown.predict(queries), gp.predict(queries))


@pytest.mark.parametrize("n_first", [1, 40])
def test_jitter_grows_until_the_factorisation_succeeds(n_first, monkeypatch):
    monkeypatch.setattr(posterior, "JITTERS", (0.0, 1e-10))
    X = np.linspace(-1, 1, 40).repeat(2)[:, None]
    y = np.sin(X[:, 0])
    gp = GradientGPR(1e10 * RBF(), alpha=0.0, optimizer=None).fit(X[:n_first], y[:n_first])
    assert_allclose(gp.update(X[n_first:], y[n_first:]).predict(X), y, atol=1e-4)


def test_survives_pickling(gp, queries):
    restored = pickle.loads(pickle.dumps(gp))
    assert_allclose(restored.predict_gradient(queries), gp.predict_gradient(queries))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gradients": np.zeros((5, 2))}, r"gradients has shape \(5, 2\).*\(5, 3\)"),
        ({"gradients": np.full((5, 3), np.inf)}, "infinity"),
        ({"noise": np.zeros(4)}, r"noise has shape \(4,\)"),
        ({"noise": -np.ones(5)}, "noise contains -1"),
        ({"noise": np.full(5, np.nan)}, "noise contains nan"),
    ],
)
def test_rejects_malformed_observations(queries, arguments, message):
    with pytest.raises(ValueError, match=message):
        GradientGPR().fit(queries, np.zeros(5), **arguments)


def test_update_needs_a_matching_fit(queries):
    gp = GradientGPR(optimizer=None)
    with pytest.raises(NotFittedError):
        gp.update(queries, np.zeros(5))
    with pytest.raises(ValueError, match=r"y has shape \(5, 2\)"):
        gp.fit(queries, np.zeros(5)).update(queries, np.zeros((5, 2)))
