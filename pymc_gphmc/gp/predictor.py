"""A Gaussian process's mean and its gradient, cheap enough to call inside leapfrog."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.gp.posterior import Posterior
from pymc_gphmc.gp.radial import compiled, radial


@dataclass(frozen=True, eq=False)
class Predictor:
    """A posterior mean, frozen as a weighted sum of basis functions.

    The basis is, in order: the kernel at each centre; its derivative by each coordinate of the
    first `n_slopes` centres, input by input; and the monomials 1, x_a and x_a x_b for b <= a,
    as far as the weights go. Nothing is validated: pass C-contiguous float64 arrays.
    A row of X that is not finite gives NaN.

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
    def from_expansion(
        cls, centres: Array, weights: Array, length_scale: float, constant: float
    ) -> Self:
        """Represent constant + sum_j weights[j] exp(-|x - centres[j]|^2 / (2 length_scale^2)).

        `centres` has shape (n, d) and `weights` shape (n,).
        """
        columns = np.array(np.transpose(centres), dtype=float, order="C")
        precision = np.full(len(columns), float(length_scale) ** -2)
        return cls(columns, precision, False, 0, np.append(weights, constant).astype(float)[None])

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
        basis = np.empty((len(X), self.weights.shape[1]))
        _evaluate(X, self.centres, self.precision, self.matern, self.n_slopes, False, basis)
        return basis.dot(self.weights.T)

    def mean_and_gradient(self, X: Array, cotangent: Array) -> tuple[Array, Array]:
        """Return the mean (B, r) and the gradient (B, d) of sum(cotangent * mean) by X (B, d)."""
        basis = cotangent.dot(self.weights)
        gradient = _evaluate(
            X, self.centres, self.precision, self.matern, self.n_slopes, True, basis
        )
        return basis.dot(self.weights.T), gradient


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


@compiled
def _evaluate(
    X: Array, centres: Array, w: Array, matern: bool, m: int, differentiate: bool, basis: Array
) -> Array:
    """Write each point's basis functions to `basis`.

    With `differentiate`, `basis` arrives holding coefficients for those functions, and the
    gradient of their weighted sum is returned. Sharing one array halves the memory traffic.
    """
    d, n = centres.shape
    f, gradient = np.empty((4, n)), np.empty((len(X), d))
    for i in range(len(X)):
        x, kernels, monomials = X[i], basis[i, : n + m * d], basis[i, n + m * d :]
        radial(x, centres, n, w, matern, f)
        if differentiate:
            _kernel_gradient(x, centres, w, m, f, kernels, gradient[i])
            _add_monomial_gradient(x, monomials, gradient[i])
        _write_kernels(x, centres, w, m, f, kernels)
        _write_monomials(x, monomials)
        for k in range(d):
            if not math.isfinite(x[k]):
                basis[i, 0] = np.nan
                for a in range(d):
                    gradient[i, a] = np.nan
    return gradient


@compiled
def _write_kernels(x: Array, centres: Array, w: Array, m: int, f: Array, out: Array) -> None:
    """Write f0 for every centre, then f1 w_k (x_k - centre_k) for the first m."""
    d, n = centres.shape
    for j in range(n):
        out[j] = f[0, j]
    for k in range(d if m else 0):
        slopes = out[n + k * m :]
        for j in range(m):
            slopes[j] = f[1, j] * w[k] * (x[k] - centres[k, j])


@compiled
def _kernel_gradient(
    x: Array, centres: Array, w: Array, m: int, f: Array, coefficients: Array, out: Array
) -> None:
    """Write the gradient of the weighted kernel functions, using f[3] as scratch space."""
    d, n = centres.shape
    pull = f[3]
    for j in range(n):
        pull[j] = coefficients[j] * f[1, j]
    for k in range(d):
        slopes, total = coefficients[n + k * m :], 0.0
        for j in range(m):
            pull[j] += slopes[j] * f[2, j] * w[k] * (x[k] - centres[k, j])
            total += slopes[j] * f[1, j]
        out[k] = total
    for k in range(d):
        total = out[k]
        for j in range(n):
            total += pull[j] * (centres[k, j] - x[k])
        out[k] = w[k] * total


@compiled
def _write_monomials(x: Array, out: Array) -> None:
    """Write 1, x_a and x_a x_b, as far as `out` goes."""
    d = len(x)
    if len(out):
        out[0] = 1.0
    for a in range(d if len(out) > 1 else 0):
        out[1 + a] = x[a]
    for a in range(d if len(out) > 1 + d else 0):
        products = out[1 + d + a * (a + 1) // 2 :]
        for b in range(a + 1):
            products[b] = x[a] * x[b]


@compiled
def _add_monomial_gradient(x: Array, coefficients: Array, out: Array) -> None:
    """Add the gradient of the weighted monomials."""
    d = len(x)
    for a in range(d if len(coefficients) > 1 else 0):
        out[a] += coefficients[1 + a]
    for a in range(d if len(coefficients) > 1 + d else 0):
        products, total = coefficients[1 + d + a * (a + 1) // 2 :], 0.0
        for b in range(a + 1):
            total += products[b] * x[b]
            out[b] += products[b] * x[a]
        out[a] += total
