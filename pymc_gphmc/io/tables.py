"""A table of runs as users have it: arrays, a DataFrame, a CSV file or a store's dataset."""

import re
from collections.abc import Sequence
from io import StringIO
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gphmc._types import Array

NUMBER = "run"
_MISSING = {"", "na", "nan", "-nan", "n/a", "#n/a", "null", "none", "<na>"}
_DELIMITERS = "\t", ";", "|", ","


class Table(NamedTuple):
    """Inputs (n, d), outputs (n, m) and run numbers (n,), if there are any; and each row's name."""

    inputs: Array | None
    outputs: Array
    numbers: Array | None
    rows: Sequence[str]


def read_table(
    source: Any, names: Sequence[str], n_outputs: int | None, *, may_number: bool = False
) -> Table:
    """For inputs with these `names`. If it `may_number` its runs, a table needs no inputs."""
    if isinstance(source, xr.Dataset) and {"inputs", "outputs"} <= set(source):
        source = source.isel(call=~source["repeat"].values) if "repeat" in source else source
        source = source["inputs"].values, source["outputs"].values
    if isinstance(source, str | PathLike):
        source = _read_csv(Path(source).expanduser(), names, may_number)
    elif isinstance(source, pd.DataFrame):
        rows = [f"row {label}" for label in source.index]
        source = source.reset_index(drop=source.index.name != NUMBER or NUMBER in source).set_axis(
            rows
        )
    elif isinstance(source, tuple | list) and len(source) == 2:
        return _from_arrays(source[0], source[1], names, n_outputs)
    else:
        raise TypeError(
            "Runs must be a pair (inputs, outputs), a pandas DataFrame, the path of a CSV file or "
            f"what read_store returns, not {type(source).__name__}."
        )
    return _from_frame(source, names, n_outputs, may_number)


def _key(name: Any) -> str:
    return re.sub(r"\s", "", str(name))


def _read_csv(path: Path, names: Sequence[str], may_number: bool) -> pd.DataFrame:
    """The cells as text, below the first line that names the inputs: a title may stand above it."""
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    words = "|".join(re.escape(word) for word in [names[0].split(",")[0], *[NUMBER] * may_number])
    pattern = re.compile(rf'(^|[\s,;|"#])({words})\s*"?($|[\s,;|])', re.IGNORECASE)
    candidates = [i for i, line in enumerate(lines[:100]) if pattern.search(line)]
    if not candidates:
        raise ValueError(
            f"{path} has no header with the columns {', '.join(names[:20])}. It must be text "
            f"in UTF-8, and it begins {(lines or [''])[0]!r:.80}."
        )
    first = max(candidates, key=lambda i: sum(map(lines[i].count, _DELIMITERS)))
    header = lines[first].lstrip("# ")
    delimiter = next(
        (each for each in _DELIMITERS if each in re.sub(r"\[.*?]", "", header)), r"\s+"
    )
    # A comment begins with #, but so does a spreadsheet's #DIV/0!.
    body = ["" if re.match(r"#(?![A-Z/]{3})", line) else line for line in lines[first + 1 :]]
    try:
        text = StringIO("\n".join([*[""] * first, header, *body]))
        options = {"skiprows": first, "skip_blank_lines": False, "skipinitialspace": True}
        cells = pd.read_csv(text, sep=delimiter, header=None, dtype=str, na_filter=False, **options)
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} cannot be read as a table: {error}".strip()) from None
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index = [f"line {first + 1 + i} of {path.name}" for i in range(len(cells))]
    cells.columns = list(cells.iloc[0])
    cells = cells[(cells != list(cells.columns)).any(axis=1) & (cells != "").any(axis=1)]
    is_number = np.vectorize(
        lambda cell: bool(re.fullmatch(r"[-+]?\d*\.\d+\S*", cell)), otypes=[bool]
    )
    if delimiter != "," and not is_number(cells.values).any():
        return cells.apply(lambda column: column.str.replace(",", "."))
    return cells


def _from_frame(
    frame: pd.DataFrame, names: Sequence[str], n_outputs: int | None, may_number: bool
) -> Table:
    """A column with no name is an index, or follows a trailing delimiter."""
    frame = frame.loc[:, [not re.fullmatch(r"(Unnamed:\d+)?", _key(c)) for c in frame.columns]]
    spelling = {name.lower(): name for name in [NUMBER, *names]} | {name: name for name in names}
    columns = [
        spelling.get(key, spelling.get(key.lower(), key)) for key in map(_key, frame.columns)
    ]
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise ValueError(f"The table of runs has two columns called {repeated[0]!r}.")
    frame, is_numbered = frame.set_axis(columns, axis=1), NUMBER in columns and NUMBER not in names
    missing = [name for name in names if name not in columns]
    if missing and not (may_number and is_numbered and len(missing) == len(names)):
        raise ValueError(
            f"The table of runs has no column {missing[0]!r}. The simulator's inputs are "
            f"{', '.join(names[:20])}, and the columns are {', '.join(map(repr, columns[:40]))}."
        )
    rest = frame[[name for name in columns if name not in names and name != NUMBER]]
    outputs = _numbers(rest[_output_columns(rest, n_outputs)], is_required=False)
    inputs = None if missing else _numbers(frame[list(names)], is_required=True)
    numbers = (
        _numbers(frame[[NUMBER]], is_required=True)[:, 0] if may_number and is_numbered else None
    )
    return Table(inputs, outputs, numbers, list(frame.index))


def _output_columns(rest: pd.DataFrame, n_outputs: int | None) -> list[str]:
    """A family such as y[0], y[1] in the order of its numbers, or else all that hold numbers."""
    families: dict[str, list[str]] = {}
    for name in rest:
        families.setdefault(re.sub(r"\d+", "", name), []).append(name)
    sized = [f for f in families.values() if len(f) == (n_outputs or len(rest.columns))]
    if len(sized) == 1:
        return sorted(sized[0], key=lambda name: [*map(float, re.findall(r"\d+(?:\.\d+)?", name))])
    chosen = list(rest)
    if len(chosen) != n_outputs:
        chosen = [
            name
            for name in rest
            if any(_parsed(cell) not in (None, "missing") for cell in rest[name])
        ]
    if len(chosen) != (n_outputs or max(1, len(chosen))):
        raise ValueError(
            f"The simulator has {n_outputs} outputs, and beside its inputs the table has "
            f"{len(chosen)} columns of numbers: {', '.join(map(repr, chosen[:40]))}. Keep one "
            "column for each output, or name them y[0], y[1] and so on."
        )
    return chosen


def _parsed(cell: Any) -> float | str | None:
    """A number, "missing", or None. Fortran writes D for E."""
    text = str(cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        return "missing" if text in _MISSING else float(text.replace("d", "e").replace("_", " "))
    except ValueError:
        return None


def _numbers(frame: pd.DataFrame, *, is_required: bool) -> Array:
    table = np.empty(frame.shape)
    for (row, column), cell in np.ndenumerate(frame.to_numpy(object)):
        value = _parsed(cell)
        table[row, column] = value if isinstance(value, float) else np.nan
        if value is None or (is_required and not np.isfinite(table[row, column])):
            advice = "" if is_required else " Leave the outputs of a failed run empty."
            raise ValueError(
                f"In {frame.index[row]}, column {frame.columns[column]!r}: {cell!r:.40} is not a "
                f"finite number.{advice}"
            )
    return table


def _from_arrays(inputs: Any, outputs: Any, names: Sequence[str], n_outputs: int | None) -> Table:
    if isinstance(inputs, pd.DataFrame) and set(names) <= set(inputs):
        inputs = inputs[list(names)]
    try:
        inputs, outputs = (np.atleast_1d(np.asarray(each, float)) for each in (inputs, outputs))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The runs' inputs and outputs must be arrays of numbers: {error}"
        ) from None
    n = len(inputs)
    n_outputs = n_outputs or outputs.size // max(n, 1)
    if len(outputs) != n or inputs.size != n * len(names) or outputs.size != n * n_outputs:
        raise ValueError(
            f"The runs' inputs have shape {inputs.shape} and their outputs {outputs.shape}. Each "
            f"needs a row for every run: of {len(names)} inputs, and of {n_outputs} outputs."
        )
    rows = [f"row {i}" for i in range(n)]
    inputs = _numbers(
        pd.DataFrame(inputs.reshape(n, len(names)), rows, list(names)), is_required=True
    )
    return Table(inputs, outputs.reshape(n, n_outputs), None, rows)
