"""Find variables among the joint draws of a forecast, a trace or a dataset."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gphmc.analysis.forecast_checks import POOR, added_error
from pymc_gphmc.common.messages import listed, log, warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.levels import categorical_variables
from pymc_gphmc.runs.digits import rounding

# The groups that hold draws, in the order in which a name is looked for. The prior's draws have
# nothing to do with the posterior's, and so serve only where there are no others.
_FITTED = "predictions", "posterior_predictive", "parameters", "posterior"
_UNFITTED = "prior_predictive", "prior"
_MAX_REPEATS = 0.04  # A value that a larger share of the draws have is a level, or a plateau.
_DRAW_DIMS = ["chain", "draw"]
_HARMLESS = 0.01  # the emulator's error, in standard deviations, that may be left in the draws


class JointDraws:
    """The variables of a forecast, a trace, a dataset or a data frame, by name."""

    def __init__(self, draws: Any, model: pm.Model | None) -> None:
        if isinstance(draws, pd.DataFrame):
            draws = _from_frame(draws)
        self._source = draws
        self._model = model
        self._groups = _groups(draws, _FITTED) or _groups(draws, _UNFITTED) or {"": draws}
        self._last_group = [*self._groups.values()][-1]
        if not all(hasattr(group, "data_vars") for group in self._groups.values()):
            raise TypeError(
                "data_worth needs a forecast, a trace, an xarray.Dataset or a DataFrame, not "
                f"{type(draws).__name__}."
            )

    def parameters(self, measures: Sequence[str]) -> list[str]:
        """Return the parameters' names or, if nothing tells which they are, all but `measures`."""
        if "parameters" in self._groups:
            return [*self._groups["parameters"].data_vars]
        names = [*self._last_group.data_vars]
        if self._model and (free := [rv.name for rv in self._model.free_RVs if rv.name in names]):
            if "predictions" in self._groups or "posterior_predictive" in self._groups:
                return free
            names = free
        names = [name for name in names if name not in measures] or names
        log.info("The target is %s.", listed(names))
        return names

    def read(self, names: Sequence[str]) -> list[list[xr.DataArray]]:
        """Return the variables at the draws that they share, which lie along one leading dim.

        A whole forecast gives two versions of them: without the emulator's added error, and with
        it. Other draws give one. Categories come as text.
        """
        groups = [*map(self._group_of, names)]
        arrays = [self._typed(group[name]) for group, name in zip(groups, names, strict=True)]
        errors = {
            name: group[name].attrs.get("held_out_error", float(group["held_out_error"].max()))
            for group, name in zip(groups, names, strict=True)
            if "held_out_error" in group.coords
        }
        plain = getattr(self._source, "without_added_error", {})
        is_plain = all(_is_version(plain, each) for each in arrays if each.name in errors)
        _warn_of_emulator(errors, is_plain=is_plain)
        versions = [arrays]
        if errors and is_plain:
            without = [a.copy(data=plain[a.name].values) if a.name in errors else a for a in arrays]
            versions = [without, arrays]
        # Fresh noise hides that two draws are copies, but their parameters still show it.
        witnesses = self._witnesses(arrays[0])
        versions = [_stacked(version + witnesses) for version in versions]
        order = _first_copies(versions[0]).argsort(kind="stable")
        return [[array[order] for array in version[: len(names)]] for version in versions]

    def _witnesses(self, like: xr.DataArray) -> list[xr.DataArray]:
        """Return one number of each parameter that has the same draws as `like`."""
        dims = _draw_dims(like)
        return [
            each.isel({dim: 0 for dim in each.dims if dim not in dims}, drop=True)
            for each in self._last_group.data_vars.values()
            if each.size and all(each.sizes.get(dim) == like.sizes.get(dim, 0) for dim in dims)
        ]

    def _typed(self, array: xr.DataArray) -> xr.DataArray:
        """Return `array`, as text if it is a `Categorical`, since those numbers have no order."""
        categorical = categorical_variables(self._model) if self._model else []
        is_category = array.attrs.get("is_category") or array.name in categorical
        return array.astype(str) if is_category else array

    def _group_of(self, name: str) -> Any:
        for group in self._groups.values():
            if name in group.data_vars:
                return group
        known = [str(each) for group in self._groups.values() for each in group.data_vars]
        raise ValueError(
            f"The draws have no variable called {name!r}, only {listed(known)}. A forecast has "
            "its var_names, and the parameters as long as you pass the whole of it."
        )


def _from_frame(frame: pd.DataFrame) -> xr.Dataset:
    """Return the columns of a frame that has a row for each draw, in the chains' order."""
    keys = [name for name in _DRAW_DIMS if name in {*frame.columns, *frame.index.names}]
    if "draw" in keys:
        frame = frame.sort_values(keys, kind="stable")
        if frame.reset_index().duplicated(keys).any():
            raise ValueError(
                f"Several rows of the frame have the same {' and '.join(keys)}. Give each draw one "
                "row, add a column chain, or pass frame.to_xarray() if its index has candidates."
            )
    columns = frame.drop(columns=keys, errors="ignore").items()
    return xr.Dataset({name: ("draw", column.to_numpy()) for name, column in columns})


def _groups(draws: Any, names: Sequence[str]) -> dict[str, Any]:
    groups = {name: getattr(draws, name, None) for name in names}
    return {name: group for name, group in groups.items() if hasattr(group, "data_vars")}


def _is_version(plain: Any, array: xr.DataArray) -> bool:
    """Return whether `plain` has this variable of a forecast, which a user may have redefined."""
    if array.name not in plain or array.dtype.kind not in "biuf":
        return False
    other = plain[array.name]
    is_alike = (other.dims, other.shape) == (array.dims, array.shape)
    return is_alike and added_error(array, other) <= other.attrs["largest_added_error"]


def _warn_of_emulator(errors: dict[str, float], *, is_plain: bool) -> None:
    if poor := [name for name, error in errors.items() if error > POOR]:
        warn(
            f"The worth may be wrong, as the forecast of {listed(poor)} is poor: its held-out "
            f"error reaches {max(errors.values()):.2g} posterior standard deviations. Forecast "
            "again with a larger max_calls."
        )
    elif not is_plain and max(errors.values()) > _HARMLESS:
        warn(
            f"The draws of {listed([*errors])} include the error that the forecast added, which "
            "can pass for information or hide some. Define these variables in the model, and pass "
            "the whole forecast, not its predictions."
        )


def _draw_dims(array: xr.DataArray) -> list[str]:
    return [dim for dim in _DRAW_DIMS if dim in array.dims] or ["sample"]


def _stacked(arrays: list[xr.DataArray]) -> list[xr.DataArray]:
    """Return `arrays` at the draws that they share, in the chains' order along one new dim."""
    dims = _draw_dims(arrays[0])
    for array in arrays:
        if not set(dims) <= set(array.dims):
            raise ValueError(
                f"{array.name} has the dims {array.dims}. Its draws must lie along 'chain' and "
                "'draw', 'draw' alone or 'sample', like those of the other variables."
            )
    if len({"source_draw" in array.coords for array in arrays}) > 1:
        raise ValueError(
            "This forecast has only some of the trace's draws. Name all the variables in its "
            "var_names, and pass the forecast alone."
        )
    others = {dim for array in arrays for dim in array.dims} - set(dims)
    stacked = []
    for array in xr.align(*arrays, join="inner", exclude=others, copy=False):
        order = [name for name in _DRAW_DIMS if name in array.coords and array[name].ndim]
        array = (array.sortby(order) if order else array).transpose(*dims, ...)
        shape = math.prod(array.shape[: len(dims)]), *array.shape[len(dims) :]
        coords = {k: v.variable for k, v in array.coords.items() if not {*v.dims} & {*dims}}
        rest = "joint draw", *array.dims[len(dims) :]
        stacked.append(xr.DataArray(array.values.reshape(shape), coords, rest, array.name))
    return stacked


def _first_copies(arrays: list[xr.DataArray]) -> Array:
    """Return the first draw (n,) of which each draw is a copy, as after resampling, or else itself.

    A copy would give a held-out draw away unless the two are kept together. It shows as a rare tie
    in a variable whose values have too many digits to tie by chance.
    """
    n = len(arrays[0])
    firsts = np.arange(n)
    for array in arrays:
        if array.dtype.kind == "f" and n:
            values = np.nan_to_num(array.values.reshape(n, -1), posinf=0, neginf=0)
            values = values[:, :: 1 + values.shape[1] // 16].astype(float)
            is_fine = np.median(rounding(values), axis=0) < 1e-4 * values.std(axis=0)
            _, first, ties, counts = np.unique(values[:, is_fine], True, True, True, axis=0)
            is_copy = counts[ties] <= _MAX_REPEATS * n
            firsts = np.where(is_copy, np.minimum(firsts, first[ties]), firsts)
    return firsts
