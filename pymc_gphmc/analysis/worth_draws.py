"""Find variables among the joint draws of a forecast, a trace or a dataset."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gphmc.analysis.forecast_checks import POOR, added_error
from pymc_gphmc.common.messages import listed, log, warn

# The groups that hold draws, in the order in which a name is looked for. The prior's draws have
# nothing to do with the posterior's, and so serve only where there are no others.
_FITTED = "predictions", "posterior_predictive", "parameters", "posterior"
_UNFITTED = "prior_predictive", "prior"
_DRAW_DIMS = ["chain", "draw"]
_HARMLESS = 0.03  # the emulator's error, in standard deviations, that may be left in the draws


class JointDraws:
    """The variables of a forecast, a trace, a dataset or a data frame, by name."""

    def __init__(self, draws: Any) -> None:
        if isinstance(draws, pd.DataFrame):
            draws = xr.Dataset(draws.reset_index(drop=True).rename_axis("draw"))
        self._source = draws
        self._groups = _groups(draws, _FITTED) or _groups(draws, _UNFITTED) or {"": draws}
        if not all(hasattr(group, "data_vars") for group in self._groups.values()):
            raise TypeError(
                "data_worth needs a forecast, a trace, an xarray.Dataset or a DataFrame, not "
                f"{type(draws).__name__}."
            )

    def parameters(self, model: pm.Model | None, measures: Sequence[str]) -> list[str]:
        """Return the parameters' names or, if nothing tells which they are, all but `measures`."""
        if "parameters" in self._groups:
            return [*self._groups["parameters"].data_vars]
        names = [*[*self._groups.values()][-1].data_vars]
        if model and (free := [rv.name for rv in model.free_RVs if rv.name in names]):
            if "predictions" in self._groups or "posterior_predictive" in self._groups:
                return free
            names = free
        names = [name for name in names if name not in measures] or names
        log.info("The target is %s.", listed(names))
        return names

    def read(self, names: Sequence[str]) -> list[xr.DataArray]:
        """Return the variables at the draws that they share, with the one leading dim `sample`.

        A forecast's variables come without the emulator's added error, if they can.
        """
        groups = [*map(self._group_of, names)]
        arrays = [group[name] for group, name in zip(groups, names, strict=True)]
        errors = {
            name: group[name].attrs.get("held_out_error", float(group["held_out_error"].max()))
            for group, name in zip(groups, names, strict=True)
            if "held_out_error" in group.coords
        }
        plain = getattr(self._source, "without_added_error", {})
        is_plain = all(_is_version(plain, each) for each in arrays if each.name in errors)
        _warn_of_emulator(errors, is_plain=is_plain)
        if is_plain:
            arrays = [plain[each.name] if each.name in errors else each for each in arrays]
        return _stacked(arrays)

    def _group_of(self, name: str) -> Any:
        for group in self._groups.values():
            if name in group.data_vars:
                return group
        known = [str(each) for group in self._groups.values() for each in group.data_vars]
        raise ValueError(
            f"The draws have no variable called {name!r}, only {listed(known)}. A forecast has "
            "its var_names, and the parameters as long as you pass the whole of it."
        )


def _groups(draws: Any, names: Sequence[str]) -> dict[str, Any]:
    groups = {name: getattr(draws, name, None) for name in names}
    return {name: group for name, group in groups.items() if hasattr(group, "data_vars")}


def _is_version(plain: Any, array: xr.DataArray) -> bool:
    """Return whether `plain` has this variable of a forecast, which a user may have redefined."""
    if array.name not in plain or (other := plain[array.name]).sizes != array.sizes:
        return False
    return added_error(array, other) <= other.attrs["largest_added_error"]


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


def _stacked(arrays: list[xr.DataArray]) -> list[xr.DataArray]:
    """Return `arrays` at the draws that they share, in the chains' order along the dim `sample`."""
    dims = [dim for dim in _DRAW_DIMS if dim in arrays[0].dims] or ["sample"]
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
        rest = "sample", *array.dims[len(dims) :]
        stacked.append(xr.DataArray(array.values.reshape(shape), coords, rest, array.name))
    return stacked
