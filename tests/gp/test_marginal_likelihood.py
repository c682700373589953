import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

from pymc_gphmc.gp import GradientGPR, PolynomialTrend, posterior

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def ripple():
    """Noisy data that depend on the first of three inputs only."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 3))
    return X, np.sin(2 * X[:, 0]) + rng.normal(scale=0.1, size=len(X))


@pytest.mark.parametrize("jitter", [1e-12, 0.1])
def test_gradient_meets_differences(gp, differences, jitter, monkeypatch):
    monkeypatch.setattr(posterior, "JITTERS", (jitter,))
    theta = gp.kernel_.theta
    _, gradient = gp.log_marginal_likelihood(theta, eval_gradient=True)
    assert_allclose(gradient, differences(gp.log_marginal_likelihood, theta), atol=1e-6)


@pytest.mark.parametrize(
    "kernel",
    [
        RBF(0.7),
        WhiteKernel(0.1) + Matern(1.2, nu=2.5) * ConstantKernel(2.0),
        ConstantKernel(2.0, "fixed") * RBF([1.0, 2.0, 3.0]) + WhiteKernel(0.1, "fixed"),
        PolynomialTrend([1.0, 2.0, 3.0], "fixed") + 2.0 * RBF(1.0, "fixed") + WhiteKernel(0.1),
    ],
    ids=str,
)
def test_gradient_follows_the_layout_of_theta(gp, differences):
    theta = gp.kernel_.theta
    value, gradient = gp.log_marginal_likelihood(theta, eval_gradient=True)
    assert value == pytest.approx(gp.log_marginal_likelihood())
    assert_allclose(gradient, differences(gp.log_marginal_likelihood, theta), atol=1e-5, rtol=1e-5)


def test_custom_optimizer_gets_a_consistent_penalised_loss(kernel, ripple, differences):
    def optimizer(loss, theta, bounds):
        value, gradient = loss(theta)
        assert_allclose(gradient, differences(lambda t: loss(t, False), theta), atol=1e-5)
        losses.append(value)
        return theta, value

    losses = []
    gp = GradientGPR(kernel, optimizer=optimizer, length_scale_spread=0.5).fit(*ripple)
    penalty = 3 * np.log(kernel.k1.k2.length_scale).var() / (2 * 0.5**2)
    assert losses == [pytest.approx(penalty - gp.log_marginal_likelihood_value_)]


@pytest.mark.parametrize("scale", [0.1, 1e3])
@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("trend", ["linear", "quadratic"])
def test_recovers_a_polynomial(trend, with_gradients, scale):
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(5, 5)) * (trend == "quadratic"), rng.normal(size=5)
    X = rng.normal(size=(100, 5))
    y, gradients = scale * (np.sum(X @ A * X, axis=1) + X @ b + 1), scale * (X @ (A + A.T) + b)
    data = (X[:8], y[:8], gradients[:8]) if with_gradients else (X[:35], y[:35])
    gp = GradientGPR(trend=trend).fit(*data)
    assert_allclose(gp.predict(X), y, atol=1e-6 * y.std())
    assert_allclose(gp.predict_gradient(X), gradients, atol=1e-6 * y.std())


def test_learns_the_noise_and_the_relevant_input(ripple):
    learnt = GradientGPR().fit(*ripple).kernel_.k1
    relevant, *others = learnt.k1.k2.length_scale
    assert min(others) > 10 * relevant
    assert np.sqrt(learnt.k2.noise_level) == pytest.approx(0.1, rel=0.3)


def test_a_tight_spread_ties_the_length_scales(ripple):
    learnt = GradientGPR(length_scale_spread=0.01).fit(*ripple).kernel_.k1
    assert np.ptp(np.log(learnt.k1.k2.length_scale)) < 0.05


def test_a_fitted_kernel_warm_starts_everything(ripple):
    cold = GradientGPR().fit(*ripple)
    assert GradientGPR(cold.kernel_, optimizer=None).fit(*ripple).kernel_ == cold.kernel_
    warm = GradientGPR(cold.kernel_).fit(*ripple)
    assert warm.n_iter_ < cold.n_iter_ / 2
    assert warm.log_marginal_likelihood_value_ >= cold.log_marginal_likelihood_value_


def test_honours_bounds_and_fixed_values(ripple):
    kernel = ConstantKernel(2.0, "fixed") * RBF([1.0, 1.0, 1.0], (0.5, 2.0)) + WhiteKernel(0.1)
    learnt = GradientGPR(kernel, trend=None).fit(*ripple).kernel_.k1
    assert learnt.k1.constant_value == 2.0
    assert_allclose(learnt.k2.length_scale[1:], 2.0)


def test_stops_at_max_iter(ripple):
    assert GradientGPR(max_iter=2).fit(*ripple).n_iter_ == 2


def test_restarts_escape_a_bad_start(ripple):
    kernel = RBF(1e-2, (1e-2, 10.0)) + WhiteKernel(0.1, (1e-3, 1.0))
    stuck, restarted = (
        GradientGPR(kernel, trend=None, n_restarts_optimizer=n, random_state=0).fit(*ripple)
        for n in (0, 3)
    )
    assert restarted.log_marginal_likelihood_value_ > stuck.log_marginal_likelihood_value_ + 10


@pytest.mark.parametrize("n", [1, 6])
def test_fits_zeros_at_a_single_location(n):
    gp = GradientGPR().fit(np.zeros((n, 2)), np.zeros(n))
    assert_allclose(gp.predict(np.ones((1, 2))), 0)
