"""Compiled evaluation of the basis functions that `Predictor` describes.

Throughout, `centres` is (d, n), `w` holds the inverse squared length scales, the first `m`
centres carry slopes, and `f` is filled by `radial`.
"""

import math

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.gp.radial import compiled, inner, radial


@compiled
def sum_basis(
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
