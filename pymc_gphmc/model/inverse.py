"""Map runs' inputs back to positions, to reuse runs made under another prior or noise model."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.run import Run

_FEW = 64  # the number of inputs up to which each run gets a Jacobian of its own
_N_LEVELS = 32  # values that are tried on either side of an integer's present value


@sampler_arithmetic()
def locate(
    factorisation: Factorisation, runs: Sequence[Run], guess: Array
) -> list[tuple[Array, Run]]:
    """Return each run paired with a position near `guess` that gives the run's inputs.

    The positions are found by a damped Gauss-Newton method. A run that has none is left out.
    """
    if not runs or not factorisation.simulator.n_inputs:
        return []
    wanted = np.array([run.inputs for run in runs])
    scale = np.abs(wanted).max(axis=0) + 1e-300
    positions = np.tile(guess, (len(wanted), 1))
    damping = np.ones(len(wanted))
    pending = np.arange(len(wanted))

    def residuals(rows: Array, trial: Array) -> Array:
        return np.nan_to_num((wanted[rows] - factorisation.before(trial)[0]) / scale, nan=1e100)

    integers = np.flatnonzero(factorisation.joint & ~factorisation.layout.continuous).tolist()
    for attempt in range(40):
        for column in integers if attempt % 10 == 0 else ():
            positions[pending] = _at_best_level(
                factorisation, positions[pending], column, partial(residuals, pending)
            )
        residual = residuals(pending, positions[pending])
        is_far = np.abs(residual).max(axis=1) > 1e-12
        pending = pending[is_far]
        residual = residual[is_far]
        if not pending.size:
            break
        # With many inputs, all runs share one Jacobian: a chord method.
        at = positions[pending] if len(scale) <= _FEW else positions[pending].mean(axis=0)[None]
        step = np.linalg.pinv(_input_jacobians(factorisation, at, scale)) @ residual[..., None]
        trial = positions[pending] + damping[pending, None] * step[..., 0]
        is_closer = np.sum(residuals(pending, trial) ** 2, axis=1) < np.sum(residual**2, axis=1)
        positions[pending[is_closer]] = trial[is_closer]
        damping[pending] = np.minimum(1, damping[pending] * np.where(is_closer, 3, 0.25))
    # A table's inputs are rounded, so they may slightly break a constraint such as a sum of one.
    rounding_error = np.linalg.norm(rounding(wanted, fewest=3) / scale, axis=1)
    allowed = 1e-6 + rounding_error * [not run.is_full_precision for run in runs]
    is_found = np.abs(residuals(np.arange(len(wanted)), positions)).max(axis=1) < allowed
    return [(positions[i], runs[i]) for i in np.flatnonzero(is_found).tolist()]


def _at_best_level(
    factorisation: Factorisation, positions: Array, column: int, residuals: Callable[[Array], Array]
) -> Array:
    """Return `positions` with the allowed value of an integer `column` that best fits the inputs.

    An integer has no gradient, so all nearby values are tried, and also a secant step.
    """
    unit = np.eye(1, positions.shape[1], column)
    residual = residuals(positions)
    slope = residual - residuals(positions + unit)
    secant = np.nan_to_num(np.sum(slope * residual, axis=1) / np.sum(slope**2, axis=1))
    best = positions
    least = np.full(len(positions), np.inf)
    for shift in np.rint(secant)[:, None], *sorted(range(-_N_LEVELS, _N_LEVELS + 1), key=abs):
        trial = positions + shift * unit
        squares = np.sum(residuals(trial) ** 2, axis=1)
        is_closer = (squares < least) & np.isfinite(factorisation.before(trial)[1])
        best = np.where(is_closer[:, None], trial, best)
        least = np.where(is_closer, squares, least)
    return best


def _input_jacobians(factorisation: Factorisation, positions: Array, scale: Array) -> Array:
    """Return the Jacobians (B, d, D) of the scaled inputs with respect to the position."""
    cotangents = np.eye(len(scale)) / scale
    rows = [
        factorisation.pullback(positions, np.tile(row, (len(positions), 1)))[1]
        for row in cotangents
    ]
    return np.nan_to_num(np.stack(rows, axis=1), posinf=0, neginf=0)
