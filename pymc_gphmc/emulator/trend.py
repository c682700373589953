"""A polynomial in all the features, as the prior mean of a Gaussian process."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array

Linearised = tuple[Array, Callable[[Array], Array]]
"""Components (B, r), and the map from gradients by them to gradients by the features (B, k)."""


class Polynomial(NamedTuple):
    """A linear function with `slopes` (k, r), plus a `hessian` (k, k) if given for one output."""

    slopes: Array
    hessian: Array | None = None

    def __call__(self, features: Array) -> Linearised:
        """Return the components (B, r) at `features` (B, k), and their pullback."""
        if self.hessian is None:
            return features @ self.slopes, lambda by_components: by_components @ self.slopes.T
        bend = features @ self.hessian
        components = np.sum(features * (self.slopes.T + bend / 2), axis=1, keepdims=True)
        return components, lambda by_components: by_components * (self.slopes.T + bend)
