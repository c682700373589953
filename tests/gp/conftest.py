"""A small regression problem, in every combination of kernel, outputs and observations."""

from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel

from pymc_gphmc.gp import GradientGPR

KERNELS = {
    "rbf": 1.7 * RBF([0.9, 1.6, 2.3]) + WhiteKernel(0.01),
    "matern": 1.7 * Matern([0.9, 1.6, 2.3], nu=2.5) + WhiteKernel(0.01),
}


@dataclass
class Problem:
    X: np.ndarray
    y: np.ndarray
    gradients: np.ndarray | None
    noise: np.ndarray

    def rows(self, index=slice(None)):
        """Return the arguments of `fit` for some of the points."""
        return [None if array is None else array[index] for array in vars(self).values()]


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]


@pytest.fixture(params=[(), (2,)], ids=["one output", "two outputs"])
def outputs(request):
    return request.param


@pytest.fixture(params=["no gradients", "some gradients", "all gradients"])
def problem(request, outputs):
    rng = np.random.default_rng(0)
    X, directions = rng.normal(size=(14, 3)), rng.normal(size=(*outputs, 3))
    phase = X @ directions.T
    gradients = np.cos(phase)[..., None] * directions
    if request.param == "some gradients":
        gradients[::3] = np.nan
    observed = None if request.param == "no gradients" else gradients
    return Problem(X, np.sin(phase), observed, rng.uniform(0, 0.02, len(X)))


@pytest.fixture
def gp(kernel, problem):
    return GradientGPR(kernel, optimizer=None).fit(*problem.rows())


@pytest.fixture
def queries():
    return np.random.default_rng(1).normal(size=(5, 3))


@pytest.fixture
def differences():
    """Central differences by the last axis of x, which becomes the last axis of the result."""

    def differentiate(function, x, step=1e-5):
        shifts = step * np.eye(x.shape[-1])
        return np.stack([function(x + h) - function(x - h) for h in shifts], axis=-1) / (2 * step)

    return differentiate
