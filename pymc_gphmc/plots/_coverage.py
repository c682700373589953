"""Plot how often the emulator's error bars contain the true outputs."""

import math

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import binom, norm

from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.plots._canvas import BLUE, axes_for

_LEVEL, _MAX_HELD_OUT = 0.9, 100  # the intervals' probability, and the most runs that are held out
_MAX_LABELS = 30


def coverage(surrogate: Surrogate, *, ax: Axes | None = None) -> Axes:
    """Plot, for each output, the share of held-out runs within the emulator's 90% interval.

    The held-out runs are the latest ones near the posterior: about a quarter of those, and at most
    100. They are taken out of the emulator's fit for this plot.

    Parameters
    ----------
    surrogate : Surrogate
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    evaluations = surrogate.exploration.evaluations
    density = surrogate.exploration.q.density
    floor = min(mode.draws.logp.min() for mode in surrogate.exploration.q.modes)
    floor = min(floor, np.quantile(evaluations.logp, 0.9, method="higher"))
    near = [i for i, e in enumerate(evaluations) if e.logp >= floor and e.run and e.run.is_real]
    rows = np.array(near[-min(_MAX_HELD_OUT, len(near) // 4 + 1) :])
    held_out = evaluations.runs.take(rows)
    with sampler_arithmetic():
        emulator = density.emulator.without(rows, evaluations.runs)
        errors = np.abs(held_out.outputs - emulator.predict(held_out.inputs).outputs)
        spread = emulator.output_std(held_out.inputs, evaluations.runs)
    shares = np.mean(errors <= norm.ppf(0.5 + _LEVEL / 2) * spread, axis=0)
    axes: Axes = axes_for(ax, (), (5.5, 3.4))
    band = np.array(binom.interval(0.95, len(rows), _LEVEL)) / len(rows)
    axes.axhspan(*band, color="0.9", label="expected of honest intervals")
    axes.plot(shares, "o", color=BLUE, markersize=4)
    axes.set(xlabel="output", ylabel="share within the 90% interval", ylim=(0, 1.03))
    names = density.factorisation.simulator.names
    if names.output_coords and len(shares) <= _MAX_LABELS:
        labels = names.output_labels(held_out[0].shapes)
        axes.set_xticks(range(len(labels)), labels, rotation=90, parse_math=False)
    elif names.has_named_outputs:
        edges = np.cumsum([0, *map(math.prod, held_out[0].shapes)]) - 0.5
        axes.set_xticks((edges[:-1] + edges[1:]) / 2, names.outputs, parse_math=False)
        axes.vlines(edges[1:-1], 0, 1.03, color="0.7", linewidth=0.8)
    axes.set_title(f"{len(rows)} held-out runs", size="medium")
    axes.legend(loc="lower right", fontsize="small")
    return axes
