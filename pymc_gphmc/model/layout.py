"""Convert between PyMC's points, which are dictionaries of arrays, and flat positions."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import Shape
from pymc_gphmc.runs.run import flat


def split(vector: Any, shapes: Sequence[Shape]) -> list[Any]:
    """Return the consecutive pieces of a numeric or symbolic vector, in the given shapes."""
    edges = [0, *accumulate(math.prod(shape) for shape in shapes)]
    return [_piece(vector, start, shape) for start, shape in zip(edges, shapes, strict=False)]


def _piece(vector: Any, start: int, shape: Shape) -> Any:
    """Return one piece, reshaped only if it must be: PyTensor vectorises a reshape by a loop."""
    if not shape:
        return vector[start, ...]
    piece = vector[start : start + math.prod(shape)]
    return piece if len(shape) == 1 else piece.reshape(shape)


@dataclass(frozen=True)
class Layout:
    """The place of each value variable in a position, a float64 vector that holds integers too."""

    names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]

    @classmethod
    def of(cls, point: Mapping[str, Array]) -> "Layout":
        values = [np.asarray(value) for value in point.values()]
        return cls(
            tuple(point), tuple(v.shape for v in values), tuple(v.dtype.name for v in values)
        )

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def continuous(self) -> Array:
        """A mask (D,) of the coordinates that belong to continuous variables."""
        kinds = zip(self.names, self.dtypes, strict=True)
        return self.mask([name for name, dtype in kinds if dtype.startswith("float")])

    @property
    def bounded(self) -> Array:
        """A mask (D,) of the coordinates that PyMC has mapped from an interval."""
        return self.mask([n for n in self.names if n.endswith(("_interval__", "_logodds__"))])

    def mask(self, names: Collection[str]) -> Array:
        """Return a mask (D,) of the coordinates that belong to the named variables."""
        sizes = [math.prod(shape) for shape in self.shapes]
        return np.repeat([name in names for name in self.names], sizes)

    def rounded(self, positions: Array) -> Array:
        """Return `positions` with the discrete variables rounded to whole numbers.

        Walkers give each integer a uniform offset within its unit cell, so that one continuous
        proposal covers all the variables.
        """
        return np.where(self.continuous, positions, np.rint(positions))

    def flatten(self, point: Mapping[str, Array]) -> Array:
        return flat(point[name] for name in self.names)

    def unflatten(self, position: Array) -> dict[str, Array]:
        parts = zip(self.names, split(position, self.shapes), self.dtypes, strict=True)
        return {name: part.astype(dtype) for name, part, dtype in parts}
