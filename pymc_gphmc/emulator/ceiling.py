"""A bound on the emulated likelihood, against the modes that a regression invents."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import spread_rows

_MAX_POINTS = 96
_N_PROBES = 256
_WILD = 5.0  # nats of uncertainty, beyond which a prediction means nothing


@dataclass(frozen=True)
class Ceiling:
    """Level at `height` within `reach` of an anchor, then lower by `fall` for each further reach.

    The anchors are calls that had real density. Only a prediction that is both high and far from
    all of them meets the ceiling, so real tails, which are low, pass beneath it.
    """

    points: Array  # (n, k)
    height: float
    reach: float
    fall: float

    @classmethod
    def level(cls, n_features: int, height: float) -> "Ceiling":
        return cls(np.zeros((1, n_features)), float(height), 1.0, 0.0)

    @classmethod
    def fit(
        cls, features: Array, values: Array, uncertainty: Callable[[Array], Array], radius: float
    ) -> "Ceiling":
        """Bound the `values` (n,) seen at `features` (n, k), out to where `uncertainty` is wild."""
        margin = 2 + 2 * float(values.max() - np.quantile(values, 0.9))
        points = features[spread_rows(features, _MAX_POINTS)]
        level = cls(points, float(values.max()) + margin, 1.0, margin + 5)
        rng = np.random.default_rng(0)
        shape = _N_PROBES, features.shape[1]
        scales = np.geomspace(0.02, 1, _N_PROBES)[:, None] * radius / np.sqrt(shape[1])
        probes = rng.choice(features, _N_PROBES) + scales * rng.standard_normal(shape)
        gaps = np.linalg.norm(level._offsets(probes), axis=1)
        wild = gaps[uncertainty(probes) > _WILD]
        reach = np.quantile(wild, 0.1) if wild.size else 2 * radius
        # Typical draws must be within reach, however little is known about them yet.
        least = (
            1.2 * np.linalg.norm(level._offsets(rng.standard_normal(shape) / 1.5), axis=1).mean()
        )
        return cls(level.points, level.height, float(max(reach, least)), level.fall)

    def __call__(self, features: Array) -> Array:
        """The bound (B,) at `features` (B, k)."""
        gaps = np.linalg.norm(self._offsets(features), axis=1)
        return self.height - self.fall * np.fmax(gaps / self.reach - 1, 0)

    def gradient(self, features: Array) -> Array:
        offsets = self._offsets(features)
        gaps = np.linalg.norm(offsets, axis=1, keepdims=True)
        return (gaps > self.reach) * -self.fall / self.reach * offsets / np.fmax(gaps, self.reach)

    def _offsets(self, features: Array) -> Array:
        """From the nearest anchor to each row."""
        nearest = np.argmax(features @ self.points.T - self._half_squares, axis=1)
        return features - self.points[nearest]

    @cached_property
    def _half_squares(self) -> Array:
        return np.sum(self.points**2, axis=1) / 2
