"""Cut measured variables into candidates, each with its draws, its label and its cost."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gphmc.common.messages import listed
from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import labels, plain_label

_MAX_SERIES = 1000  # numbers in one candidate
_MAX_LEVELS = 100
_MAX_GAP = 1e6  # between two neighbouring values, over the sum of all the other gaps


class Candidates(NamedTuple):
    """The measurements among which to choose.

    Attributes
    ----------
    draws : list of ndarray of shape (n, p)
        Each candidate's `standardised` numbers. A candidate that is NaN throughout has none.
    variables : list of str
        The name of each candidate's variable.
    labels : pandas.Index
    grid : xarray.DataArray
        An array on the dims and coords that the result is to have.
    """

    draws: list[Array]
    variables: list[str]
    labels: pd.Index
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
            grid = measure[0].isel(dict.fromkeys(along, 0), drop=True)
            values = measure.transpose(..., *grid.dims, *along).values
            parts = values.reshape(len(values), grid.size, -1).swapaxes(0, 1)
            if parts.shape[2] > _MAX_SERIES:
                raise ValueError(
                    f"A series of {measure.name} has {parts.shape[2]:,} numbers, and the limit is "
                    f"{_MAX_SERIES:,}. Average neighbouring ones."
                )
            draws += [standardised(part, measure.name) for part in parts]
            variables += [str(measure.name)] * grid.size
            coords = {str(measure.name): [[*map(str, grid.get_index(dim))] for dim in grid.dims]}
            names += labels(coords, [grid.shape], coords)
        if len(measures) > 1:
            grid = xr.DataArray(names, {"candidate": names})
        own = grid.get_index(grid.dims[0]).to_flat_index() if grid.ndim == 1 else pd.Index(names)
        return cls(draws, variables, own, grid)

    def costs(self, cost: Any) -> Array:
        """Return each candidate's cost, which is infinite for one that cannot be measured."""
        grid = self.grid
        if isinstance(cost, pd.Series) and 1 < cost.index.nlevels == grid.ndim:
            cost = cost.to_xarray()
        if isinstance(cost, xr.DataArray) and {*cost.dims} <= {*grid.dims}:
            cost = cost.reindex_like(grid).broadcast_like(grid).transpose(*grid.dims).values
        elif isinstance(cost, Mapping | pd.Series):
            cost = self._costs_by_label(pd.Series(cost, dtype=float)).reshape(grid.shape)
        if isinstance(cost, xr.DataArray | pd.DataFrame) or np.shape(cost) not in ((), grid.shape):
            raise ValueError(
                f"The candidates have the dims {dict(grid.sizes)}. Give cost as an array of that "
                "shape, a DataArray on those dims, or a dict from labels to costs."
            )
        costs = np.broadcast_to(np.asarray(cost, float), grid.shape).ravel()
        costs = np.where([each.size for each in self.draws], costs, np.inf)
        if wrong := [*map(str, self.labels[~(costs > 0)])]:
            raise ValueError(f"The cost of {listed(wrong)} is missing, or is not above zero.")
        return costs

    def _costs_by_label(self, cost: pd.Series) -> Array:
        """Return each candidate's own cost, or else its variable's, or else NaN."""
        known = {*self.labels}
        spellings = {plain_label(str(label)): label for label in self.labels}
        cost = cost.rename(
            lambda key: key if key in known else spellings.get(plain_label(str(key)), key)
        )
        own = cost.reindex(self.labels).to_numpy()
        defaults = cost.reindex(self.variables).to_numpy()
        unknown = [*map(str, cost.index.difference([*known, *self.variables], sort=False))]
        if unknown and not np.isnan(defaults).all():  # Otherwise a misspelt label has no cost.
            raise ValueError(f"cost names {listed(unknown)}, and no candidate has such a label.")
        return np.where(np.isnan(own), defaults, own)

    def named(self, chosen: Sequence[int]) -> dict[str, Array]:
        """Return the labels of the `chosen` candidates: whole and, on a grid, along each dim."""
        grid = self.grid
        named = {"best": self.labels[chosen].to_numpy()}
        if grid.ndim > 1:
            for dim, places in zip(grid.dims, np.unravel_index(chosen, grid.shape), strict=True):
                named[f"best_{dim}"] = grid.get_index(dim)[places].to_numpy()
        return named


def standardised(draws: Array, name: object) -> Array:
    """Return the `draws` (n, k) of a variable as centred columns, with a variance of 1 for each.

    Text is a category, whose levels' indicators share that variance. A constant column becomes
    zero, and one that is NaN throughout is left out.
    """
    is_missing = pd.isna(draws) | (np.isinf(draws) if draws.dtype.kind == "f" else False)
    is_kept = ~pd.isna(draws).all(axis=0)
    if n_gaps := is_missing[:, is_kept].any(axis=1).sum():
        raise ValueError(
            f"{name!r} is NaN or infinite in {n_gaps:,} of the {len(draws):,} draws. If that is an "
            "outcome, as with a dry well, give it a number. If not, drop those draws."
        )
    columns = [np.zeros((len(draws), 0))]
    for column in draws.T[is_kept]:
        if draws.dtype.kind in "biuf":
            values = column.astype(float)[:, None]
        elif (values := pd.get_dummies(column).to_numpy(float)).shape[1] > _MAX_LEVELS:
            raise TypeError(f"{name!r} must hold numbers, or at most {_MAX_LEVELS} categories.")
        if np.sqrt(values.var(axis=0).sum()) <= 1e-13 * abs(values).max():
            columns.append(0 * values)
        else:
            values = _closed_up(values)
            columns.append((values - values.mean(axis=0)) / np.sqrt(values.var(axis=0).sum()))
    return np.hstack(columns)


def _closed_up(values: Array) -> Array:
    """Return `values`, shifted, and with a fill value such as -1e30 brought nearer to the others.

    Centring would otherwise round all the others to one number.
    """
    levels, places = np.unique(values, return_inverse=True)
    gaps = np.diff(levels)
    widest = _MAX_GAP * np.sort(gaps)[:-1].sum() or np.inf
    return np.r_[0, np.minimum(gaps, widest).cumsum()][places.reshape(values.shape)]
