"""An upper bound on the emulated log-likelihood, which suppresses modes that a GP invents."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import spread_rows

_MAX_POINTS = 96  # the most points from which distance is measured
_N_PROBES = 256  # random points at which the GP's uncertainty is tested
_MAX_UNCERTAINTY = 5.0  # nats of uncertainty, beyond which a prediction means nothing


@dataclass(frozen=True)
class Ceiling:
    """An upper bound on the log-likelihood, which falls with the distance from known points.

    The bound is `height` within a distance `reach` of any of the `points`, and drops by `fall` nats
    for each further `reach`. The points are the features of runs with high density, and of
    posterior draws at which the GP is confident. Only a prediction that is both high and far from
    all the points meets the ceiling, so real tails, which are low, pass beneath it.
    """

    points: Array  # (n, k)
    height: float
    reach: float
    fall: float

    @classmethod
    def level(cls, n_features: int, height: float) -> "Ceiling":
        """Return a ceiling that has the same `height` everywhere."""
        return cls(np.zeros((1, n_features)), float(height), 1.0, 0.0)

    @classmethod
    def fit(
        cls, features: Array, values: Array, uncertainty: Callable[[Array], Array], radius: float
    ) -> "Ceiling":
        """Return a ceiling a little above the log-likelihoods `values`, around `features` (n, k).

        The reach is about the distance at which the GP's `uncertainty` makes its predictions
        meaningless. That distance is sought within the sphere's `radius` of the features.
        """
        margin = 2 + 2 * float(values.max() - np.quantile(values, 0.9))
        points = features[spread_rows(features, _MAX_POINTS)]
        level = cls(points, float(values.max()) + margin, 1.0, margin + 5)
        rng = np.random.default_rng(0)
        shape = _N_PROBES, features.shape[1]
        scales = np.geomspace(0.02, 1, _N_PROBES)[:, None] * radius / np.sqrt(shape[1])
        probes = rng.choice(features, _N_PROBES) + scales * rng.standard_normal(shape)
        distances = np.linalg.norm(level._offsets(probes), axis=1)
        uncertain_distances = distances[uncertainty(probes) > _MAX_UNCERTAINTY]
        reach = np.quantile(uncertain_distances, 0.1) if uncertain_distances.size else 2 * radius
        # Typical draws must be within reach, however little is known about them yet.
        min_reach = (
            1.2 * np.linalg.norm(level._offsets(rng.standard_normal(shape) / 1.5), axis=1).mean()
        )
        return cls(level.points, level.height, float(max(reach, min_reach)), level.fall)

    def __call__(self, features: Array) -> Array:
        """Return the bound (B,) at `features` (B, k)."""
        distances = np.linalg.norm(self._offsets(features), axis=1)
        return self.height - self.fall * np.fmax(distances / self.reach - 1, 0)

    def gradient(self, features: Array) -> Array:
        """Return the gradient (B, k) of the bound at `features` (B, k)."""
        offsets = self._offsets(features)
        distances = np.linalg.norm(offsets, axis=1, keepdims=True)
        return (
            (distances > self.reach)
            * -self.fall
            / self.reach
            * offsets
            / np.fmax(distances, self.reach)
        )

    def _offsets(self, features: Array) -> Array:
        """Return the vector to each row of `features` from the nearest of the `points`."""
        nearest = np.argmax(features @ self.points.T - self._half_squares, axis=1)
        return features - self.points[nearest]

    @cached_property
    def _half_squares(self) -> Array:
        return np.sum(self.points**2, axis=1) / 2
