"""The surrogate against calls that it had not seen."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from pymc_gphmc.api.campaign.campaign import Campaign
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.plots._canvas import BLUE, FAILURES, ORANGE, axes_for, padded_range
from pymc_gphmc.state.validation import POOR_ERROR, Validation

_ROUNDING = 1e-12


def learning(surrogate: Surrogate | Campaign, *, ax: Axes | None = None) -> Axes:
    """The surrogate's error on each new batch, against the calls made before that batch.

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
    axes.plot(calls, np.maximum(errors, _ROUNDING), "o-", color=BLUE, label="next batch")
    if isinstance(surrogate, Surrogate) and (audit := surrogate.last_audit):
        point = surrogate.n_calls - len(audit.actual), max(audit.error, _ROUNDING)
        axes.plot(*point, "D", color=ORANGE, label="audit")
    axes.axhline(POOR_ERROR, color="0.4", linestyle=":", label="poor above this")
    axes.set(xlabel="calls made", ylabel="error of the log density (nats)", yscale="log")
    axes.set_xlim(left=0)
    axes.legend(fontsize="small")
    return axes


def predictions(surrogate: Surrogate, *, ax: Axes | None = None) -> Axes:
    """The predicted log density against the true one, on calls that the surrogate had not seen.

    They are the last audit's or, without one, the last batch of exploration. A call that found
    no density, or far less than any was predicted to, is marked on the left edge.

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
    actual, predicted = batch.actual, batch.predicted
    is_found = actual > predicted[np.isfinite(predicted)].min() - 5
    both = np.r_[actual[is_found], predicted]
    limits = padded_range(both[np.isfinite(both)], 0.06)
    axes.plot(limits, limits, color="0.6", linewidth=1, zorder=0)
    for rows, colour, marker, label in (
        (is_found & ~batch.is_typical, ORANGE, "^", "in the tails"),
        (is_found & batch.is_typical, BLUE, "o", "typical draws"),
    ):
        axes.scatter(actual[rows], predicted[rows], 18, colour, marker=marker, label=label)
    if (lost := predicted[~is_found]).size:
        edge = np.full_like(lost, limits[0])
        axes.scatter(edge, lost, clip_on=False, label="off the scale, or zero", **FAILURES)
    source = "The audit" if surrogate.last_audit else "The last batch"
    axes.set(xlim=limits, ylim=limits, xlabel="true log density", ylabel="predicted log density")
    axes.set_title(f"{source}: {len(actual)} calls, error {batch.error:.2g} nats", size="medium")
    axes.legend(loc="lower right", fontsize="small")
    return axes


def _validations_of(surrogate: Surrogate) -> Sequence[Validation]:
    if not surrogate.exploration.validations:
        raise ValueError(
            "The budget ran out before the surrogate could be tried on new calls, so there is "
            "nothing to plot. Give it more with surrogate.refine(max_calls=...)."
        )
    return surrogate.exploration.validations
