import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Matern, WhiteKernel

from pymc_gphmc.gp import GradientGPR, PolynomialTrend


@pytest.mark.parametrize("amplitudes", [2.0, [2.0, 0.5], [2.0, 0.5, 0.1]])
def test_trend_is_a_scikit_learn_kernel(amplitudes, queries, differences):
    trend = PolynomialTrend(amplitudes)
    K, gradient = trend(queries, eval_gradient=True)
    assert_allclose(K, np.polyval(np.ravel(amplitudes)[::-1], queries @ queries.T))
    assert_allclose(trend.diag(queries), K.diagonal())
    expected = differences(lambda theta: trend.clone_with_theta(theta)(queries), trend.theta)
    assert_allclose(gradient, expected, atol=1e-8)


def test_changing_the_trend_keeps_the_amplitudes_that_still_apply(queries):
    def fitted(trend):
        gp = GradientGPR(RBF() + PolynomialTrend([2.0, 3.0]), trend=trend, optimizer=None)
        return gp.fit(queries, np.ones(5)).kernel_

    assert fitted(None) == RBF()
    assert_allclose(fitted("constant").k2.amplitudes, [2.0])
    assert_allclose(fitted("quadratic").k2.amplitudes[:-1], [2.0, 3.0])


@pytest.mark.parametrize(
    "kernel",
    [
        DotProduct(),
        Matern(nu=1.5),
        WhiteKernel(),
        PolynomialTrend(),
        RBF() ** 2,
        RBF() + RBF(),
        RBF() * RBF(),
        RBF() * Matern(nu=2.5),
        RBF() + ConstantKernel(),
        RBF() + 2.0 * WhiteKernel(),
        2.0 * (RBF() + WhiteKernel()),
    ],
    ids=str,
)
def test_rejects_unsupported_kernels(kernel, queries):
    with pytest.raises(ValueError, match="Use one of the form"):
        GradientGPR(kernel).fit(queries, np.ones(5))


def test_rejects_the_wrong_number_of_length_scales(queries):
    with pytest.raises(ValueError, match="2 length scales but X has 3"):
        GradientGPR(RBF([1.0, 1.0])).fit(queries, np.ones(5))
