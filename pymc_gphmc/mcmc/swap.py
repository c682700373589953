"""The Metropolis test by which a chain on p swaps positions with a walker on q."""

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.target import acceptance_probability

NEGLIGIBLE = -20.0  # log p - log q, under which p is taken for zero
_REJECTED = 5.0


@np.errstate(invalid="ignore")
def swap_rate(own_error: Array | float, error: Array | float) -> Array:
    """Return the probability of accepting a swap between the chain at x and a walker at y.

    `own_error` and `error` are log p - log q at x and at y. The swap leaves p(x) q(y) invariant, as
    in parallel tempering with q as the tempered density (Fielding, Nott and Liong 2011).
    """
    return acceptance_probability(np.subtract(error, own_error))


def surrogate_error(errors: Array) -> float:
    """Return the surrogate error, in nats, given `errors` = log p - log q at draws from q.

    It is their standard deviation, with two amendments for draws at which q is far too high. Such a
    draw is simply rejected, so it counts as at most `_REJECTED` nats under the median. And draws at
    which p is zero or negligible only add a multiple of their share. The error is infinite if fewer
    than two other draws are left.
    """
    is_negligible = ~(errors > NEGLIGIBLE)
    rest = errors[~is_negligible]
    if len(rest) < 2:
        return np.inf
    rest = np.maximum(rest, np.median(rest) - _REJECTED)
    spread = np.sqrt(np.mean(rest**2)) if len(rest) < 5 else rest.std(ddof=1)
    return float(spread + 1.5 * is_negligible.mean())


def swap_efficiency(own_errors: Array, errors: Array) -> float:
    """Return the reciprocal of the mean number of offers that a chain waits for a swap.

    `own_errors` and `errors` are log p - log q at the chain's draws and at walkers. Unlike the
    acceptance rate, the result is low if there is any place where the chain sticks.
    """
    rates = swap_rate(own_errors[:, None], errors).mean(axis=1)
    return float(1 / np.mean(1 / (rates + 1e-300)))
