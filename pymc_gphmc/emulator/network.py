"""A small neural network, whose hidden units are a learnt basis for a GP's trend.

On a log scale, the outputs of a rate model are sums of soft hinges along oblique directions. A
stationary kernel needs very many runs to learn those, and a network needs few (Snoek et al. 2015).
"""

from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.trend import Linearised


class Basis(NamedTuple):
    """The basis functions (p, B) at B rows: 1, the inputs, and the units of two hidden layers.

    Each layer reads all the functions before it, through the soft hinge (a + sqrt(a^2 + 1)) / 2.
    `slopes` holds the hinges' derivatives, for each layer.
    """

    values: Array
    slopes: list[Array]
    layers: list[Array]

    @classmethod
    def at(cls, X: Array, layers: list[Array]) -> Self:
        """Return the basis at `X` (B, k), for hidden `layers` that have a row for each unit."""
        values = np.empty((sum(layers[-1].shape), len(X)), X.dtype)
        values[0] = 1
        values[1 : 1 + X.shape[1]] = X.T
        slopes = []
        for weights in layers:
            n_units, n_read = weights.shape
            sums = weights @ values[:n_read]
            roots = np.sqrt(sums**2 + 1)
            values[n_read : n_read + n_units] = hinges = (sums + roots) / 2
            slopes.append(hinges / roots)
        return cls(values, slopes, layers)

    def pullback(self, by_values: Array) -> tuple[Array, list[Array]]:
        """Return the gradients by the inputs (B, k), and by each layer's sums (units, B).

        `by_values` (p, B) is the gradient by the basis functions, and is overwritten.
        """
        by_sums: list[Array] = []
        for weights, slopes in zip(self.layers[::-1], self.slopes[::-1], strict=True):
            by_sums.insert(0, by_values[weights.shape[1] :] * slopes)
            by_values = by_values[: weights.shape[1]]
            by_values += weights.T @ by_sums[0]
        return by_values[1:].T, by_sums


class Network(NamedTuple):
    """A trend that maps features (B, k) to components (B, r), through a learnt `Basis`.

    Attributes
    ----------
    layers : list of ndarray
        The weights of the hidden layers.
    coefficients : ndarray of shape (r, p)
        Each component's coefficients in the basis.
    squares : ndarray of shape (j, p)
        For a log-likelihood, the coefficients of j residuals. Half their sum of squares is
        subtracted from the only component. For predictions, j is zero.
    spread : ndarray of shape (p, p)
        A square root of the coefficients' covariance, scaled so that errors are in nats.
    """

    layers: list[Array]
    coefficients: Array
    squares: Array
    spread: Array

    def __call__(self, features: Array) -> Linearised:
        """Return the components (B, r) at `features` (B, k), and their pullback."""
        basis = Basis.at(features, self.layers)
        residuals = self.squares @ basis.values

        def pullback(by_components: Array) -> Array:
            by_values = self.coefficients.T @ by_components.T
            if len(residuals):
                by_values -= self.squares.T @ (residuals * by_components.T)
            return basis.pullback(by_values)[0]

        return (self.coefficients @ basis.values - np.sum(residuals**2, axis=0) / 2).T, pullback

    def errors(self, features: Array) -> Array:
        """Return a square root (B, p) of the covariance of the log-likelihood's errors."""
        return (self.spread @ Basis.at(features, self.layers).values).T
