"""Plot what each new measurement is worth, and what the best are worth together."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_gphmc.common.types import Array
from pymc_gphmc.plots._canvas import BLUE, RED, axes_for, label_ticks

_SHARE = "share of the variance removed"


def data_worth(result: xr.Dataset, *, axes: Any = None) -> Array:
    """Plot each candidate's worth, beside the cumulative worth of the best ones.

    Candidates on two dims are drawn as a map, and others in a row with their 95% intervals. The
    best are numbered in the order to take them.

    Parameters
    ----------
    result : xarray.Dataset
        What `pymc_gphmc.data_worth` returns.
    axes : array of matplotlib.axes.Axes, optional
        Of shape (2,).

    Returns
    -------
    ndarray of matplotlib.axes.Axes, of shape (2,)
    """
    if not isinstance(result, xr.Dataset) or "worth" not in result:
        raise TypeError(f"Plot the result of data_worth(draws, ...), not {type(result).__name__}.")
    grid = axes_for(axes, (2,), (10, 3.8))
    left, right = grid
    worth = result["worth"]
    ranks = result["picked"].values.ravel()
    places = np.flatnonzero(ranks)
    if worth.ndim == 2:
        image = left.imshow(worth, "Blues", vmin=0)
        left.figure.colorbar(image, ax=left, label=_SHARE)
        for axis, dim in zip((left.yaxis, left.xaxis), worth.dims, strict=True):
            label_ticks(axis, worth.get_index(dim))
            axis.set_label_text(dim, parse_math=False)
        y, x = np.unravel_index(places, worth.shape)
    else:
        _with_intervals(left, result, "worth")
        if worth.ndim == 1:
            label_ticks(left.xaxis, worth.get_index(worth.dims[0]))
        left.set_xlabel(", ".join(map(str, worth.dims)), parse_math=False)
        x, y = places, worth.values.ravel()[places]
    left.plot(x, y, "o", color=RED, zorder=3)
    for rank, *place in zip(ranks[places], x, y, strict=True):
        left.annotate(str(rank), place, (4, 4), textcoords="offset points", color=RED)
    _with_intervals(right, result, "cumulative_worth")
    label_ticks(right.xaxis, result["best"].to_pandas().array)
    right.set_xlabel("together with those before it")
    return grid


def _with_intervals(ax: Any, result: xr.Dataset, name: str) -> None:
    values, lower, upper = (result[name + end].values.ravel() for end in ("", "_lower", "_upper"))
    ax.errorbar(range(len(values)), values, (values - lower, upper - values), fmt="o", color=BLUE)
    ax.set_ylabel(_SHARE)
    ax.set_ylim(bottom=0)
