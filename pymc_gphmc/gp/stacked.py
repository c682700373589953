"""The means of many Gaussian processes in equally many inputs, in one compiled loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.gp.predictor import Predictor, tabulate_basis
from pymc_gphmc.gp.radial import compiled


def padded(arrays: Sequence[Array]) -> Array:
    """Stack arrays of different shapes, with zeros after the ends of the smaller."""
    stack = np.zeros((len(arrays), *np.max([each.shape for each in arrays], axis=0)))
    for layer, each in zip(stack, arrays, strict=True):
        layer[tuple(map(slice, each.shape))] = each
    return stack


@dataclass(frozen=True)
class StackedPredictor:
    """The fields of K `Predictor`s without gradient data, along a first axis."""

    centres: Array
    precision: Array
    matern: Array
    weights: Array

    @classmethod
    def of(cls, predictors: Sequence[Predictor]) -> "StackedPredictor":
        parts = [np.hsplit(each.weights, [each.centres.shape[1]]) for each in predictors]
        return cls(
            padded([each.centres for each in predictors]),
            np.array([each.precision for each in predictors]),
            np.array([each.matern for each in predictors]),
            np.concatenate([padded(part) for part in zip(*parts, strict=True)], axis=2),
        )

    def mean(self, X: Array) -> Array:
        """The means (K, B, r) at X (K, B, d)."""
        basis = np.empty((*X.shape[:2], self.weights.shape[2]))
        _tabulate_all(
            np.ascontiguousarray(X), self.centres, self.precision, self.matern, basis, False
        )
        return basis @ self.weights.mT

    def gradient(self, X: Array, cotangent: Array) -> Array:
        """The gradient (K, B, d) of sum(cotangent * mean)."""
        X, basis = np.ascontiguousarray(X), np.ascontiguousarray(cotangent @ self.weights)
        return _tabulate_all(X, self.centres, self.precision, self.matern, basis, True)


@compiled
def _tabulate_all(
    X: Array, centres: Array, w: Array, matern: Array, basis: Array, differentiate: bool
) -> Array:
    gradient = np.empty(X.shape)
    for k in range(len(X)):
        gradient[k] = tabulate_basis(X[k], centres[k], w[k], matern[k], 0, basis[k], differentiate)
    return gradient
