"""From inputs back to positions, to reuse runs made under another prior or noise model."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.run import Run

_FEW = 64
_N_LEVELS = 32  # on either side of an integer's value


@sampler_arithmetic()
def locate(
    factorisation: Factorisation, runs: Sequence[Run], guess: Array
) -> list[tuple[Array, Run]]:
    """Find positions near `guess` that give the runs' inputs. Those with none are left out."""
    if not runs or not factorisation.simulator.n_inputs:
        return []
    wanted = np.array([run.inputs for run in runs])
    scale = np.abs(wanted).max(axis=0) + 1e-300
    positions = np.tile(guess, (len(wanted), 1))
    damping, pending = np.ones(len(wanted)), np.arange(len(wanted))

    def misses(rows: Array, trial: Array) -> Array:
        return np.nan_to_num((wanted[rows] - factorisation.before(trial)[0]) / scale, nan=1e100)

    integers = np.flatnonzero(factorisation.joint & ~factorisation.layout.continuous).tolist()
    for attempt in range(40):
        for column in integers if attempt % 10 == 0 else ():
            positions[pending] = _at_best_level(
                factorisation, positions[pending], column, partial(misses, pending)
            )
        miss = misses(pending, positions[pending])
        is_far = np.abs(miss).max(axis=1) > 1e-12
        pending, miss = pending[is_far], miss[is_far]
        if not pending.size:
            break
        # With many inputs, all runs share one Jacobian: a chord method.
        at = positions[pending] if len(scale) <= _FEW else positions[pending].mean(axis=0)[None]
        step = np.linalg.pinv(_slopes(factorisation, at, scale)) @ miss[..., None]
        trial = positions[pending] + damping[pending, None] * step[..., 0]
        is_closer = np.sum(misses(pending, trial) ** 2, axis=1) < np.sum(miss**2, axis=1)
        positions[pending[is_closer]] = trial[is_closer]
        damping[pending] = np.minimum(1, damping[pending] * np.where(is_closer, 3, 0.25))
    # Inputs that are tied together, as fractions are, miss their tie by the digits that were lost.
    lost = np.linalg.norm(rounding(wanted, fewest=3) / scale, axis=1)
    allowed = 1e-6 + lost * [not run.is_full_precision for run in runs]
    is_found = np.abs(misses(np.arange(len(wanted)), positions)).max(axis=1) < allowed
    return [(positions[i], runs[i]) for i in np.flatnonzero(is_found).tolist()]


def _at_best_level(
    factorisation: Factorisation, positions: Array, column: int, misses: Callable[[Array], Array]
) -> Array:
    """`positions` with the allowed value in an integer `column` that leaves the least miss.

    No slope leads there. The values nearby are all tried, and so is the one that a secant gives.
    """
    unit = np.eye(1, positions.shape[1], column)
    miss = misses(positions)
    slope = miss - misses(positions + unit)
    secant = np.nan_to_num(np.sum(slope * miss, axis=1) / np.sum(slope**2, axis=1))
    best, least = positions, np.full(len(positions), np.inf)
    for shift in np.rint(secant)[:, None], *sorted(range(-_N_LEVELS, _N_LEVELS + 1), key=abs):
        trial = positions + shift * unit
        squares = np.sum(misses(trial) ** 2, axis=1)
        is_closer = (squares < least) & np.isfinite(factorisation.before(trial)[1])
        best = np.where(is_closer[:, None], trial, best)
        least = np.where(is_closer, squares, least)
    return best


def _slopes(factorisation: Factorisation, positions: Array, scale: Array) -> Array:
    """The Jacobians (B, d, D) of the scaled inputs."""
    cotangents = np.eye(len(scale)) / scale
    rows = [
        factorisation.pullback(positions, np.tile(row, (len(positions), 1)))[1]
        for row in cotangents
    ]
    return np.nan_to_num(np.stack(rows, axis=1), posinf=0, neginf=0)
