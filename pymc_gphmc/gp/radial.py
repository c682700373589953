"""Stationary kernels and their radial derivatives.

This is the only loop that is compiled, because NumPy's exponential alone takes several times as
long as the whole compiled loop.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import njit

from pymc_gphmc.common.types import Array


def _compile_with_cache(function: Callable[..., Any]) -> Any:
    """Return `function` compiled by Numba, with a cache on disk if a folder can be written to."""
    compiler = partial(njit, function, error_model="numpy", fastmath={"contract"})
    try:
        return compiler(cache=True)
    except RuntimeError:
        return compiler()


_LOG2_E = 1 / math.log(2)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # log(2), in two parts
_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in a double's low bits.
_TAYLOR = tuple(1 / math.factorial(k) for k in range(12, -1, -1))
_NEGLIGIBLE = 200.0  # Cutting off well before underflow keeps slow subnormals out of BLAS.


@njit(fastmath={"contract"})
def decay(x: float) -> float:
    """Return exp(-x) for x >= 0 to about 1e-15, without the libm call that stops vectorisation.

    exp(-x) = 2^k exp(r) with integer k and |r| <= log(2) / 2, where a Taylor series suffices.
    """
    rounded = _ROUNDER - x * _LOG2_E
    k = rounded - _ROUNDER
    r = -x - k * _LN2_HIGH - k * _LN2_LOW
    series = 0.0
    for index in range(len(_TAYLOR)):
        series = series * r + _TAYLOR[index]
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    return 0.0 if x > _NEGLIGIBLE else series * power


def radial(X: Array, centres: Array, precision: Array, matern: Array | bool, n: int) -> Array:
    """Return the kernel and its derivatives f_j = (-d/ds)^j k(x, centre), for j < `n`.

    k is the unit squared-exponential or Matérn 5/2 kernel, as a function of s = sum(precision * (x
    - centre)^2) / 2. `n` is 2 to 4. `X` is (..., B, d), `centres` is (..., N, d) and the result is
    (n, ..., B, N).
    """
    f = np.empty((n, *X.shape[:-1], centres.shape[-2]))
    n_kernels = math.prod(X.shape[:-2])
    _tabulate(
        np.array(X, float, order="C", ndmin=3),
        np.array(centres.mT, float, order="C", ndmin=3, copy=None),
        np.array(precision, float, ndmin=2),
        np.full(n_kernels, matern, bool),
        f.reshape(n, n_kernels, *f.shape[-2:]),
    )
    return f


@_compile_with_cache
def _tabulate(X: Array, centres: Array, precision: Array, matern: Array, f: Array) -> None:
    """Fill `f` with the result of `radial`. The inner loops run over centres, and vectorise."""
    n_kernels, d, n = centres.shape
    for g in range(n_kernels):
        for i in range(X.shape[1]):
            f0 = f[0, g, i]
            for j in range(n):
                f0[j] = 0.0
            for k in range(d):
                coordinate = X[g, i, k]
                weight = precision[g, k] / 2
                row = centres[g, k]
                for j in range(n):
                    f0[j] += weight * (coordinate - row[j]) ** 2
            f1 = f[1, g, i]
            if matern[g]:
                for j in range(n):
                    f0[j] = math.sqrt(10 * f0[j])
            for j in range(n):
                f1[j] = decay(f0[j])
            if not matern[g]:
                for m in range(len(f)):
                    order = f[m, g, i]
                    for j in range(n if m != 1 else 0):
                        order[j] = f1[j]
                continue
            for j in range(n if len(f) > 2 else 0):
                f[2, g, i, j] = 25 / 3 * f1[j]
            # f3 has a pole at zero distance, but only multiplies terms that vanish faster.
            for j in range(n if len(f) > 3 else 0):
                f[3, g, i, j] = 125 / 3 * f1[j] / (f0[j] + 1e-100)
            for j in range(n):
                a, e = f0[j], f1[j]
                f0[j] = (1 + a + a * a * (1 / 3)) * e
                f1[j] = 5 / 3 * (1 + a) * e
