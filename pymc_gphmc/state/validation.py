"""The surrogate's honest error: its predictions, each made before its call."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from pymc_gphmc.common.types import Array

PLANNED_DRAWS = 4000
POOR_ERROR = 1.0


@dataclass(frozen=True)
class Validation:
    """One batch of calls, each predicted before the surrogate had seen it.

    Attributes
    ----------
    n_calls : int
        Calls made before this batch.
    predicted, actual : ndarray of shape (B,)
        The surrogate's log density, and the true one.
    is_typical : ndarray of shape (B,)
        True for plain draws from the surrogate, False for points sought out in its tails.
    noise, sigma : float
        For a stochastic simulator, the standard deviations that the surrogate gave to a call's
        noise and to its own error. A batch cannot measure an error that is less than the noise.
    underpredicted : sequence of ndarray
        The positions that were `underpredicted_rows`, which guide the next batch.
    """

    n_calls: int
    predicted: Array
    actual: Array
    is_typical: Array
    noise: float = 0.0
    sigma: float = 0.0
    underpredicted: Sequence[Array] = ()

    @property
    @np.errstate(invalid="ignore")
    def residuals(self) -> Array:
        """log p - log q, which is NaN where neither has any density."""
        return self.actual - self.predicted

    @property
    def error(self) -> float:
        """About the standard deviation of log p - log q over the posterior, in nats.

        A chain sticks wherever the surrogate is too low, so such a place in the tails counts
        too, and so does the share of proposals that would find no density at all.
        """
        errors = self.residuals
        is_lost = ~(errors > -20)
        typical = errors[self.is_typical & ~is_lost]
        if len(typical) < 2:
            return np.inf
        spread = np.sqrt(np.mean(typical**2)) if len(typical) < 5 else typical.std(ddof=1)
        if self.noise:
            chance = self.noise**2 * (1 + 2 * np.sqrt(2 / len(typical)))
            return float(np.sqrt(max(spread**2 - chance, self.sigma**2)))
        matters = self.actual > np.median(self.actual[self.is_typical & ~is_lost]) - 8
        shortfall = errors[matters & ~is_lost].max() - np.median(typical)
        return float(max(spread, 0.15 * shortfall) + 1.5 * is_lost[self.is_typical].mean())

    @property
    def acceptance(self) -> float:
        """The share of independent proposals that an exact chain would accept."""
        errors = np.nan_to_num(self.residuals[self.is_typical], nan=-np.inf)
        weights = softmax(errors) if len(errors) else np.zeros(1)
        return float(np.minimum.outer(weights, weights).sum() / len(weights))

    @property
    def extra_calls(self) -> float:
        """About how many more calls than one an effective draw would take.

        Rejections cost little where q is too high, however far, which `error` overstates.
        """
        if (error := self.error) == np.inf or self.noise:
            return error**2  # Noise and error add in variance.
        errors = self.residuals[self.actual > np.median(self.actual) - 8]
        shortfall = np.quantile(errors, 0.99) - np.median(errors)
        return float(np.fmin(error, max(2 * (1 / self.acceptance - 1), 0.2 * shortfall)))

    @property
    def peak_excess(self) -> float:
        """How far the best call lies above the best prediction."""
        return float(self.actual.max() - self.predicted.max())

    @property
    def underpredicted_rows(self) -> Array:
        """The rows that have real density, and far more than was predicted; the worst first."""
        is_found = self.actual > -np.inf
        if not (is_found & self.is_typical).any():
            return np.empty(0, int)
        matters = self.actual > np.median(self.actual[is_found & self.is_typical]) - 8
        errors = np.where(matters, self.residuals, np.nan)
        excess = errors - np.nanmedian(errors)
        return np.argsort(-excess)[: np.sum(excess > POOR_ERROR)]

    def supports(self, gains: Array) -> bool:
        """Whether this batch can explain the `gains` (n,) in log density from learning it.

        A good surrogate should rise nowhere by much more than the calls were above it.
        """
        shortfall = np.fmax.reduce(self.residuals, initial=0)
        return self.error > POOR_ERROR or bool(np.mean(gains > shortfall + 3) < 0.02)
