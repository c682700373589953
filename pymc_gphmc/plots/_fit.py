"""The data beside the model's predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.checks.misfit import MAX_OBSERVATIONS, PredictiveCheck
from pymc_gphmc.plots._canvas import BLUE, RED, axes_for
from pymc_gphmc.surrogate import Surrogate

_MAX_SERIES = 6


def fit(
    trace: Any,
    surrogate: Surrogate,
    *,
    var_names: str | Sequence[str] | None = None,
    axes: Any = None,
) -> Array:
    """Each observed variable among its posterior predictive bands, above its residuals.

    The predictions are the emulator's. A series that `report` names as a misfit is drawn in red,
    and one with several axes is flattened.

    Parameters
    ----------
    trace : InferenceData or DataTree
    surrogate : Surrogate
    var_names : str or list of str, optional
        Observed variables. By default the first six, with any misfits before the others.
    axes : array of matplotlib.axes.Axes, optional
        Of shape (2, n), for n variables.

    Returns
    -------
    ndarray of matplotlib.axes.Axes, of shape (2, n)
    """
    check = PredictiveCheck.of(surrogate.exploration, trace)
    blamed = [misfit.name for misfit in check.misfits()]
    names = [var_names] if isinstance(var_names, str) else var_names
    names = names or list(dict.fromkeys([*blamed, *check.rows]))[:_MAX_SERIES]
    if not names or not check.rows.keys() >= set(names):
        raise ValueError(
            f"The series that can be plotted are {list(check.rows)}. That takes an observed "
            "variable whose distribution PyMC can draw from, a surrogate of predictions and not of "
            f"a log-likelihood, and at most {MAX_OBSERVATIONS:,} observations."
        )
    grid = axes_for(axes, (2, len(names)), (1 + 4 * len(names), 5))
    for name, (above, below) in zip(names, grid.T, strict=True):
        rows = check.rows[name].reshape(len(check.positions), -1)
        places = np.arange(rows.shape[1])
        colour = RED if name in blamed else "black"
        for share in 0.9, 0.5:
            band = np.nanquantile(rows[1:], [0.5 - share / 2, 0.5 + share / 2], axis=0)
            above.fill_between(
                places, *band, color=BLUE, alpha=0.7 - share / 2, label=f"{share:.0%}"
            )
        above.plot(places, rows[0], ".", color=colour, label="data")
        above.set_title(name + " does not fit" * (name in blamed), size="medium", parse_math=False)
        below.axhspan(-2, 2, color="0.92")
        below.axhline(0, color="0.6", linewidth=1)
        below.plot(places, check.residuals(name).ravel(), ".-", color=colour, linewidth=0.6)
        below.set_xlabel("observation")
    grid[0, 0].legend(fontsize="small")
    grid[1, 0].set_ylabel("residual (standard deviations)")
    return grid
