"""Join *records*: named tuples of arrays, each of which has a row for every walker."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from pymc_gphmc.common.types import Array

Record = TypeVar("Record", bound=Any)


def joined(parts: Sequence[Record]) -> Record:
    """Return one record with the rows of all the `parts`, in their order."""
    return parts[0]._make(map(np.concatenate, zip(*parts, strict=True)))


def ungrouped(parts: Sequence[Record], labels: Array) -> Record:
    """Return one record with a row for each of the `labels`, given a part for each distinct one.

    The `parts` are in the order of `np.unique(labels)`.
    """
    order = np.argsort(np.argsort(labels, kind="stable"))
    return parts[0]._make(field[order] for field in joined(parts))
