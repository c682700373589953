"""Cut measured variables into candidates, each with its draws, its label and its cost."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gphmc.common.messages import listed, printable
from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import labels

_MAX_SERIES = 1000  # numbers in one candidate


class Candidates(NamedTuple):
    """The measurements among which to choose.

    Attributes
    ----------
    draws : list of ndarray of shape (n, p)
        Each candidate's numbers at each draw. A candidate that is NaN throughout has none.
    variables : list of str
        The name of each candidate's variable.
    grid : xarray.DataArray
        The candidates' labels, on the dims and coords that the result is to have.
    """

    draws: list[Array]
    variables: list[Any]
    grid: xr.DataArray

    @classmethod
    def of(cls, measures: Sequence[xr.DataArray], series: Sequence[str]) -> Self:
        """Return a candidate for each element of the `measures`, or each series along some dims."""
        dims = [str(dim) for measure in measures for dim in measure.dims[1:]]
        if unknown := [dim for dim in series if dim not in dims]:
            raise ValueError(f"series={unknown[0]!r} is not among the measure's dims, {dims}.")
        draws: list[Array] = []
        variables = []
        names = []
        for measure in measures:
            along = [dim for dim in series if dim in measure.dims]
            grid = measure.isel(dict.fromkeys(["sample", *along], 0), drop=True)
            values = numbers(measure.transpose("sample", *grid.dims, *along))
            parts = values.reshape(len(values), grid.size, -1).swapaxes(0, 1)
            if parts.shape[2] > _MAX_SERIES:
                raise ValueError(
                    f"A series of {measure.name} has {parts.shape[2]:,} numbers, and the limit is "
                    f"{_MAX_SERIES:,}. Average neighbouring ones."
                )
            draws += [part[:, ~np.isnan(part[0])] for part in parts]
            variables += [measure.name] * grid.size
            coords = {str(measure.name): [[*map(str, grid[dim].values)] for dim in grid.dims]}
            names += labels(coords, [grid.shape], coords)
        if len(measures) > 1:
            return cls(draws, variables, xr.DataArray(names, {"candidate": names}))
        own = grid[grid.dims[0]].values if grid.ndim == 1 else np.reshape(names, grid.shape)
        return cls(draws, variables, grid.copy(data=own))

    def costs(self, cost: Any) -> Array:
        """Return each candidate's cost, which is infinite for one that cannot be measured."""
        grid = self.grid
        if isinstance(cost, xr.DataArray) and {*cost.dims} <= {*grid.dims}:
            cost = cost.reindex_like(grid).broadcast_like(grid).transpose(*grid.dims)
        elif isinstance(cost, Mapping | pd.Series):
            cost = pd.Series(cost, dtype=float)
            own = cost.reindex(grid.values.ravel()).to_numpy()
            cost = np.where(np.isnan(own), cost.reindex(self.variables), own).reshape(grid.shape)
        elif (
            hasattr(cost, "dims")
            or hasattr(cost, "columns")
            or np.shape(cost) not in ((), grid.shape)
        ):
            raise ValueError(
                f"The candidates have the dims {dict(grid.sizes)}. Give cost as an array of that "
                "shape, a DataArray on those dims, or a dict from labels to costs."
            )
        costs = np.broadcast_to(np.asarray(cost, float), grid.shape).ravel()
        costs = np.where([each.size for each in self.draws], costs, np.inf)
        if wrong := [*map(str, grid.values.ravel()[~(costs > 0)])]:
            raise ValueError(
                f"Every candidate needs a positive cost, and {listed(wrong)} has none."
            )
        return costs

    def named(self, chosen: Sequence[int]) -> dict[str, Any]:
        """Return the labels of the `chosen` candidates: whole and, on a grid, along each dim."""
        grid = self.grid
        named = {"best": grid.values.ravel()[chosen]}
        if grid.ndim > 1:
            for dim, places in zip(grid.dims, np.unravel_index(chosen, grid.shape), strict=True):
                named[f"best_{dim}"] = grid[dim].values[places]
        return named


def numbers(array: xr.DataArray) -> Array:
    """Return the draws as a matrix (n, k), or raise unless each column is finite or wholly NaN."""
    if array.dtype.kind not in "biuf":
        raise TypeError(printable(f"{array.name} must hold numbers, not {array.dtype}."))
    values = array.values.reshape(len(array), -1).astype(float)
    is_gap = ~np.isfinite(values) & ~np.isnan(values).all(axis=0)
    if n_gaps := is_gap.any(axis=1).sum():
        raise ValueError(
            f"{printable(str(array.name))} is NaN or infinite in {n_gaps:,} of the {len(values):,} "
            "draws. If that is an outcome, as with a dry well, give it a number. If not, drop "
            "those draws."
        )
    return values
