"""The surrogate's held-out error, measured by predicting each batch before learning from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.swap import NEGLIGIBLE, surrogate_error

PLANNED_DRAWS = 4000  # the number of draws for which the stopping rule minimises the total cost
POOR_ERROR = 1.0  # the surrogate error, in nats, above which a fit is poor
HOPELESS_ERROR = 3.0  # and above which it may be given up


@dataclass(frozen=True)
class Validation:
    """A comparison of log q with log p on one batch that the emulator had not yet learnt from.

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
        The positions at the `underpredicted_rows`, which guide the next batch.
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
        """Return log p - log q (B,), which is NaN where both densities are zero."""
        return self.actual - self.predicted

    @property
    def error(self) -> float:
        """Return the `surrogate_error` at the plain draws, in nats.

        A chain sticks wherever q is too low, so an underpredicted point in the tails can raise it.
        """
        errors = self.residuals
        is_found = errors > NEGLIGIBLE
        if (error := surrogate_error(errors[self.is_typical])) == np.inf:
            return error
        typical = self.is_typical & is_found
        if self.noise:
            noise_variance_bound = self.noise**2 * (1 + 2 * np.sqrt(2 / typical.sum()))
            return float(np.sqrt(max(error**2 - noise_variance_bound, self.sigma**2)))
        matters = is_found & (self.actual > np.median(self.actual[typical]) - 8)
        return float(max(error, 0.15 * (errors[matters].max() - np.median(errors[typical]))))

    @property
    def acceptance(self) -> float:
        """Return the estimated share of independent draws from q that an exact chain accepts."""
        errors = np.nan_to_num(self.residuals[self.is_typical], nan=-np.inf)
        weights = softmax(errors) if len(errors) else np.zeros(1)
        return float(np.minimum.outer(weights, weights).sum() / len(weights))

    @property
    def extra_calls(self) -> float:
        """Return roughly how many calls beyond the first an effective draw would take.

        A region where q is too high costs few rejections, however large the difference, so `error`
        alone would overstate the cost.
        """
        if (error := self.error) == np.inf or self.noise:
            return error**2  # Noise and error add in variance.
        errors = self.residuals[self.actual > np.median(self.actual) - 8]
        shortfall = np.quantile(errors, 0.99) - np.median(errors)
        return float(np.fmin(error, max(2 * (1 / self.acceptance - 1), 0.2 * shortfall)))

    @property
    def underpredicted_rows(self) -> Array:
        """Return the rows where p is appreciable and far above q, with the worst first."""
        is_found = self.actual > -np.inf
        if not (is_found & self.is_typical).any():
            return np.empty(0, int)
        matters = self.actual > np.median(self.actual[is_found & self.is_typical]) - 8
        errors = np.where(matters, self.residuals, np.nan)
        excess = errors - np.nanmedian(errors)
        return np.argsort(-excess)[: np.sum(excess > POOR_ERROR)]

    def supports(self, gains: Array) -> bool:
        """Return whether this batch explains the `gains` (n,) in log q that came from learning it.

        An accurate surrogate should not rise anywhere by much more than the largest residual. A
        poor surrogate may change by any amount.
        """
        shortfall = np.fmax.reduce(self.residuals, initial=0)
        return self.error > POOR_ERROR or bool(np.mean(gains > shortfall + 3) < 0.02)
