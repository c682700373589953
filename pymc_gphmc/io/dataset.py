"""A store as an xarray dataset."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from pymc_gphmc._types import Array, FilePath
from pymc_gphmc.io.store_format import COLUMNS, access, check_header, decode, is_blank, is_version_1


def read_store(path: FilePath) -> xr.Dataset:
    """Read the calls committed to a store, also while a run is writing to it.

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
        data that the simulator was given.
    """
    path = Path(path).expanduser().absolute()
    check_header(path)
    name, n_inputs, rows = "", 0, []
    with access(path) as db:
        if not is_blank(db):
            name, n_inputs = db.execute("SELECT name, n_inputs FROM simulator").fetchone()
            data_key = "''" if is_version_1(db) else "data_key"
            query = f"SELECT id, repeat, asked_jacobian, {data_key}, {COLUMNS} FROM calls"
            rows = [
                (row[:3], row[3], decode(row[4:])) for row in db.execute(f"{query} ORDER BY id")
            ]
    ids, repeat, asked_jacobian = np.array([row[0] for row in rows], dtype=int).reshape(-1, 3).T
    calls = [row[2] for row in rows]
    variables = {
        "inputs": (("call", "input"), _stack([call.inputs for call in calls], n_inputs)),
        "outputs": (("call", "output"), _stack([call.outputs for call in calls])),
        "failure": ("call", np.array([call.failure or "" for call in calls], dtype=object)),
        "phase": ("call", np.array([call.phase for call in calls], dtype=str)),
        "seconds": ("call", np.array([call.seconds for call in calls], dtype=float)),
        "repeat": ("call", repeat > 0),
        "asked_jacobian": ("call", asked_jacobian > 0),
        "data_key": ("call", np.array([row[1] for row in rows], dtype=object)),
    }
    return xr.Dataset(variables, coords={"call": ids}, attrs={"simulator": name})


def _stack(rows: Sequence[Array | None], width: int = 0) -> Array:
    """Stack vectors, with NaN for whatever is missing."""
    present = {index: row for index, row in enumerate(rows) if row is not None}
    table = np.full((len(rows), max(map(len, present.values()), default=width)), np.nan)
    for index, row in present.items():
        table[index, : len(row)] = row
    return table
