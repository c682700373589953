"""Read a table of runs from a frame, a file, a pair of those or of arrays, or a store's dataset."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import Coords, Lengths, Names, Shape, labels, plain_label
from pymc_gphmc.runs.run import GIVEN, Run, Runs
from pymc_gphmc.runs.tables.columns import Header
from pymc_gphmc.runs.tables.delimited import Cells, read_cells
from pymc_gphmc.runs.tables.numbers import Numbers, without_fills
from pymc_gphmc.runs.tables.pairing import matching_rows

NUMBER = "run"
SEED = "seed"
_BOOKKEEPING = "", NUMBER, "eval_id", "%eval_id", "interface"  # The last three are Dakota's.


class RunTable(NamedTuple):
    """The runs in a table.

    Attributes
    ----------
    inputs : ndarray of shape (n, d), or None if the runs are known by their numbers alone
    outputs : ndarray of shape (n, m)
    shapes : tuple of tuple of int
        The shapes of the results that a row of outputs holds.
    numbers : ndarray of shape (n,), or None if there is no such column
        The run numbers, with NaN for a run that has none.
    places : sequence of str
        Where each run was found, for messages.
    columns : sequence of str
        The names of the columns that were taken to hold outputs with no names.
    """

    inputs: Array | None
    outputs: Array
    shapes: tuple[Shape, ...]
    numbers: Array | None
    places: Sequence[str]
    columns: Sequence[str]


def read_table(
    source: Any,
    names: Names,
    shapes: Sequence[Lengths],
    *,
    may_number: bool = False,
    ignored: Sequence[str] = (),
    earlier: Callable[[], Iterable[Array]] = tuple,
) -> RunTable:
    """Return the runs in `source`, for a simulator with these `names` and results' `shapes`.

    If `may_number` is true, a column of run numbers may stand in for the inputs. The `ignored`
    columns hold no outputs. A fill value is also judged against the outputs of `earlier` runs.
    """
    if isinstance(source, xr.Dataset) and {"inputs", "outputs"} <= set(source):
        source, names = _stored_pair(source, names)
    if isinstance(source, str | PathLike | pd.DataFrame):
        whole = Numbers.of(_cells(source, names, "the table"))
        left = right = whole.rows(np.arange(whole.has_units, len(whole.values)))
    elif isinstance(source, tuple | list) and len(source) == 2:
        left = Numbers.of(_cells(source[0], names, "the inputs", names.input_coords))
        right = Numbers.of(_cells(source[1], names, "the outputs", names.output_coords))
    else:
        raise TypeError(
            "Runs must be a pair (inputs, outputs), a pandas DataFrame, the path of a CSV file or "
            f"what read_store returns, not {type(source).__name__}."
        )
    is_pair = left is not right
    number = names.unused_name(NUMBER)
    run = left.header.find(number) if may_number else None
    if run is not None and left.header.names[run] in (*names.inputs, *names.outputs):
        run = None  # The column belongs to a variable whose name differs only in case.
    inputs = _input_places(left, names, is_pair=is_pair, is_numbered=run is not None)
    taken = left.header.names if is_pair else [left.header.names[place] for place in inputs]
    taken = [*taken, *ignored, number]
    outputs, shapes, columns = _output_places(right, names, shapes, taken, is_pair=is_pair)
    for place, count in Counter(inputs if is_pair else inputs + outputs).items():
        if count > 1:
            raise left.header.error(f"has one column {left.header.names[place]!r} for two numbers")
    left = left.rows(matching_rows(left, right, number, inputs, outputs)) if is_pair else left
    filled = np.flatnonzero(~(left.is_blank & right.is_blank))
    left = left.rows(filled)
    right = right.rows(filled)
    return RunTable(
        inputs=left.take(inputs, is_required=True) if inputs else None,
        outputs=without_fills(right.take(outputs), earlier),
        shapes=shapes,
        numbers=None if run is None else left.take([run])[:, 0],
        places=right.cells.places,
        columns=columns,
    )


def _by_order(numbers: Numbers, size: int | None) -> list[int]:
    """Return the indices of all columns, or raise if `size` is given and is not their number."""
    width = numbers.values.shape[1]
    if width != (size or width):
        raise ValueError(
            f"There are {width} numbers in each row of {numbers.cells.source}, not {size}. Each of "
            "the pair needs a row for every run."
        )
    return list(range(width))


def _input_places(numbers: Numbers, names: Names, *, is_pair: bool, is_numbered: bool) -> list[int]:
    """Return the columns of the inputs, or [] if the table's run numbers stand in for them."""
    header = numbers.header
    wanted = names.input_labels
    if is_pair and (numbers.is_bare or (len(header.names) == len(wanted) == 1 and not is_numbered)):
        if not names.is_ordered:
            raise ValueError(
                "The simulator takes its arguments by keyword alone, so an array leaves their "
                f"order in doubt. Give the inputs the columns {', '.join(wanted[:20])}."
            )
        return _by_order(numbers, len(wanted))
    if numbers.is_bare:
        raise ValueError(
            f"There is no header in {header.source}. Name its columns ({', '.join(wanted[:20])} "
            "and the outputs), or pass a pair (inputs, outputs)."
        )
    try:
        return _places(header, names.inputs, names.inputs.values(), names.input_coords)[0]
    except ValueError:
        positions = names.by_position.input_labels
        found = np.array(
            [[header.find(x) is not None for x in each] for each in (wanted, positions)]
        )
        # `ask` itself writes integers that could be labels or positions. Its run numbers suffice.
        if is_numbered and (not found.any() or (wanted != positions and found.all(axis=1).any())):
            return []
        raise


def _places(
    header: Header, names: Iterable[str], shapes: Iterable[Lengths], coords: Mapping[str, Coords]
) -> tuple[list[int], Any]:
    """Return the columns of the named arrays, and the arrays' shapes."""
    pairs = zip(names, shapes, strict=True)
    found = [header.places(name, shape, coords.get(name, ())) for name, shape in pairs]
    return [place for places, _ in found for place in places], tuple(shape for _, shape in found)


def _output_places(
    numbers: Numbers, names: Names, shapes: Any, taken: Sequence[str], *, is_pair: bool
) -> tuple[list[int], Any, list[str]]:
    """Return the outputs' columns, the results' shapes, and the names of any guessed columns."""
    header = numbers.header
    is_open = any(None in shape for shape in shapes)
    size = None if is_open else sum(map(math.prod, shapes))
    known = {name.lower() for name in (*taken, *_BOOKKEEPING)}
    free = [
        place
        for place, name in enumerate(header.names)
        if not (name.lower() in known or name.startswith("Unnamed:"))
    ]
    coords = names.output_coords.get("y", ()) if len(shapes) == 1 else ()
    columns = []
    if numbers.is_bare or (is_pair and len(header.names) == size == 1):
        places = _by_order(numbers, size)
    elif names.has_named_outputs:
        return *_places(header, names.outputs, shapes, names.output_coords), []
    elif coords and (stem := header.stem(free, shapes[0], coords)) is not None:
        return *_places(header, [stem], shapes, {stem: coords}), []
    elif names.columns:
        if missing := [column for column in names.columns if header.find(column) is None]:
            raise header.error(f"has no column {missing[0]!r}, which the first table had")
        places = [header.places(column, ())[0][0] for column in names.columns]
    else:
        values = np.where(numbers.is_text, 0, numbers.values)
        others = {place: values[:, place] for place in free if not numbers.holds_remarks(place)}
        columns = [header.names[place] for place in header.unnamed_outputs(others, size)]
        places = [header.places(column, ())[0][0] for column in columns]
        if coords:
            header.check_order(None, places, shapes[0], coords)
    if is_open and [*map(len, shapes)] != [1]:
        raise ValueError("To take runs from a table, declare the shape of the simulator's result.")
    return places, ((len(places),),) if is_open else tuple(shapes), columns


def _cells(source: Any, names: Names, role: str, coords: Mapping[str, Coords] = {}) -> Cells:
    """Return the cells of a file, a frame, a dict of arrays or an array, with a row per run."""
    known = [names.unused_name(NUMBER), *names.inputs, *filter(None, names.outputs), *names.columns]
    if isinstance(source, str | PathLike):
        return read_cells(Path(source).expanduser(), known)
    if isinstance(source, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(source)
        for name in set(frame.index.names).intersection(known).difference(frame.columns):
            frame = frame.assign(**{name: frame.index.get_level_values(name)})
        return Cells(frame, role, [f"row {label} of {role}" for label in frame.index], True)
    try:
        parts = source if isinstance(source, Mapping) else {next(iter(coords), ""): source}
        arrays = [_in_order(part, coords.get(name, ())) for name, part in parts.items()]
        frame = pd.DataFrame(np.hstack([a.reshape(len(a), math.prod(a.shape[1:])) for a in arrays]))
    except (TypeError, ValueError) as error:
        raise ValueError(f"In {role}: these must be arrays of numbers: {error}") from None
    if isinstance(source, Mapping):
        frame.columns = _as_labels(labels(source, [a.shape[1:] for a in arrays], coords), coords)
    return Cells(frame, role, [f"row {row} of {role}" for row in frame.index])


def _in_order(part: Any, coords: Coords) -> Array:
    """Return `part` as an array with a row per run, and labelled axes in the order of `coords`."""
    array = np.atleast_1d(np.asarray(part, float))
    if isinstance(part, pd.DataFrame | xr.DataArray) and array.ndim == len(coords) + 1:
        part = xr.DataArray(part)
        for axis, texts in enumerate(coords, start=1):
            index = part.indexes.get(part.dims[axis], pd.RangeIndex(0))
            own = pd.Index([plain_label(str(label)) for label in index])
            places = own.get_indexer([*map(plain_label, texts)])
            if np.any(places >= 0) and not isinstance(index, pd.RangeIndex):
                if np.any(places < 0):
                    raise ValueError(f"the label {texts[places.argmin()]!r} is missing.")
                array = array.take(places, axis)
    return array


def _as_labels(columns: Iterable[str], labelled: Iterable[str]) -> pd.Index:
    """Return `columns`, spelt so that no label of a `labelled` array reads as a position."""
    stems = "|".join(re.escape(f"{name}[") for name in labelled) or "(?!)"
    return pd.Index(re.sub(rf"^({stems})(?=\d)", r"\1=", str(column)) for column in columns)


def _stored_pair(calls: xr.Dataset, names: Names) -> tuple[Any, Names]:
    """Return the pair (inputs, outputs) of a store's dataset, and the names to read it by.

    Columns are matched by coords if both the store and the model have them, and else by position.
    """
    calls = calls.isel(call=~calls["repeat"].values) if "repeat" in calls else calls
    pair = []
    coords = []
    sides = (
        ("input", names.inputs, names.input_coords),
        ("output", names.outputs, names.output_coords),
    )
    for dim, known, ours in sides:
        frame = calls[f"{dim}s"].to_pandas()
        positions = calls.coords.get(f"{dim}_position", calls[dim])
        stems = [re.sub(r"\[[\d,]+]$", "", str(each)) for each in positions.values]
        theirs = positions.attrs.get("labelled", ()) if ours else ()
        labelled = [name for name in theirs if name in ours or name not in known]
        columns = np.where(np.isin(stems, labelled), frame.columns, positions)
        frame.columns = _as_labels(columns, labelled)
        pair.append(frame if labelled or set(stems) & set(known) else frame.to_numpy())
        coords.append({name: ours[name] for name in ours if name in labelled or name not in stems})
    return pair, replace(names, input_coords=coords[0], output_coords=coords[1])


def names_in(source: Any) -> Names:
    """Return `Names` with an empty name for each result, whose number only a dataset tells."""
    return Names(outputs=[""] * getattr(source, "attrs", {}).get("results", 0))


def runs_in(table: RunTable, inputs: Any) -> Runs:
    """Return the rows of `table` as runs of the phase `GIVEN`, at these `inputs`."""
    pairs = zip(inputs, table.outputs, strict=True)
    return Runs(Run(x, z, table.shapes, None, None, 0.0, GIVEN, replayed=True) for x, z in pairs)
