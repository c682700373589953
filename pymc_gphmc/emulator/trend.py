"""A polynomial in all the features, as the prior mean of a Gaussian process."""

from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array


class Trend(NamedTuple):
    """Linear, with `slopes` (k, r). A single output may also have a `hessian` (k, k)."""

    slopes: Array
    hessian: Array | None = None

    def __call__(self, features: Array) -> Array:
        """The output components (B, r) at `features` (B, k)."""
        if self.hessian is None:
            return features @ self.slopes
        slopes = self.slopes.T + features @ self.hessian / 2
        return np.sum(features * slopes, axis=1, keepdims=True)

    def pullback(self, features: Array, by_components: Array) -> Array:
        slope = by_components @ self.slopes.T
        return slope if self.hessian is None else slope + by_components * (features @ self.hessian)
