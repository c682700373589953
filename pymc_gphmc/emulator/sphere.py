"""The sphere of features outside which heavy tails replace an expert's GP.

Beyond the sphere, a prediction is held at its value on the sphere, and the density falls as a power
of the distance. A GP would invent modes far from its runs, and a steep wall would hide real tails.
"""

from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array


class Projection(NamedTuple):
    """Features (..., k) that have been projected onto the sphere if they lay outside it.

    `overshoot` (..., 1) is the factor by which each row was shrunk, and is 1 inside the sphere.
    """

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
        """Return the power of the distance by which the density falls outside the sphere.

        The power is high enough that little mass is left outside, even under a flat prior.
        """
        return 2 * self.features.shape[-1] + 2

    @property
    def log_penalty(self) -> Array:
        """Return the term that lowers the log density outside the sphere, and is zero inside."""
        return -self.power * np.log(self.overshoot[..., 0])

    def pullback(self, slope: Array) -> Array:
        """Return the gradient of f + `log_penalty` with respect to the unprojected features.

        `slope` is the gradient of a function f with respect to the projected features.
        """
        features, overshoot, radius = self
        if overshoot.max() == 1:
            return slope
        radial = np.sum(slope * features, axis=-1, keepdims=True) + self.power
        return (slope - (overshoot > 1) * radial * features / radius**2) / overshoot
