"""Provide what the plots share: axes, marker styles, labels and the calls to show."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluations

# These are from Okabe and Ito's palette, which readers who are colour-blind can tell apart.
BLUE, ORANGE, RED = "#0072b2", "#e69f00", "#d55e00"
_MAX_TICKS = 12

CALLS: dict[str, Any] = {"s": 10, "facecolors": "none", "edgecolors": "black", "linewidths": 0.6}
FAILURES: dict[str, Any] = {"s": 28, "marker": "x", "color": RED, "linewidths": 1.3, "zorder": 3}


def axes_for(axes: Any, shape: tuple[int, ...], size: tuple[float, float]) -> Any:
    """Return the user's `axes` in this `shape` or, given None, a new figure's of `size` inches."""
    if axes is None:
        axes = plt.subplots(*(1, 1, *shape)[-2:], figsize=size, layout="constrained")[1]
    elif np.size(axes) != np.prod(shape):
        wanted = " x ".join(map(str, shape)) or "1"
        raise ValueError(f"This plot needs {wanted} axes, and was given {np.size(axes)}.")
    return np.reshape(np.asarray(axes, dtype=object), shape)[()]


def label_ticks(axis: Any, labels: Any) -> None:
    """Label an axis whose places are 0, 1, ... with as many of `labels` as there is room for."""
    ticks = np.arange(len(labels))[:: 1 + (len(labels) - 1) // _MAX_TICKS]
    texts = pd.Index(labels[ticks]).to_flat_index().astype(str)
    is_crowded = axis.axis_name == "x" and max(map(len, texts)) * len(ticks) > 3 * _MAX_TICKS
    slant = {"rotation": 60, "ha": "right"} if is_crowded else {}
    axis.set_ticks(ticks, texts, parse_math=False, **slant)


def shown_calls(surrogate: Surrogate) -> tuple[Evaluations, Array]:
    """Return the calls that were learnt from or that failed, and a mask of the failed ones."""
    held_out = "audit" if surrogate.last_audit else None
    evaluations = surrogate.exploration.evaluations.real
    shown = Evaluations(e for e in evaluations if e.run and (e.failure or e.run.phase != held_out))
    return shown, np.array([evaluation.failure is not None for evaluation in shown])


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """Return a name by index, such as `k[0]`, for each element of a variable.

    A user can choose an element by index even where the model has coords.
    """
    return [f"{name}{list(index) or ''}" for index in np.ndindex(shape)]


def padded_range(values: Array, share: float) -> tuple[float, float]:
    """Return the range of `values`, extended on each side by a `share` of its length."""
    margin = share * (np.ptp(values) or 1.0)
    return float(values.min() - margin), float(values.max() + margin)
