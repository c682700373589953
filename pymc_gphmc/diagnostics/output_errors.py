"""Whether emulated outputs can stand in a trace, which the log density alone does not tell."""

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity

JITTER = 1e-4  # of an array's largest number: a spread below this may be the solver's own error
_LEAST_COMPARED = 6
_STRAY = 10.0  # times the usual error
_HARMLESS = 0.3  # nats


def misrecorded(density: SurrogateDensity, checks: Evaluations, limit: float) -> list[str]:
    """The trace's variables that the emulator misplaces by over `limit`, at fresh draws."""
    checks = checks.good
    if not checks or not density.factorisation.has_recorded_outputs:
        return []
    true = density.factorisation.quantities(checks.positions, checks.runs.outputs)
    emulated = density.quantities(checks.positions)
    return [name for name in true if np.any(misplacement(true[name], emulated[name]) > limit)]


def mispredicted(density: SurrogateDensity, checks: Evaluations, limit: float) -> list[str]:
    """The same for the outputs that the likelihood does not read, which a user may yet ask for."""
    if not (checks := checks.good):
        return []
    true = checks.runs.outputs
    is_unread = ~density.factorisation.after(checks.positions, true)[2].any(axis=0)
    shares = misplacement(true[:, is_unread], density.outputs(checks.positions)[:, is_unread])
    labels = density.factorisation.simulator.names.output_labels(checks.runs[0].shapes)
    columns = np.flatnonzero(is_unread)[shares > limit]
    return [labels[column] if labels else f"output {column}" for column in columns]


def strays(density: SurrogateDensity, checks: Evaluations) -> Array:
    """The rows of `checks` whose outputs are far off, although the rest are predicted well.

    A run with another's outputs has a usual log density, and so the weights would hardly see it.
    One with next to none counts only if it was told. Each output counts as far as the likelihood
    reads it.
    """
    rows = np.flatnonzero(checks.logp > -np.inf)
    if len(rows) < _LEAST_COMPARED:
        return rows[:0]
    positions, true = checks.good.positions, checks.good.runs.outputs
    emulated = density.outputs(positions)
    slopes = np.nan_to_num(density.factorisation.after(positions, emulated)[2])
    weights = np.sqrt(np.mean(slopes**2, axis=0))
    errors = np.linalg.norm(np.nan_to_num(true - emulated) * weights, axis=1)
    spread = np.linalg.norm(np.nan_to_num(emulated.std(axis=0)) * weights)
    is_stray = errors > max(_STRAY * np.median(errors), spread / 3, _HARMLESS)
    is_told = np.array([not run.is_full_precision for run in checks.good.runs])
    is_usual = checks.good.logp > np.median(checks.good.logp) - 10
    return rows[is_stray & (is_usual | is_told)]


def misplacement(true: Array, emulated: Array) -> Array:
    """For each column of n draws, about the share that a threshold would put on its wrong side.

    An error of e standard deviations carries e / sqrt(2 pi) of a normal across its centre. A
    number that barely varies, such as a flow before the rain, is judged on its array's scale.
    """
    true, emulated = (np.reshape(x, (len(x), x[0].size)).astype(float) for x in (true, emulated))
    known = np.ma.masked_invalid(true)
    sd = known.std(axis=0).filled(0)
    least = max(0.1 * sd.max(initial=0), JITTER * np.abs(known.filled(0)).max(initial=0), 1e-300)
    shares = np.abs(true - emulated) / np.maximum(sd, least) / np.sqrt(2 * np.pi)
    is_same = np.isclose(true, emulated, rtol=0, atol=0, equal_nan=True)
    return np.mean(~is_same * np.fmin(shares, 1), axis=0)
