"""Find which runs a user means by run numbers, rows of a table, or a mask of its rows."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from pymc_gphmc.common.types import Array


class RecentTables:
    """The index and the run numbers of the tables that a campaign last handed out or was told.

    Every batch is indexed from 0, so a mask alone does not say which runs it selects.
    """

    def __init__(self, column: str) -> None:
        self._column = column
        self._tables: deque[tuple[pd.Index, Array]] = deque(maxlen=100)

    def add(self, table: Any, numbers: Array) -> None:
        is_frame = isinstance(table, pd.DataFrame) and len(table) == len(numbers)
        self._tables.appendleft((table.index if is_frame else pd.RangeIndex(len(numbers)), numbers))

    def numbers(self, runs: Any, n_asked: int) -> list[int]:
        """Return the numbers of the `runs`, all of which must have been asked for."""
        if isinstance(runs, pd.DataFrame):
            runs = runs.reset_index(allow_duplicates=True)[[self._column]].iloc[:, 0]
        chosen = pd.Series([*runs] if isinstance(runs, Iterable) else [runs])
        if pd.api.types.infer_dtype(chosen) == "boolean":
            chosen = pd.Series(self._rows(runs, len(chosen))[chosen.isin([True])])
        if unknown := chosen[~chosen.isin(range(n_asked))].tolist():
            raise ValueError(f"Run {unknown[0]!r} was never asked for.")
        return chosen.astype(int).tolist()

    def _rows(self, mask: Any, length: int) -> Array:
        """Return the run numbers of the table that `mask` was made from.

        If the mask's index identifies no table, all the tables of its length must have the same
        runs.
        """
        index = mask.index if isinstance(mask, pd.Series) else pd.RangeIndex(length)
        if self._column in index.names:
            return index.get_level_values(self._column).to_numpy()
        own = [(i, n) for i, n in self._tables if i.is_(index) and not np.isnan(n).all()]
        alike = own or [(i, n) for i, n in self._tables if len(n) == length]
        if len({n.astype(float).tobytes() for _, n in alike}) == 1 and alike[0][0].equals(index):
            return alike[0][1]
        raise ValueError(
            "It is not clear which table this mask is of, so nothing was changed. Pass the rows "
            "themselves, as table[mask], or their run numbers."
        )
