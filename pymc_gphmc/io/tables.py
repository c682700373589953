"""A table of runs as users have it: a frame, a file, a pair of those or of arrays, or a store."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gphmc._types import Array
from pymc_gphmc.io.delimited import Cells, read_cells
from pymc_gphmc.io.numbers import Numbers, without_fills
from pymc_gphmc.simulator.names import Lengths, Names, labels

NUMBER = "run"
SEED = "seed"
_BOOKKEEPING = "", NUMBER, "eval_id", "%eval_id", "interface"  # The last three are Dakota's.


class Table(NamedTuple):
    """The runs in a table.

    Attributes
    ----------
    inputs : ndarray of shape (n, d), or None if the runs are known by their numbers alone
    outputs : ndarray of shape (n, m)
    shapes : tuple of tuple of int
        Of the results that a row of outputs holds.
    numbers : ndarray of shape (n,), or None if there is no such column
        NaN for a run that has none.
    places : sequence of str
        Where each run was found, for messages.
    columns : sequence of str
        Those that were taken for outputs with no names.
    """

    inputs: Array | None
    outputs: Array
    shapes: tuple[tuple[int, ...], ...]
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
) -> Table:
    """The runs of a simulator with these `names`, and with results of these `shapes`.

    If it `may_number` its runs, a table needs no inputs. The `ignored` columns hold no outputs.
    """
    if isinstance(source, xr.Dataset) and {"inputs", "outputs"} <= set(source):
        source = _stored_pair(source, names)
    if isinstance(source, str | PathLike | pd.DataFrame):
        left = right = Numbers.of(_cells(source, names, "the table"))
    elif isinstance(source, tuple | list) and len(source) == 2:
        left = Numbers.of(_cells(source[0], names, "the inputs"))
        right = Numbers.of(_cells(source[1], names, "the outputs"))
    else:
        raise TypeError(
            "Runs must be a pair (inputs, outputs), a pandas DataFrame, the path of a CSV file or "
            f"what read_store returns, not {type(source).__name__}."
        )
    is_pair = left is not right
    run = left.header.find(NUMBER) if may_number and NUMBER not in names.inputs else None
    inputs = _input_places(left, names, is_pair=is_pair, is_numbered=run is not None)
    taken = left.header.names if is_pair else [left.header.names[place] for place in inputs]
    taken = [*taken, *ignored]
    outputs, shapes, columns = _output_places(right, names, shapes, taken, is_pair=is_pair)
    for place, count in Counter(inputs if is_pair else inputs + outputs).items():
        if count > 1:
            raise left.header.error(f"has one column {left.header.names[place]!r} for two numbers")
    left = left.rows(_matching_rows(left, right)) if is_pair else left
    filled = np.flatnonzero(~(left.is_blank & right.is_blank))
    left = left.rows(filled)
    right = right.rows(filled)
    return Table(
        inputs=left.take(inputs, is_required=True) if inputs else None,
        outputs=without_fills(right.take(outputs)),
        shapes=shapes,
        numbers=None if run is None else left.take([run])[:, 0],
        places=right.cells.places,
        columns=columns,
    )


def _by_order(numbers: Numbers, size: int | None) -> list[int]:
    width = numbers.values.shape[1]
    if width != (size or width):
        raise ValueError(
            f"There are {width} numbers in each row of {numbers.cells.source}, not {size}. Each of "
            "the pair needs a row for every run."
        )
    return list(range(width))


def _input_places(numbers: Numbers, names: Names, *, is_pair: bool, is_numbered: bool) -> list[int]:
    """The columns of the inputs; none if the table `is_numbered`, and names no input."""
    header = numbers.header
    wanted = names.by_position.input_labels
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
        return [place for each in names.inputs.items() for place in header.places(*each)[0]]
    except ValueError:
        if is_numbered and all(header.find(label) is None for label in wanted):
            return []
        raise


def _output_places(
    numbers: Numbers, names: Names, shapes: Any, taken: Sequence[str], *, is_pair: bool
) -> tuple[list[int], Any, list[str]]:
    """The columns of the outputs, the results' shapes, and the names of any columns guessed at."""
    header = numbers.header
    is_open = any(None in shape for shape in shapes)
    size = None if is_open else sum(map(math.prod, shapes))
    columns = []
    if numbers.is_bare or (is_pair and len(header.names) == size == 1):
        places = _by_order(numbers, size)
    elif names.has_named_outputs:
        parts, shapes = zip(*map(header.places, names.outputs, shapes), strict=True)
        return [place for part in parts for place in part], shapes, []
    elif names.columns:
        if missing := [column for column in names.columns if header.find(column) is None]:
            raise header.error(f"has no column {missing[0]!r}, which the first table had")
        places = [header.places(column, ())[0][0] for column in names.columns]
    else:
        known = {name.lower() for name in (*taken, *_BOOKKEEPING)}
        values = np.where(numbers.is_text, 0, numbers.values)
        others = {
            place: values[:, place]
            for place, name in enumerate(header.names)
            if not (name.lower() in known or name.startswith("Unnamed:"))
            and not numbers.holds_remarks(place)
        }
        columns = [header.names[place] for place in header.unnamed_outputs(others, size)]
        places = [header.places(column, ())[0][0] for column in columns]
    if is_open and [*map(len, shapes)] != [1]:
        raise ValueError("To take runs from a table, declare the shape of the simulator's result.")
    return places, ((len(places),),) if is_open else tuple(shapes), columns


def _cells(source: Any, names: Names, role: str) -> Cells:
    """A file, a frame, a dict of arrays or an array, with a row for each run."""
    known = [NUMBER, *names.inputs, *filter(None, names.outputs), *names.columns]
    if isinstance(source, str | PathLike):
        return read_cells(Path(source).expanduser(), known)
    if isinstance(source, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(source)
        for name in set(frame.index.names).intersection(known).difference(frame.columns):
            frame = frame.assign(**{name: frame.index.get_level_values(name)})
        return Cells(frame, role, [f"row {label} of {role}" for label in frame.index], True)
    try:
        parts = source.values() if isinstance(source, Mapping) else [source]
        arrays = [np.atleast_1d(np.asarray(part, float)) for part in parts]
        frame = pd.DataFrame(np.hstack([a.reshape(len(a), math.prod(a.shape[1:])) for a in arrays]))
    except (TypeError, ValueError) as error:
        raise ValueError(f"In {role}: these must be arrays of numbers: {error}") from None
    if isinstance(source, Mapping):
        frame.columns = pd.Index(labels(source, [array.shape[1:] for array in arrays]))
    return Cells(frame, role, [f"row {row} of {role}" for row in frame.index])


def _matching_rows(inputs: Numbers, outputs: Numbers) -> Array:
    """The row of `inputs` for each of `outputs`. Only numbered runs may lack their outputs."""
    ours, theirs = _keys(inputs, outputs)
    if ours.equals(theirs):
        return np.arange(len(ours))
    is_complete = ours.name == NUMBER or (theirs.is_unique and len(theirs) == len(ours))
    if is_complete and ours.is_unique and theirs.isin(ours).all():
        return ours.get_indexer(theirs)
    raise ValueError(
        f"The {len(ours)} rows of {inputs.cells.source} and the {len(theirs)} of "
        f"{outputs.cells.source} do not match by their {ours.name or 'index'}. Each of the pair "
        "needs a row for every run."
    )


def _keys(inputs: Numbers, outputs: Numbers) -> list[pd.Index]:
    """What the rows of each are known by: a column of both, their index, or their order."""
    pair = inputs, outputs
    shared = [] if inputs.is_bare else sorted(set(inputs.header.names) & set(outputs.header.names))
    for name in [NUMBER, *filter(None, shared)]:
        places = [each.header.find(name) for each in pair]
        if None not in places:
            keys = [pd.Index(x.values[:, i], name=name) for x, i in zip(pair, places, strict=True)]
            if name == NUMBER or (keys[0].is_unique and set(keys[0]) == set(keys[1])):
                return keys
    if inputs.cells.has_index and outputs.cells.has_index:
        return [each.cells.frame.index.map(str).rename(None) for each in pair]
    return [pd.RangeIndex(len(each.values)) for each in pair]


def _stored_pair(calls: xr.Dataset, names: Names) -> tuple[Any, Any]:
    """The inputs and the outputs of a store: with their labels, if the model knows any of them."""
    calls = calls.isel(call=~calls["repeat"].values) if "repeat" in calls else calls

    def part(name: str, known: Any) -> Any:
        frame = calls[name].to_pandas()
        is_known = any(str(label).partition("[")[0] in known for label in frame.columns)
        return frame if is_known else frame.to_numpy()

    return part("inputs", names.inputs), part("outputs", names.outputs)
