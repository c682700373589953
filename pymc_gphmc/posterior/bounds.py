"""Soft bounds that keep the surrogate density proper."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.target import State

_STIFFNESS = 100.0  # nats for an excluded category, or for sqrt(2) half-widths past the bounds


class SoftBounds(NamedTuple):
    """A quadratic penalty on log q, far outside a box that holds the draws and the good runs.

    The emulator's own tails are heavy in its inputs, and a transform or a flat prior can make them
    improper. None of PyMC's transforms grows fast enough to outweigh this penalty.

    One category tells nothing of its neighbours, so the penalty also excludes every category that
    no such draw or run has. `categories` (n, 2) lists the allowed ones, each by its coordinate and
    its value.
    """

    centre: Array
    half_width: Array
    categories: Array

    @classmethod
    def around(
        cls, draws: Sequence[State], positions: Array, logp: Array, categorical: Array
    ) -> "SoftBounds":
        """Return bounds around the bulk of `draws`, and the `positions` whose `logp` is high."""
        good = positions[logp > logp.max() - positions.shape[1] - 10]
        bulks = [np.quantile(each.position, [0.01, 0.99], axis=0) for each in draws]
        points = np.concatenate([good, *bulks])
        width = np.ptp(points, axis=0)
        visited = np.rint(np.concatenate([good, *(each.position for each in draws)]))
        pairs = [
            (i, value) for i in np.flatnonzero(categorical) for value in np.unique(visited[:, i])
        ]
        centre = (points.max(axis=0) + points.min(axis=0)) / 2
        return cls(
            centre, 3 * np.where(width > 0, width, np.inf), np.reshape(pairs, (-1, 2)).astype(int)
        )

    def __call__(self, positions: Array) -> tuple[Array, Array]:
        """Return the term (B,) to add to log q, which is 0 inside the bounds, and its gradient."""
        white = (positions - self.centre) / self.half_width
        excess = white - np.clip(white, -1, 1)
        squares = np.einsum("bd,bd->b", excess, excess)
        violation = squares / 2 + self.n_excluded_categories(positions)
        return -_STIFFNESS * violation, -_STIFFNESS * excess / self.half_width

    def n_excluded_categories(self, positions: Array) -> Array:
        """Return how many excluded categories each position has (B,)."""
        columns, values = self.categories.T
        return len(set(columns)) - np.sum(np.rint(positions[:, columns]) == values, axis=1)
