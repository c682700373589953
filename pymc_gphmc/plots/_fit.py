"""Plot the data beside the model's predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.predictive_check import MAX_DATA_POINTS, PredictiveCheck
from pymc_gphmc.model.series import Series
from pymc_gphmc.plots._canvas import BLUE, RED, axes_for

_MAX_SERIES = 6
_MAX_TICKS = 30


def fit(
    trace: Any,
    surrogate: Surrogate,
    *,
    var_names: str | Sequence[str] | None = None,
    axes: Any = None,
) -> Array:
    """Plot each observed variable with its posterior predictive bands, above its residuals.

    The predictions come from the emulator. A variable that `report` names as a misfit is red.

    A variable is drawn against its coordinate of times or numbers or, if it has none, against its
    indices. If it has other axes, each place along them gets a line of its own. Categories are
    labelled, and are never joined by a line.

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
    misfits = [misfit.name for misfit in check.misfits()]
    keys = {series.name: key for key, series in check.series.items()}
    names = [var_names] if isinstance(var_names, str) else var_names
    names = names or list(dict.fromkeys([*misfits, *keys]))[:_MAX_SERIES]
    chosen = [keys.get(name, name) for name in names]
    if not chosen or not check.rows.keys() >= set(chosen):
        raise ValueError(
            f"The series that can be plotted are {list(keys)}. That takes an observed "
            "variable whose distribution PyMC can draw from, a surrogate of predictions and not of "
            f"a log-likelihood, and at most {MAX_DATA_POINTS:,} observations."
        )
    grid = axes_for(axes, (2, len(names)), (1 + 4 * len(names), 5))
    for key, (above, below) in zip(chosen, grid.T, strict=True):
        name = check.series[key].name
        above.set_title(name + " does not fit" * (name in misfits), size="medium", parse_math=False)
        _draw(check, key, RED if name in misfits else "black", above, below)
    grid[0, 0].legend(fontsize="small")
    grid[1, 0].set_ylabel("residual (standard deviations)")
    return grid


def _draw(check: PredictiveCheck, key: str, colour: str, above: Any, below: Any) -> None:
    """Draw one variable's data and bands on the axes `above`, and its residuals `below`."""
    series = check.series[key]
    rows = check.rows[key]
    residuals = check.residuals(key)
    x, lines = _lay_out(series, below)
    lone = np.setdiff1d(range(len(x)), np.concatenate([[], *lines]))
    for share in 0.9, 0.5:
        band = np.nanquantile(rows[1:], [0.5 - share / 2, 0.5 + share / 2], axis=0)
        style = {"color": BLUE, "alpha": 0.7 - share / 2}
        marks = [above.fill_between(x[line], *band[:, line], **style) for line in lines]
        if len(lone):
            marks.append(above.vlines(x[lone], *band[:, lone], linewidth=5, **style))
        marks[0].set_label(f"{share:.0%} of predictions")
    above.plot(x, rows[0], ".", color=colour, label="data")
    below.axhspan(-2, 2, color="0.92")
    below.axhline(0, color="0.6", linewidth=1)
    for line in lines:
        below.plot(x[line], residuals[line], color=colour, linewidth=0.6)
    below.plot(x, residuals, ".", color=colour)
    if len(lines) > 1:
        worst = np.abs(residuals).argmax()
        point = x[worst], residuals[worst]
        label = series.labels[worst]
        below.annotate(label, point, size="x-small", ha="center", va="bottom", parse_math=False)
    below.margins(y=0.1)
    above.set_xlim(below.get_xlim())
    above.tick_params(bottom=False, labelbottom=False)


def _lay_out(series: Series, ax: Any) -> tuple[Array, list[Array]]:
    """Label `ax`, and return each observation's x value and the indices of each line to draw."""
    ordered = {
        axis: scale
        for axis, scale in enumerate(series.scales)
        if scale is not None and scale.size > 1
    }
    if not ordered:
        x = np.arange(len(labels := series.labels))
        ticks = x[:: 1 + (len(x) - 1) // _MAX_TICKS]
        texts = [label[len(series.name) + 1 : -1] for label in labels[ticks]]
        ax.set_xticks(ticks, texts, rotation=90, size="small", parse_math=False)
        ax.set_xlabel(", ".join(filter(None, series.dims)), parse_math=False)
        return x, []
    axis = max(ordered, key=lambda axis: (ordered[axis].dtype.kind in "mM", len(ordered[axis])))
    scale = ordered[axis]
    title = series.dims[axis] or "observation"
    if scale.dtype.kind == "m":
        scale = scale / np.timedelta64(1, "h")
        title = f"{title} (hours)"
    if scale.dtype.kind == "M":
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    ax.set_xlabel(title, parse_math=False)
    lines = [line[line >= 0] for line in series.lines(axis) if np.sum(line >= 0) > 1]
    has_ties = len(np.unique(scale)) < len(scale)
    return scale[np.nonzero(series.is_seen)[axis]], [] if has_ties else lines
