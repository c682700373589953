"""Values and gradients, checked and stacked into one vector per output."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from pymc_gphmc._types import Array
from pymc_gphmc.gp.covariance import Sites


class Observations(NamedTuple):
    """Targets (N, r) and their known noise variances (N,), in the row order of `sites`."""

    sites: Sites
    targets: Array
    noise: Array

    @classmethod
    def stack(
        cls, X: Array, y: Array, gradients: ArrayLike | None, noise: ArrayLike | None, alpha: float
    ) -> Self:
        """Follow each value by its gradient, unless that holds NaN; add `alpha` to all noise."""
        n, d = X.shape
        values, variances = y.reshape(n, -1), alpha + _checked_noise(noise, n)
        if gradients is None:
            return cls(Sites.at(X), values, variances)
        slopes = _checked_gradients(gradients, (*y.shape, d)).reshape(n, -1, d)
        sites = Sites(X, np.count_nonzero(np.isnan(slopes), axis=(1, 2)) == 0)
        blocks = np.concatenate([values[:, None], slopes.swapaxes(1, 2)], axis=1)
        observed = np.arange(1 + d) < sites.sizes[:, None]
        return cls(sites, blocks[observed], np.repeat(variances, sites.sizes))

    def join(self, other: "Observations") -> "Observations":
        """Return these observations followed by `other`."""
        return Observations(
            Sites(*map(np.concatenate, zip(self.sites, other.sites, strict=True))),
            np.concatenate([self.targets, other.targets]),
            np.concatenate([self.noise, other.noise]),
        )


def _checked_gradients(gradients: ArrayLike, shape: tuple[int, ...]) -> Array:
    gradients = np.asarray(gradients, dtype=float)
    if gradients.shape != shape:
        raise ValueError(f"gradients has shape {gradients.shape}, but X and y need {shape}.")
    if np.isinf(gradients).any():
        raise ValueError("gradients contains infinity. Mark a missing gradient with NaN.")
    return gradients


def _checked_noise(noise: ArrayLike | None, n: int) -> Array:
    noise = np.zeros(n) if noise is None else np.asarray(noise, dtype=float)
    if noise.shape != (n,):
        raise ValueError(f"noise has shape {noise.shape}, but X needs {(n,)}: one per point.")
    if (invalid := ~np.isfinite(noise) | (noise < 0)).any():
        raise ValueError(f"noise contains {noise[invalid][0]}; variances must be finite and >= 0.")
    return noise
