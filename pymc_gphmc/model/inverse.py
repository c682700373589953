"""From inputs back to positions, to reuse runs made under another prior or noise model."""

from collections.abc import Sequence

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.simulator.digits import rounding
from pymc_gphmc.simulator.runs import Run

_FEW = 64


@own_algebra()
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

    for _ in range(40):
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
    allowed = 1e-6 + lost * [not run.is_exact for run in runs]
    is_found = np.abs(misses(np.arange(len(wanted)), positions)).max(axis=1) < allowed
    return [(positions[i], runs[i]) for i in np.flatnonzero(is_found).tolist()]


def _slopes(factorisation: Factorisation, positions: Array, scale: Array) -> Array:
    """The Jacobians (B, d, D) of the scaled inputs."""
    cotangents = np.eye(len(scale)) / scale
    rows = [
        factorisation.pullback(positions, np.tile(row, (len(positions), 1)))[1]
        for row in cotangents
    ]
    return np.nan_to_num(np.stack(rows, axis=1), posinf=0, neginf=0)
