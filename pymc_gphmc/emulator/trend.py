"""A polynomial in all the features, as the prior mean of a Gaussian process."""

from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array


class Trend(NamedTuple):
    """A linear function with `slopes` (k, r), plus a `hessian` (k, k) if given for one output."""

    slopes: Array
    hessian: Array | None = None

    def __call__(self, features: Array) -> Array:
        """Return the components (B, r) at `features` (B, k)."""
        if self.hessian is None:
            return features @ self.slopes
        slopes = self.slopes.T + features @ self.hessian / 2
        return np.sum(features * slopes, axis=1, keepdims=True)

    def pullback(self, features: Array, by_components: Array) -> Array:
        """Return the gradients by the features (B, k), given those by the components (B, r)."""
        slope = by_components @ self.slopes.T
        return slope if self.hessian is None else slope + by_components * (features @ self.hessian)
