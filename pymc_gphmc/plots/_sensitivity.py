"""Plot which inputs matter, and which parameters the data have informed."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps

from pymc_gphmc.common.types import Array
from pymc_gphmc.plots._canvas import BLUE, axes_for, label_ticks


def sensitivity(indices: xr.Dataset, *, axes: Any = None) -> Array:
    """Plot each input's total Sobol index for each output, beside each parameter's contraction.

    The contraction is the share of a parameter's prior variance that the data have removed. An
    index that `pymc_gphmc.sensitivity` withheld is grey.

    Parameters
    ----------
    indices : xarray.Dataset
        What `pymc_gphmc.sensitivity` returns, or a part of it.
    axes : array of matplotlib.axes.Axes, optional
        Of shape (2,).

    Returns
    -------
    ndarray of matplotlib.axes.Axes, of shape (2,)
    """
    if not isinstance(indices, xr.Dataset):
        raise TypeError(f"Plot the result of sensitivity(surrogate), not {type(indices).__name__}.")
    outputs, inputs, parameters = (
        np.ravel(indices[dim]) for dim in ("output", "input", "parameter")
    )
    grid = axes_for(axes, (2,), (10, 2 + 0.22 * min(len(parameters), 64)))
    left, right = grid
    total = indices["total"].values.reshape(len(outputs), -1).T
    colours = colormaps["Blues"].with_extremes(bad="0.7")
    image = left.imshow(total, colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    left.figure.colorbar(image, ax=left, label="total Sobol index")
    label_ticks(left.xaxis, outputs)
    left.set_yticks(range(len(inputs)), inputs, parse_math=False)
    right.barh(range(len(parameters)), indices["contraction"], color=BLUE)
    right.set_yticks(range(len(parameters)), parameters, parse_math=False)
    right.set(xlabel="contraction from prior to posterior", ylim=(len(parameters) - 0.5, -0.5))
    right.set_xlim(right=1)
    return grid
