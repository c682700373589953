"""Gaussian-process regression with derivatives, on top of scikit-learn.

Read `regressor.py` first: its `GradientGPR` is the estimator, and `posterior.py` holds the linear
algebra. A `Predictor` is a fitted mean in a form that is fast enough for leapfrog steps.

An *observation* is one value, or one entry of a gradient. A *location* is a point together with
what is observed there: the value, and perhaps the gradient. The *trend* is the polynomial part of
the kernel. `theta` holds the logarithms of the free hyperparameters, as in scikit-learn.

Shapes use n for training points, g for those with a gradient, N for observations, B for query
points, d for the GP's inputs and r for its outputs.
"""

from pymc_gphmc.gp.kernels import PolynomialTrend
from pymc_gphmc.gp.predictor import Predictor
from pymc_gphmc.gp.regressor import GradientGPR

__all__ = ["GradientGPR", "PolynomialTrend", "Predictor"]
