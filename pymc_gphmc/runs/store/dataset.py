"""Present the runs of a store, or any other runs, as an xarray dataset."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gphmc.common.types import Array, FilePath
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store.journal import Journal
from pymc_gphmc.runs.store.schema import COLUMNS, access, check_header, decode, read_names, version


def read_store(path: FilePath) -> xr.Dataset:
    """Return the calls that a store holds, even while another process is writing to it.

    Parameters
    ----------
    path : str or path-like
        The file given as ``store=``.

    Returns
    -------
    xarray.Dataset
        One entry per call, in order of completion: ``inputs`` (call, input), ``outputs``
        (call, output; NaN if the call failed), ``failure`` (empty if it did not), ``phase``,
        ``seconds``, the flags ``repeat`` and ``asked_jacobian``, and ``data_key``, a hash of any
        data that the simulator was given. The coordinates ``input`` and ``output`` hold labels
        such as ``"width"`` and ``"depth[weir]"``, where those have names. If the model has coords,
        ``input_position`` and ``output_position`` hold labels such as ``"depth[0]"``.
    """
    path = Path(path).expanduser().absolute()
    check_header(path)
    name = ""
    n_inputs = 0
    rows = []
    with access(path) as db:
        names = read_names(db) or Names()
        if version(db):
            name, n_inputs = db.execute("SELECT name, n_inputs FROM simulator").fetchone()
            data_key = "''" if version(db) == 1 else "data_key"
            query = f"SELECT id, repeat, asked_jacobian, {data_key}, {COLUMNS} FROM calls"
            rows = [
                (row[:3], row[3], decode(row[4:])) for row in db.execute(f"{query} ORDER BY id")
            ]
        if len(keys := {row[1] for row in rows}) == 1:
            names = names.with_coords(Journal(path, *keys).coords())
    ids, repeat, asked_jacobian = np.array([row[0] for row in rows], dtype=int).reshape(-1, 3).T
    return (
        dataset_of([row[2] for row in rows], names, name, n_inputs)
        .assign_coords(call=ids)
        .assign(
            repeat=("call", repeat > 0),
            asked_jacobian=("call", asked_jacobian > 0),
            data_key=("call", np.array([row[1] for row in rows], dtype=object)),
        )
    )


def dataset_of(calls: Sequence[Run], names: Names, name: str, n_inputs: int) -> xr.Dataset:
    """Return a dataset of the `calls` of the simulator with this `name`."""
    outputs, output_labels = _outputs(calls, names)
    variables = {
        "inputs": (("call", "input"), _stack([call.inputs for call in calls], n_inputs)),
        "outputs": (("call", "output"), outputs),
        "failure": ("call", np.array([call.failure or "" for call in calls], dtype=object)),
        "phase": ("call", np.array([call.phase for call in calls], dtype=str)),
        "seconds": ("call", np.array([call.seconds for call in calls], dtype=float)),
    }
    labels = {"input": names.input_labels, "output": output_labels}
    coords: dict[str, Any] = {dim: each for dim, each in labels.items() if each}
    if names.input_coords:
        coords["input_position"] = (
            "input",
            names.by_position.input_labels,
            {"labelled": [*names.input_coords]},
        )
    if names.output_coords and len({call.shapes for call in calls} - {()}) == 1:
        positions = _outputs(calls, replace(names.by_position, outputs=names.results))[1]
        coords["output_position"] = "output", positions, {"labelled": [*names.output_coords]}
    return xr.Dataset(variables, coords, attrs={"simulator": name, "results": len(names.outputs)})


def _outputs(calls: Sequence[Run], names: Names) -> tuple[Array, list[str]]:
    """Return a table of the calls' outputs, and the labels of its columns if they have any.

    Calls that were made with different data may have results of different shapes.
    """
    shapes = dict.fromkeys(call.shapes for call in calls if call.shapes)
    is_named = names.has_named_outputs or (names.output_coords and len(shapes) == 1)
    if not (is_named and all(len(each) == len(names.outputs) for each in shapes)):
        table = _stack([call.outputs for call in calls], len(names.columns))
        return table, list(names.columns) if len(names.columns) == table.shape[1] else []
    labels = {each: names.output_labels(each) for each in shapes}
    columns = pd.Index(chain(*labels.values())).unique()
    table = np.full((len(calls), len(columns)), np.nan)
    for each, its_labels in labels.items():
        rows = [row for row, call in enumerate(calls) if call.shapes == each]
        table[np.ix_(rows, columns.get_indexer(its_labels))] = [calls[row].outputs for row in rows]
    return table, list(columns)


def _stack(rows: Sequence[Array | None], width: int = 0) -> Array:
    """Return the vectors as the rows of a table, with NaN for whatever is missing."""
    present = {index: row for index, row in enumerate(rows) if row is not None}
    table = np.full((len(rows), max(map(len, present.values()), default=width)), np.nan)
    for index, row in present.items():
        table[index, : len(row)] = row
    return table
