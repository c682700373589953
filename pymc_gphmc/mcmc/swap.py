"""The test on the true density that lets a chain trade places with a walker on the surrogate."""

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.target import acceptance_probability


@np.errstate(invalid="ignore")
def swap_rate(own_error: Array | float, error: Array | float) -> Array:
    """The chance of a swap, from log p - log q at the chain's point x and at the walker's y.

    It keeps p(x) q(y), as in tempering with q for the hot chain (Fielding, Nott and Liong 2011).
    """
    return acceptance_probability(np.subtract(error, own_error))


def swap_efficiency(own_errors: Array, errors: Array) -> float:
    """One over the mean wait for a swap, from the errors at a chain's draws and at walkers.

    Unlike the acceptance rate, it is low if there is any place where the chain sticks.
    """
    rates = swap_rate(own_errors[:, None], errors).mean(axis=1)
    return float(1 / np.mean(1 / (rates + 1e-300)))
