"""Parse the numbers in a table's cells, however they were written."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.run import SENTINEL
from pymc_gphmc.runs.tables.columns import Header
from pymc_gphmc.runs.tables.delimited import Cells

_MISSING = ["", "na", "nan", "-nan", "n/a", "#n/a", "null", "none", "<na>", "nat"]
_GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # The comma or point may separate thousands.
NINES = [float("9" * n + "." + "9" * decimals) for n in range(3, 16) for decimals in range(5)]


class Numbers(NamedTuple):
    """A table's cells with their `values` (n, k), which are NaN where a cell is empty or text."""

    cells: Cells
    header: Header
    values: Array
    is_text: Array

    @classmethod
    def of(cls, cells: Cells) -> "Numbers":
        """Return the table that results from parsing `cells`."""
        frame = cells.frame
        is_real = np.array([dtype.kind in "iuf" for dtype in frame.dtypes], bool)
        values = np.full(frame.shape, np.nan)
        values[:, is_real] = frame.loc[:, is_real].to_numpy(float, na_value=np.nan)
        is_text = np.zeros(frame.shape, bool)
        values[:, ~is_real], is_text[:, ~is_real] = _parse(frame.loc[:, ~is_real].to_numpy(object))
        return cls(cells, Header(frame.columns, cells.source), values, is_text)

    @property
    def is_bare(self) -> bool:
        """Whether the columns have only their order, as an array's do."""
        return isinstance(self.cells.frame.columns, pd.RangeIndex)

    @property
    def is_blank(self) -> Array:
        """For each row, whether all its cells are empty."""
        return np.all(np.isnan(self.values) & ~self.is_text, axis=1)

    @property
    def has_units(self) -> bool:
        """Whether the first row holds no number, but words above the numbers of the next."""
        if len(self.values) < 2 or not np.isnan(self.values[0]).all():
            return False
        return bool(np.any(self.is_text[0] & ~np.isnan(self.values[1])))

    def holds_remarks(self, place: int) -> bool:
        """Return whether the column at `place` holds only text, and so cannot be an output.

        A number that could not be parsed, such as 4,852, does not count as text here.
        """
        if not (self.is_text[:, place].any() and np.isnan(self.values[:, place]).all()):
            return False
        cells = map(str, self.cells.frame.iloc[:, place])
        is_grouped = any(re.fullmatch(r"-?\d{1,3}([.,'\s]\d{3})+([.,]\d+)?", x) for x in cells)
        return not (is_grouped or "[" in self.header.names[place])

    def rows(self, rows: Array) -> "Numbers":
        """Return a table of these rows alone."""
        cells = self.cells._replace(
            frame=self.cells.frame.iloc[rows],
            places=[self.cells.places[row] for row in rows],
            is_open=self.cells.is_open and [*rows[-1:]] == [len(self.values) - 1],
        )
        return Numbers(cells, self.header, self.values[rows], self.is_text[rows])

    def take(self, places: Sequence[int], *, is_required: bool = False) -> Array:
        """Return the values of the columns at `places`, or raise if a cell holds text.

        If `is_required`, a missing or infinite value raises too.
        """
        values = self.values[:, places]
        is_bad = ~np.isfinite(values) if is_required else self.is_text[:, places]
        frame = self.cells.frame
        if self.cells.is_open and frame.shape[1] - 1 in places and self._may_be_cut():
            cause = "may have been cut short, as no line break ends this last line."
            raise self._error(-1, -1, f"{cause} Remove the line or, if it is whole, end it.")
        for row, column in np.argwhere(is_bad):
            advice = "" if is_required else " Leave the outputs of a failed run empty."
            if re.search(r"\d,\d|^\d+\.\d{3}$", str(frame.iat[row, places[column]])):
                advice = (
                    " A comma or a point may separate thousands: say which, with "
                    "pandas.read_csv(thousands=, decimal=)."
                )
            raise self._error(row, places[column], f"is not a finite number.{advice}")
        return values

    def _may_be_cut(self) -> bool:
        """Return whether the last cell has fewer digits than those above it, or else beside it."""
        cells = self.cells.frame.to_numpy(object)
        last = cells[-1, -1]
        if np.isnan(self.values[-1, -2:]).all() or (last and last.lower() in _MISSING):
            return False
        is_number = ~np.isnan(self.values)
        peers = [*cells[:-1, -1][is_number[:-1, -1]]] or [*cells[-1, :-1][is_number[-1, :-1]][-1:]]
        if not (tails := [len(_tail(cell)) for cell in peers]):
            return False
        if not _tail(last):
            return any(tails) or len(last) < max(map(len, peers))
        has_lost_exponent = all("e" in cell.lower() for cell in peers)
        return len(_tail(last)) < min(*tails, np.inf if has_lost_exponent else 10)

    def _error(self, row: int, place: int, cause: str) -> ValueError:
        frame = self.cells.frame
        where = f"{self.cells.places[row]}, column {frame.columns[place]!r}"
        return ValueError(f"In {where}: {str(frame.iat[row, place])!r:.40} {cause}")


def without_fills(outputs: Array, earlier: Callable[[], Iterable[Array]] = tuple) -> Array:
    """Return `outputs` with NaN in place of each fill value.

    A fill value is a code, such as -9999, that lies far outside the other values of its output. The
    other values include the outputs of `earlier` runs, which are fetched only if there is a code.
    """
    is_code = _is_code(outputs)
    if not is_code.any():
        return outputs
    runs = np.vstack([outputs, *(row for row in earlier() if len(row) == outputs.shape[1])])
    largest = np.fmax.reduce(np.where(_is_code(runs) | np.isinf(runs), np.nan, np.abs(runs)))
    # Where an output has had no other value, a lone 999.9 may well be real.
    is_suspect = (outputs < 0) | _is_constant(outputs)
    unknown = np.where(is_suspect, np.nanmax([0, *largest]), np.inf)
    is_fill = is_code & (np.abs(outputs) > 10 * np.where(np.isnan(largest), unknown, largest))
    for code in np.unique(outputs[is_fill & ~is_suspect]):
        warn(
            f"The output {code:.15g} is taken for a missing value, as it is over ten times as "
            "large as in any other run. If it is real, give it again with runs that are like it."
        )
    return np.where(is_fill, np.nan, outputs)


def _is_code(outputs: Array) -> Array:
    """Return whether each output may be a fill value: all nines, or huge across its row."""
    is_huge = _is_constant(outputs) & (outputs >= -SENTINEL) & np.isfinite(outputs)
    return np.isin(np.abs(outputs), NINES) | is_huge


def _is_constant(outputs: Array) -> Array:
    """Return whether each row has several outputs that are all equal."""
    return (outputs == outputs[:, :1]).all(axis=1, keepdims=True) & (outputs.shape[1] > 1)


def _tail(cell: str) -> str:
    """Return the text that follows the integer part of a number."""
    return cell.lstrip("+-0123456789")


def _parse(cells: Array) -> tuple[Array, Array]:
    """Return the cells' numbers, and a mask of the cells that are neither numbers nor missing."""
    text = pd.Series([*map(str, cells.flat)], dtype=object)
    text = text.str.strip().str.lower().str.replace("\N{MINUS SIGN}", "-")
    is_missing = text.isin(_MISSING)
    is_grouped = text.str.fullmatch(_GROUPED).astype(bool)
    marks = text[~is_grouped].str.extract(r"^[-+]?\d*([.,])\d+(?:[de][-+]?\d+)?$")[0]
    if set(marks.dropna()) == {","}:
        text = text.str.replace(".", "?").str.replace(",", ".")
    # Fortran writes D for E, and no letter at all before an exponent of three digits.
    text = text.str.replace("d", "e").str.replace(r"(\.\d+)([-+]\d{3})$", r"\1e\2", regex=True)
    is_number = pd.to_numeric(text, errors="coerce").notna()
    # Unlike a cast, to_numeric does not round correctly.
    values = text.where(is_number, "nan").to_numpy(object).astype(float)
    is_text = (~is_number & ~is_missing).to_numpy(bool)
    return values.reshape(cells.shape), is_text.reshape(cells.shape)
