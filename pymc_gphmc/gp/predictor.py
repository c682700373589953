"""A Gaussian process's mean and its gradient, cheap enough to call inside leapfrog."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.gp.basis import sum_basis, tabulate_basis
from pymc_gphmc.gp.posterior import Posterior

_NO_COTANGENT = np.empty((0, 1))


@dataclass(frozen=True, eq=False)
class Predictor:
    """A posterior mean, frozen as a weighted sum of basis functions.

    The basis is, in order: the kernel at each centre; its derivative by each coordinate of the
    first `n_slopes` centres, input by input; and the monomials 1, x_a and x_a x_b for b <= a,
    as far as the weights go. Nothing is validated: pass C-contiguous float64 arrays of the
    right shapes. A row of X that is not finite gives NaN.

    Attributes
    ----------
    centres : ndarray of shape (d, n)
    precision : ndarray of shape (d,)
        Inverse squared length scales.
    matern : bool
        Whether the kernel is Matern 5/2 rather than squared-exponential.
    n_slopes : int
        Number of centres with an observed gradient.
    weights : ndarray of shape (r, n_basis)
    """

    centres: Array
    precision: Array
    matern: bool
    n_slopes: int
    weights: Array

    @classmethod
    def from_expansion(cls, centres: Array, weights: Array, length_scale: float) -> Self:
        """Represent sum_j weights[j] exp(-|x - centres[j]|^2 / (2 length_scale^2)).

        `centres` has shape (n, d) and `weights` shape (n, r).
        """
        columns = np.array(np.transpose(centres), dtype=float, order="C")
        precision = np.full(len(columns), float(length_scale) ** -2)
        return cls(columns, precision, False, 0, weights.T.copy())

    @classmethod
    def from_posterior(cls, posterior: Posterior) -> Self:
        """Freeze a posterior's mean, with its trend reduced to polynomial coefficients."""
        prior, sites = posterior.prior, posterior.data.sites
        order = np.argsort(~sites.has_gradient, kind="stable")
        X, rows, n_slopes = sites.X[order], sites.offsets[order], int(sites.has_gradient.sum())
        values = posterior.alpha[rows]
        slopes = posterior.alpha[rows[:n_slopes] + 1 + np.arange(X.shape[1])[:, None]]
        stationary = prior.constant_value * np.vstack([values, *slopes])
        moments = _moments(X, values, slopes)
        trend = [a * moment for a, moment in zip(prior.amplitudes, moments, strict=False)]
        weights = np.vstack([stationary, *trend])
        return cls(X.T.copy(), prior.precision, prior.matern, n_slopes, weights.T.copy())

    def mean(self, X: Array) -> Array:
        """Return the mean (B, r) at X (B, d)."""
        if len(self.weights) == 1:
            return self.mean_and_gradient(X, _NO_COTANGENT)[0]
        basis = np.empty((len(X), self.weights.shape[1]))
        tabulate_basis(X, self.centres, self.precision, self.matern, self.n_slopes, basis, False)
        return basis @ self.weights.T

    def mean_and_gradient(self, X: Array, cotangent: Array) -> tuple[Array, Array]:
        """Return the mean (B, r) and the gradient (B, d) of sum(cotangent * mean) by X (B, d)."""
        centres, w, matern, m = self.centres, self.precision, self.matern, self.n_slopes
        if len(self.weights) == 1:
            # For one output, matrix products would cost more to call than to compute.
            mean, gradient = np.empty((len(X), 1)), np.empty(X.shape)
            sum_basis(X, centres, w, matern, m, self.weights, cotangent, mean, gradient)
            return mean, gradient
        basis = cotangent @ self.weights
        gradient = tabulate_basis(X, centres, w, matern, m, basis, True)
        return basis @ self.weights.T, gradient


def _moments(X: Array, values: Array, slopes: Array) -> tuple[Array, Array, Array]:
    """Return the monomials' coefficients in the weighted sums of 1, x.y and (x.y)^2.

    `values` (n, r) weights those terms at y = X, and `slopes` (d, m, r) their gradients by y.
    """
    n_slopes = slopes.shape[1]
    quadratic = []
    for a in range(X.shape[1]):
        coefficients = 2 * (X[:, : a + 1] * X[:, [a]]).T @ values
        coefficients += 2 * (
            X[:n_slopes, : a + 1].T @ slopes[a] + X[:n_slopes, a] @ slopes[: a + 1]
        )
        coefficients[a] /= 2
        quadratic.append(coefficients)
    return values.sum(axis=0), X.T @ values + slopes.sum(axis=1), np.vstack(quadratic)
