"""Beyond a radius, a prediction is held at its value on that sphere, and trust falls as a power.

A regression invents modes far from its data, and a steep wall would hide real tails.
"""

from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array


class Projection(NamedTuple):
    """Features (..., k) within the sphere, and the factor (..., 1) by which each was shrunk."""

    features: Array
    overshoot: Array
    radius: Array | float

    @classmethod
    def of(cls, features: Array, radius: Array | float) -> Self:
        distance = np.sqrt(np.einsum("...k,...k->...", features, features))[..., None]
        overshoot = np.fmax(distance / radius, 1.0)
        return cls(features / overshoot, overshoot, radius)

    @property
    def power(self) -> int:
        """High enough that little mass is left outside, even under a flat prior."""
        return 2 * self.features.shape[-1] + 2

    @property
    def log_penalty(self) -> Array:
        return -self.power * np.log(self.overshoot[..., 0])

    def pullback(self, slope: Array) -> Array:
        """The gradient of f + `log_penalty` by the features as they were, given the `slope` of f."""
        features, overshoot, radius = self
        if overshoot.max() == 1:
            return slope
        radial = np.sum(slope * features, axis=-1, keepdims=True) + self.power
        return (slope - (overshoot > 1) * radial * features / radius**2) / overshoot
