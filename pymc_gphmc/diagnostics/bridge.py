"""Estimate the ratio of two normalising constants by bridge sampling."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from pymc_gphmc.common.types import Array


def log_bridge(at_first: Array, at_second: Array) -> tuple[float, float]:
    """Return log(Z1 / Z2) and its standard error, by the optimal bridge (Meng and Wong 1996).

    Z1 and Z2 are the integrals of two densities f1 and f2. The arguments are log(f1 / f2) at draws
    from f1 and from f2, each in the order drawn.
    """
    at_first, at_second = (np.clip(v, -1e12, 1e12) for v in (at_first, at_second))
    odds = np.log(len(at_first) / len(at_second))

    def misassigned(log_ratio: float) -> tuple[Array, Array]:
        return expit(log_ratio - at_first - odds), expit(at_second - log_ratio + odds)

    def imbalance(log_ratio: float) -> float:
        first, second = misassigned(log_ratio)
        return first.sum() - second.sum()

    centre = np.median(at_first)
    log_ratio = brentq(imbalance, centre - 1e4, centre + 1e4)
    return log_ratio, math.hypot(*map(_relative_error, misassigned(log_ratio)))


def _relative_error(terms: Array) -> float:
    """Return the mean's relative standard error, by batch means, as draws may be correlated."""
    means = np.array([batch.mean() for batch in np.array_split(terms, 50)])
    return means.std(ddof=1) / np.sqrt(len(means)) / means.mean()
