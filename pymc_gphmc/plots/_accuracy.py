"""Plot the surrogate's accuracy on held-out calls."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from pymc_gphmc.api.campaign.campaign import Campaign
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.plots._canvas import BLUE, FAILURES, ORANGE, axes_for, padded_range
from pymc_gphmc.state.validation import POOR_ERROR, Validation

_SMALLEST_ERROR = 1e-12  # nats: the smallest error that is drawn, as a log scale cannot show zero


def learning(surrogate: Surrogate | Campaign, *, ax: Axes | None = None) -> Axes:
    """Plot the surrogate's error on each new batch, against the calls made before that batch.

    Parameters
    ----------
    surrogate : Surrogate or Campaign
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if isinstance(surrogate, Campaign):
        rounds = surrogate.progress
        calls = (rounds["told"].cumsum() - rounds["told"]).to_numpy()
        errors = rounds["error"].to_numpy(float)
    else:
        calls, errors = np.transpose(
            [(each.n_calls, each.error) for each in _validations_of(surrogate)]
        )
    axes: Axes = axes_for(ax, (), (5.5, 3.8))
    n_searching = min(calls[~np.isnan(errors)], default=calls.max(initial=1))
    axes.axvspan(0, n_searching, color="0.92", label="search and first calls")
    axes.plot(calls, np.maximum(errors, _SMALLEST_ERROR), "o-", color=BLUE, label="on new calls")
    if isinstance(surrogate, Surrogate) and (audit := surrogate.last_audit):
        point = surrogate.n_calls - len(audit.actual), max(audit.error, _SMALLEST_ERROR)
        axes.plot(*point, "D", color=ORANGE, label="audit")
    axes.axhline(POOR_ERROR, color="0.4", linestyle=":", label="poor above this")
    axes.set(xlabel="calls made", ylabel="error of the log density (nats)", yscale="log")
    axes.set_xlim(left=0)
    axes.legend(fontsize="small")
    return axes


def predictions(surrogate: Surrogate, *, ax: Axes | None = None) -> Axes:
    """Plot the predicted log density against the true one, on held-out calls.

    The calls are those of the last audit or, if there was none, of the last batch of the
    exploration. A call is marked on the left edge if its true density was zero, or far below every
    prediction.

    Parameters
    ----------
    surrogate : Surrogate
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    batch = surrogate.last_audit or _validations_of(surrogate)[-1]
    axes: Axes = axes_for(ax, (), (4.5, 4.3))
    actual = batch.actual
    predicted = batch.predicted
    is_on_scale = actual > predicted[np.isfinite(predicted)].min() - 5
    both = np.r_[actual[is_on_scale], predicted]
    limits = padded_range(both[np.isfinite(both)], 0.06)
    axes.plot(limits, limits, color="0.6", linewidth=1, zorder=0)
    for rows, colour, marker, label in (
        (is_on_scale & ~batch.is_typical, ORANGE, "^", "in the tails"),
        (is_on_scale & batch.is_typical, BLUE, "o", "typical draws"),
    ):
        axes.scatter(actual[rows], predicted[rows], 18, colour, marker=marker, label=label)
    if (off_scale := predicted[~is_on_scale]).size:
        edge = np.full_like(off_scale, limits[0])
        axes.scatter(edge, off_scale, clip_on=False, label="off the scale, or zero", **FAILURES)
    source = "The audit" if surrogate.last_audit else "The last batch"
    axes.set(xlim=limits, ylim=limits, xlabel="true log density", ylabel="predicted log density")
    axes.set_title(f"{source}: {len(actual)} calls, error {batch.error:.2g} nats", size="medium")
    axes.legend(loc="lower right", fontsize="small")
    return axes


def _validations_of(surrogate: Surrogate) -> Sequence[Validation]:
    """Return the surrogate's tests on held-out batches, or raise if there are none."""
    if not surrogate.exploration.validations:
        raise ValueError(
            "The budget ran out before the surrogate could be tried on new calls, so there is "
            "nothing to plot. Give it more with surrogate.refine(max_calls=...)."
        )
    return surrogate.exploration.validations
