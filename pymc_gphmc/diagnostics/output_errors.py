"""Test whether emulated outputs are accurate enough to be recorded in a trace.

An accurate log density does not show that they are.
"""

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity

JITTER = 1e-4  # of an array's largest number; a smaller spread may be the solver's own error
_MIN_RUNS = 6  # runs needed to tell what a usual error is
_OUTLIER_FACTOR = 10.0  # times the median error, above which a run is an outlier
_HARMLESS_ERROR = 0.3  # nats of error, below which no run is an outlier


def inaccurate_variables(density: SurrogateDensity, checks: Evaluations, limit: float) -> list[str]:
    """Return the names of the trace's variables whose `misplacement` exceeds `limit`.

    `checks` are new calls at draws from q, which give the variables' true values.
    """
    checks = checks.good
    if not checks or not density.factorisation.has_recorded_outputs:
        return []
    true = density.factorisation.quantities(checks.positions, checks.runs.outputs)
    emulated = density.quantities(checks.positions)
    return [name for name in true if np.any(misplacement(true[name], emulated[name]) > limit)]


def inaccurate_unread_outputs(
    density: SurrogateDensity, checks: Evaluations, limit: float
) -> list[str]:
    """Return the labels of the unread outputs whose `misplacement` at `checks` exceeds `limit`.

    An output is unread if the likelihood does not depend on it. A user may still ask for it.
    """
    if not (checks := checks.good):
        return []
    true = checks.runs.outputs
    is_unread = ~density.factorisation.after(checks.positions, true)[2].any(axis=0)
    shares = misplacement(true[:, is_unread], density.outputs(checks.positions)[:, is_unread])
    labels = density.factorisation.simulator.names.output_labels(checks.runs[0].shapes)
    columns = np.flatnonzero(is_unread)[shares > limit]
    return [labels[column] if labels else f"output {column}" for column in columns]


def outlying_runs(density: SurrogateDensity, checks: Evaluations) -> Array:
    """Return the rows of `checks` whose outputs are far off, while the rest are predicted well.

    A run that was given another run's outputs has a usual log density, so the importance weights
    would hardly show the mistake. A run with a very low density counts only if the user supplied
    its result. Each output is weighted by the likelihood's gradient with respect to it.
    """
    rows = np.flatnonzero(checks.logp > -np.inf)
    if len(rows) < _MIN_RUNS:
        return rows[:0]
    positions = checks.good.positions
    true = checks.good.runs.outputs
    emulated = density.outputs(positions)
    gradients = np.nan_to_num(density.factorisation.after(positions, emulated)[2])
    weights = np.sqrt(np.mean(gradients**2, axis=0))
    errors = np.linalg.norm(np.nan_to_num(true - emulated) * weights, axis=1)
    spread = np.linalg.norm(np.nan_to_num(emulated.std(axis=0)) * weights)
    is_outlier = errors > max(_OUTLIER_FACTOR * np.median(errors), spread / 3, _HARMLESS_ERROR)
    is_from_user = np.array([not run.is_full_precision for run in checks.good.runs])
    is_usual = checks.good.logp > np.median(checks.good.logp) - 10
    return rows[is_outlier & (is_usual | is_from_user)]


def misplacement(true: Array, emulated: Array) -> Array:
    """Return, for each column of n draws, about the share that emulation moves across a threshold.

    An error of e standard deviations carries e / sqrt(2 pi) of a normal distribution across its
    centre. A number that barely varies, such as a river's flow before the rain, is judged on the
    scale of its whole array.
    """
    true, emulated = (np.reshape(x, (len(x), x[0].size)).astype(float) for x in (true, emulated))
    known = np.ma.masked_invalid(true)
    sd = known.std(axis=0).filled(0)
    least = max(0.1 * sd.max(initial=0), JITTER * np.abs(known.filled(0)).max(initial=0), 1e-300)
    shares = np.abs(true - emulated) / np.maximum(sd, least) / np.sqrt(2 * np.pi)
    is_same = np.isclose(true, emulated, rtol=0, atol=0, equal_nan=True)
    return np.mean(~is_same * np.fmin(shares, 1), axis=0)
