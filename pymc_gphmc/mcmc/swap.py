"""The Metropolis test by which a chain on p swaps positions with a walker on q."""

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.target import acceptance_probability


@np.errstate(invalid="ignore")
def swap_rate(own_error: Array | float, error: Array | float) -> Array:
    """Return the probability of accepting a swap between the chain at x and a walker at y.

    `own_error` and `error` are log p - log q at x and at y. The swap leaves p(x) q(y) invariant, as
    in parallel tempering with q as the tempered density (Fielding, Nott and Liong 2011).
    """
    return acceptance_probability(np.subtract(error, own_error))


def swap_efficiency(own_errors: Array, errors: Array) -> float:
    """Return the reciprocal of the mean number of offers that a chain waits for a swap.

    `own_errors` and `errors` are log p - log q at the chain's draws and at walkers. Unlike the
    acceptance rate, the result is low if there is any place where the chain sticks.
    """
    rates = swap_rate(own_errors[:, None], errors).mean(axis=1)
    return float(1 / np.mean(1 / (rates + 1e-300)))
