"""Stationary kernels and their radial derivatives, in loops that vectorise."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from pymc_gphmc._types import Array


def _cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit` with a cache on disk, or without if Numba finds no folder that it may write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:
            return njit(**options)(function)

    return decorate


# Sums may be reordered, but NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
compiled = _cached(**_OPTIONS)
# For loops that allocate nothing, and so can slice arrays without counting references.
inner = njit(**dict[str, Any](_OPTIONS, _nrt=False))

_LOG2_E = 1 / math.log(2)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in a double's low bits.
_TAYLOR = tuple(1 / math.factorial(k) for k in range(12, -1, -1))
_NEGLIGIBLE = 200.0  # Cutting off well before underflow keeps slow subnormals out of BLAS.


# Reassociation would cancel the rounding step.
@_cached(fastmath={"contract"})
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


@inner
def radial(x: Array, centres: Array, n: int, precision: Array, matern: bool, f: Array) -> None:
    """Set f[m, j] = (-d/ds)^m k(x, centres[:, j]) for m < 4 and j < n.

    k is the unit squared-exponential or Matern 5/2 kernel, as a function of
    s = sum(precision * (x - centre)^2) / 2. `centres` has one row per input.
    """
    f0, f1, f2, f3 = f[0], f[1], f[2], f[3]
    for j in range(n):
        f0[j] = 0.0
    for k in range(len(x)):
        coordinate, weight = x[k], precision[k] / 2
        for j in range(n):
            f0[j] += weight * (coordinate - centres[k, j]) ** 2
    if not matern:
        for j in range(n):
            f0[j] = f1[j] = f2[j] = f3[j] = decay(f0[j])
        return
    for j in range(n):
        a = math.sqrt(10 * f0[j])
        e = decay(a)
        f0[j] = (1 + a + a * a * (1 / 3)) * e
        f1[j] = 5 / 3 * (1 + a) * e
        f2[j] = 25 / 3 * e
        # The pole at a = 0 only ever multiplies terms that vanish faster.
        f3[j] = 125 / 3 * e / (a + 1e-100)
