"""A Gaussian process's mean and its gradient, cheap enough to call inside leapfrog."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.gp.posterior import Posterior
from pymc_gphmc.gp.radial import compiled, inner, radial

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
            _sum_basis(X, centres, w, matern, m, self.weights, cotangent, mean, gradient)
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


# Below, `centres` is (d, n), `w` is the precision, and the first `m` centres carry slopes.
@compiled
def _sum_basis(
    X: Array,
    centres: Array,
    w: Array,
    matern: bool,
    m: int,
    weights: Array,
    cotangent: Array,
    mean: Array,
    gradient: Array,
) -> None:
    """Write one weighted sum of the basis and, if `cotangent` has rows, its scaled gradient."""
    d, n = centres.shape
    f, basis, coefficients = np.empty((4, n)), np.empty(weights.shape[1]), weights[0]
    for i in range(len(X)):
        x = X[i]
        radial(x, centres, n, w, matern, f)
        _write_basis(x, centres, w, m, f, basis)
        total = 0.0
        for j in range(len(basis)):
            total += coefficients[j] * basis[j]
        mean[i, 0] = total
        if i < len(cotangent):
            _write_gradient(x, centres, w, m, f, coefficients, gradient[i])
            for k in range(d):
                gradient[i, k] *= cotangent[i, 0]


@compiled
def tabulate_basis(
    X: Array, centres: Array, w: Array, matern: bool, m: int, basis: Array, differentiate: bool
) -> Array:
    """Write each point's basis functions to a row of `basis`.

    With `differentiate`, each row arrives holding coefficients for those functions, and the
    gradient of their weighted sum is returned. Sharing one array halves the memory traffic.
    """
    d, n = centres.shape
    f, gradient = np.empty((4, n)), np.empty((len(X), d))
    for i in range(len(X)):
        radial(X[i], centres, n, w, matern, f)
        if differentiate:
            _write_gradient(X[i], centres, w, m, f, basis[i], gradient[i])
        _write_basis(X[i], centres, w, m, f, basis[i])
    return gradient


@inner
def _write_basis(x: Array, centres: Array, w: Array, m: int, f: Array, out: Array) -> None:
    """Write f0 for every centre, f1 w_k (x_k - centre_k) for the first m, and the monomials."""
    d, n = centres.shape
    for j in range(n):
        out[j] = f[0, j]
    for k in range(d):
        slopes, coordinate, weight = out[n + k * m :], x[k], w[k]
        for j in range(m):
            slopes[j] = f[1, j] * weight * (coordinate - centres[k, j])
    _write_monomials(x, out[n + d * m :])
    if not _is_finite(x):
        out[0] = np.nan


@inner
def _write_gradient(
    x: Array, centres: Array, w: Array, m: int, f: Array, coefficients: Array, out: Array
) -> None:
    """Write the gradient of the weighted basis, using f[3] as scratch space."""
    d, n = centres.shape
    pull, start = f[3], 0.0 if _is_finite(x) else np.nan
    for j in range(n):
        pull[j] = coefficients[j] * f[1, j]
    for k in range(d):
        slopes, coordinate, weight, total = coefficients[n + k * m :], x[k], w[k], start
        for j in range(m):
            pull[j] += slopes[j] * f[2, j] * weight * (coordinate - centres[k, j])
            total += slopes[j] * f[1, j]
        out[k] = total
    for k in range(d):
        total = out[k]
        for j in range(n):
            total += pull[j] * (centres[k, j] - x[k])
        out[k] = w[k] * total
    _add_monomial_gradient(x, coefficients[n + d * m :], out)


@inner
def _is_finite(x: Array) -> bool:
    finite = True
    for k in range(len(x)):
        finite &= math.isfinite(x[k])
    return finite


@inner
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


@inner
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
