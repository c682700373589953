"""Plot the draws, with the points at which the simulator was called."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.coords import variable_labels
from pymc_gphmc.plots._canvas import (
    BLUE,
    CALLS,
    FAILURES,
    axes_for,
    element_names,
    padded_range,
    shown_calls,
)

_MAX_COLUMNS = 6
_MAX_DOTS = 2000


class _Column(NamedTuple):
    """One scalar's values: in the draws, at the training calls and at the failed ones."""

    label: str
    position: str
    draws: Array
    trained: Array
    failed: Array

    @property
    def limits(self) -> tuple[float, float]:
        return padded_range(np.nanquantile(self.draws, [0.001, 0.999]), 0.3)


def pairs(
    trace: Any,
    surrogate: Surrogate,
    *,
    var_names: str | Sequence[str] | None = None,
    axes: Any = None,
) -> Array:
    """Plot the draws of each pair of parameters, with the training calls and the failed calls.

    The axes are scaled to the draws, so most of the search's calls lie outside the plot.

    Parameters
    ----------
    trace : InferenceData or DataTree
        The draws, which may be exact or approximate.
    surrogate : Surrogate
    var_names : str or list of str, optional
        Variables, or elements by label or index, such as ``"k[sand]"`` or ``"k[0]"``. By default
        the first six free scalars.
    axes : array of matplotlib.axes.Axes, optional
        Of shape (n, n), for n scalars.

    Returns
    -------
    ndarray of matplotlib.axes.Axes, of shape (n, n)
    """
    columns = _columns(trace, surrogate, var_names)
    n = len(columns)
    grid = axes_for(axes, (n, n), (2 + 1.6 * n, 1.8 + 1.6 * n))
    for (row, column), ax in np.ndenumerate(grid):
        x = columns[column]
        y = columns[row]
        if column > row:
            ax.set_axis_off()
            continue
        if column == row:
            _draw_marginal(ax, x)
        else:
            _draw_joint(ax, x, y)
        ax.set_xlim(x.limits)
        ax.tick_params(labelbottom=row == n - 1, labelleft=column == 0 < row, labelsize="small")
        ax.set_xlabel(x.label if row == n - 1 else "", parse_math=False)
        ax.set_ylabel(y.label if column == 0 < row else "", parse_math=False)
    legend = grid[0, -1].legend(*grid[-1, 0].get_legend_handles_labels(), loc="upper right")
    for handle in legend.legend_handles:
        handle.set_alpha(1)
    return grid


def _draw_joint(ax: Axes, x: _Column, y: _Column) -> None:
    thinned = slice(None, None, 1 + (len(x.draws) - 1) // _MAX_DOTS)
    ax.scatter(x.draws[thinned], y.draws[thinned], 7, BLUE, alpha=0.3, lw=0, label="draws")
    ax.scatter(x.trained, y.trained, label="training calls", **CALLS)
    if len(x.failed):
        ax.scatter(x.failed, y.failed, label="failed calls", **FAILURES)
    ax.set_ylim(y.limits)


def _draw_marginal(ax: Axes, x: _Column) -> None:
    """Draw a histogram of the draws, above a rug of the calls."""
    counts, _, _ = ax.hist(x.draws, bins=48, range=x.limits, color=BLUE, alpha=0.6, label="draws")
    height = np.max(counts)
    ax.scatter(x.trained, np.full(len(x.trained), -0.05 * height), label="training calls", **CALLS)
    if n := len(x.failed):
        ax.scatter(x.failed, np.full(n, -0.12 * height), label="failed calls", **FAILURES)
    ax.set_yticks([])


def _columns(
    trace: Any, surrogate: Surrogate, var_names: str | Sequence[str] | None
) -> list[_Column]:
    """Return the scalars to plot, on the scale of the trace."""
    density = surrogate.exploration.q.density
    seen, is_failed = shown_calls(surrogate)
    inputs = seen.runs.inputs
    in_chains = _failed_inputs(trace, inputs.shape[1])
    variables: dict[str, list[_Column]] = {}
    for name, values in density.quantities(seen.positions).items():
        if name not in trace.posterior:
            continue
        draws = trace.posterior[name].values.reshape(-1, values[0].size).astype(float)
        shape = values.shape[1:]
        at_calls = values.reshape(len(seen), -1)
        labels = variable_labels(density.factorisation.model, name, shape)
        names = zip(labels, element_names(name, shape), strict=True)
        variables[name] = [
            _Column(
                *each, x, at[~is_failed], np.r_[at[is_failed], _values_at(at, inputs, in_chains)]
            )
            for each, x, at in zip(names, draws.T, at_calls.T, strict=True)
        ]
    if var_names is None:
        free = [rv.name for rv in density.factorisation.model.free_RVs if rv.name in variables]
        return _select_columns(variables, free or list(variables))[:_MAX_COLUMNS]
    return _select_columns(variables, [var_names] if isinstance(var_names, str) else var_names)


def _select_columns(variables: dict[str, list[_Column]], names: Sequence[str]) -> list[_Column]:
    """Return the scalars that `names` select, by variable, by label or by index."""
    columns = [column for each in variables.values() for column in each]
    choices = {c.position: [c] for c in columns} | {c.label: [c] for c in columns} | variables
    if not names or not choices.keys() >= set(names):
        raise ValueError(
            f"Cannot plot {list(names)}. The trace and the surrogate share {list(variables)}: "
            "name some of these, or elements of them such as 'theta[0]'."
        )
    return [column for name in names for column in choices[name]]


def _failed_inputs(trace: Any, n_inputs: int) -> Array:
    """Return the simulator's inputs (n, d) at the calls that failed in exact chains."""
    if not n_inputs or "failed_inputs" not in getattr(trace, "sample_stats", ()):
        return np.empty((0, n_inputs))
    inputs = trace.sample_stats["failed_inputs"].values.reshape(-1, n_inputs)
    return inputs[np.isfinite(inputs).all(axis=1)]


def _values_at(values: Array, inputs: Array, other_inputs: Array) -> Array:
    """Return a scalar's values at `other_inputs` if it is one of the inputs, or else NaN.

    The scalar is taken to be an input if its `values` equal a column of `inputs`.
    """
    is_same = np.isclose(inputs, values[:, None], rtol=1e-6, atol=0).all(axis=0)
    if not is_same.any():
        return np.full(len(other_inputs), np.nan)
    return other_inputs[:, is_same.argmax()]
