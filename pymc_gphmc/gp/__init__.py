"""Gaussian-process regression with derivatives, on top of scikit-learn."""

from pymc_gphmc.gp.kernels import PolynomialTrend
from pymc_gphmc.gp.predictor import Predictor
from pymc_gphmc.gp.regressor import GradientGPR

__all__ = ["GradientGPR", "PolynomialTrend", "Predictor"]
