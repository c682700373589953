"""Measure how well the chains of an exact trace mixed."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import arviz as az
import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior

_MIN_DRAWS = 8  # per chain, below which no variable is judged


class Mixing(NamedTuple):
    """A trace's convergence diagnostics, each at its worst over the variables.

    A figure that cannot be computed is NaN.

    Attributes
    ----------
    n_draws : int
        The number of draws in all chains together.
    ess : float
        The smallest bulk or tail effective sample size.
    slowest : str
        The variable with that effective sample size.
    r_hat : float
    acceptance_rate : float
        The mean over the draws, for the step method that accepted least.
    error : float
        The surrogate error at the proposals, in nats, as `spread` estimates it.
    n_divergences : int
    unmoved : sequence of str
        The variables that should have moved, and did not in any chain.
    """

    n_draws: int
    ess: float
    slowest: str
    r_hat: float
    acceptance_rate: float
    error: float
    n_divergences: int
    unmoved: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        draws: Mapping[str, Array],
        stats: Mapping[str, Array],
        q: SurrogatePosterior | None = None,
    ) -> "Mixing":
        """Return the diagnostics of `draws` (chain, draw, ...) and their sample statistics.

        `q`, if given, shows which variables should have moved.
        """
        columns = [
            (name, column)
            for name, values in draws.items()
            for column in np.moveaxis(values.reshape(*values.shape[:2], -1).astype(float), -1, 0)
            if column.shape[1] >= _MIN_DRAWS and np.ptp(column) > 0
        ]
        ess, slowest = min(((_ess(c), name) for name, c in columns), default=(math.nan, ""))
        r_hat = max((float(az.rhat(c)) for _, c in columns if len(c) > 1), default=math.nan)
        rates = stats["acceptance_rate"]
        return cls(
            n_draws=math.prod(rates.shape[:2]),
            ess=ess,
            slowest=slowest,
            r_hat=r_hat,
            acceptance_rate=float(rates.mean(axis=(0, 1)).min()),
            error=spread(stats.get("surrogate_error", np.empty(0))),
            n_divergences=int(np.sum(stats.get("diverging", 0))),
            unmoved=[name for name, values in draws.items() if _is_stuck(name, values, q)],
        )


def _is_stuck(name: str, values: Array, q: SurrogatePosterior | None) -> bool:
    """Return whether a variable never moved, or has an element that moves under q but never did.

    An element may well be constant under the posterior. So may a whole discrete input, as the
    search has tried its other values. These count as stuck only if q often puts them elsewhere.
    """
    is_still = (values == values[:, :1]).all(axis=(0, 1))
    if values.shape[1] < _MIN_DRAWS or not is_still.any():
        return False
    if q is None or (is_still.all() and name not in q.density.factorisation.discrete_inputs):
        return bool(is_still.all())
    expected = q.density.quantities(q.pooled_draws(512, np.random.default_rng(0)))
    is_elsewhere = ~np.isclose(expected.get(name, values[0]), values[0, 0], atol=0)
    return bool(np.any(is_still & (is_elsewhere.mean(axis=0) > 0.05)))


def _ess(column: Array) -> float:
    """Return the smaller of the bulk and the tail effective sample size."""
    bulk = az.ess(column, method="bulk")
    tail = az.ess(column, method="tail", prob=(0.05, 0.95))
    return float(np.fmin(bulk, tail))


def spread(errors: Array) -> float:
    """Return half the width of the central 68% of the finite `errors`, or NaN if there are none.

    This estimates the surrogate error from the chains' proposals, some of which are not draws from
    q but are sent far into the tails on purpose.
    """
    errors = errors[np.isfinite(errors)]
    return float(np.ptp(np.quantile(errors, [0.16, 0.84]))) / 2 if errors.size else math.nan
