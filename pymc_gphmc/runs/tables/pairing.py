"""Find which row of a table of inputs belongs to each row of a table of outputs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.tables.numbers import Numbers


def matching_rows(
    left: Numbers, right: Numbers, number: str, inputs: Sequence[int], outputs: Sequence[int]
) -> Array:
    """Return the row of the inputs' table `left` for each row of the outputs' table `right`.

    Rows are matched by a key column that the tables share, or else by their index or their order. A
    row of inputs may lack its outputs only if both tables have the column of run numbers, whose
    name is `number`. `inputs` and `outputs` are the indices of the columns that hold them.
    """
    ours = _columns(left)
    theirs = _columns(right)
    results = {right.header.names[place].lower() for place in outputs}
    shared = [name for name in ours if name in theirs and name not in results]
    ours = ours[shared]
    theirs = theirs[shared]
    if number in shared and (rows := _rows(ours[[number]], theirs[[number]])) is not None:
        return rows
    alike = [name for name in shared if set(ours[name]) == set(theirs[name])]
    keys = [[name] for name in alike] + [alike] * (len(alike) > 1)
    matches = [rows for key in keys if (rows := _rows(ours[key], theirs[key])) is not None]
    rows = matches[0] if matches else _by_index(left, right)
    cause = "index"
    if rows is not None and len(rows) == len(ours) == len(set(rows)):
        input_names = {left.header.names[place].lower() for place in inputs}
        for cause in alike if matches else shared:
            if _differs(ours[cause].iloc[rows], theirs[cause], is_input=cause in input_names):
                break
        else:
            return rows
    raise ValueError(
        f"The {len(ours)} rows of {left.cells.source} and the {len(theirs)} of "
        f"{right.cells.source} do not match by their {cause}. Each of the pair needs a row for "
        "every run, and a column of both must agree or be dropped."
    )


def _columns(table: Numbers) -> pd.DataFrame:
    """Return the named columns and index levels, with a number or else a text in each cell."""
    frame = table.cells.frame
    levels = frame.index.to_frame().drop(columns=[*range(frame.index.nlevels), ""], errors="ignore")
    columns = {}
    for each in Numbers.of(table.cells._replace(frame=levels)), table:
        for place, name in enumerate([] if each.is_bare else each.header.names):
            cells = each.values[:, place]
            is_inexact = np.abs(cells) > 2**53  # Distinct long keys could round to one float.
            if (is_not_number := np.isnan(cells) | is_inexact).any():
                is_text = each.is_text[:, place] | is_inexact
                texts = np.where(is_text, each.cells.frame.iloc[:, place].map(str), "")
                cells = np.where(is_not_number, texts, cells.astype(object))
            columns[name.lower()] = cells
    columns.pop("", None)
    return pd.DataFrame(columns, pd.RangeIndex(len(frame)))


def _by_index(left: Numbers, right: Numbers) -> Array | None:
    """Return the matching rows by index, or by order if the indices are equal or one is missing."""
    ours, theirs = (pd.DataFrame([*map(str, each.cells.frame.index)]) for each in (left, right))
    if left.cells.has_index and right.cells.has_index and not ours.equals(theirs):
        return _rows(ours, theirs)
    return np.arange(len(theirs))


def _rows(ours: pd.DataFrame, theirs: pd.DataFrame) -> Array | None:
    """Return the row of `ours` that equals each row of `theirs`, or None if that is not unique."""
    places = {row: place for place, row in enumerate(ours.itertuples(index=False, name=None))}
    rows = [places.get(row) for row in theirs.itertuples(index=False, name=None)]
    return None if None in rows or len(places) < len(ours) else np.array(rows, int)


def _differs(ours: pd.Series, theirs: pd.Series, *, is_input: bool) -> bool:
    """Return whether a column that both tables have contradicts the matching of their rows.

    An input must agree up to rounding, and a key exactly. Any other measurement may differ.
    """
    if not ours.dtype == theirs.dtype == float:
        return ours.tolist() != theirs.tolist()
    a = ours.to_numpy()[:, None]
    b = theirs.to_numpy()[:, None]
    if is_input:
        return bool(np.any(np.abs(a - b) > 1.01 * (rounding(a) + rounding(b))))
    is_key = np.all(a % 1 == 0) or np.isin(a, b).mean() > 0.5
    return bool(is_key and np.any(a != b))
