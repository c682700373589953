"""Soft bounds that keep the surrogate density proper."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.target import State

_WALL = 100.0


class SoftBounds(NamedTuple):
    """A normal wall, far outside a box that holds every draw and good run.

    The emulator's own tails are heavy in its inputs, and a transform or a flat prior can make
    them improper. Nothing that PyMC's transforms do outgrows this wall.

    A category tells nothing of its neighbours. So q is also walled off from every one that no such
    draw or run has: `categories` (n, 2) lists the rest, each by its coordinate and its value.
    """

    centre: Array
    half_width: Array
    categories: Array

    @classmethod
    def around(
        cls, draws: Sequence[State], positions: Array, logp: Array, categorical: Array
    ) -> "SoftBounds":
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
        """The log of a factor (B,) that is 1 inside, and its gradient."""
        white = (positions - self.centre) / self.half_width
        excess = white - np.clip(white, -1, 1)
        depth = np.einsum("bd,bd->b", excess, excess) / 2 + self.n_closed(positions)
        return -_WALL * depth, -_WALL * excess / self.half_width

    def n_closed(self, positions: Array) -> Array:
        """How many of each position's categories (B,) are walled off."""
        columns, values = self.categories.T
        return len(set(columns)) - np.sum(np.rint(positions[:, columns]) == values, axis=1)
