"""Decide, from a batch of fresh calls, how rarely chains can check and still keep a tolerance."""

import math

import numpy as np
from scipy.special import softmax

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.messages import listed, log
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.output_errors import mispredicted, misrecorded
from pymc_gphmc.posterior.draws import surrogate_draws
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.sampling.tolerance import CheckingRule, Tally, truncation_errors
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.validation import PLANNED_DRAWS

_CHECKS = 3.3  # over the tolerance: 3 if all are clean, and a little room for those that are not
_FEWEST = 30
_HOPELESS = 0.5  # nats of error, at which nearly every draw would have to be checked


def calibration_batch(
    exploration: Exploration, tolerance: float, rng: np.random.Generator
) -> Batch | None:
    """Draws from q; none if checking every draw would take no more calls."""
    n = max(_FEWEST, math.ceil(_CHECKS / tolerance))
    if n > PLANNED_DRAWS / 2 or exploration.error > _HOPELESS or exploration.noise:
        return None
    return Batch(surrogate_draws(exploration.q, n, rng).position, "audit")


@sampler_arithmetic()
def calibrate(
    exploration: Exploration, checks: Evaluations, tolerance: float, *, is_alone: bool
) -> tuple[CheckingRule, Tally] | None:
    """The checking with the fewest calls per effective draw, unless that is to check every draw.

    Other step methods see the outputs and not the estimate, and undo part of its correction. So
    unless the step `is_alone`, the surrogate must keep the tolerance with no correction at all.
    Nor does anything correct the outputs of a draw that is not checked.
    """
    density = exploration.q_with_variance().density
    errors = checks.logp - density.target.logp(checks.positions)
    log_scale, inputs = float(np.median(errors)), density.factorisation.before(checks.positions)[0]
    errors, n = errors - log_scale, len(errors)
    variation = np.abs(softmax(errors) - 1 / n).sum() / 2
    if not (np.isfinite(log_scale) and (is_alone or variation < tolerance / 2)):
        return None
    if wrong := misrecorded(density, checks, tolerance) + mispredicted(density, checks, tolerance):
        names = listed(wrong)
        log.info("GPHMC checks every draw: the emulator's %s would miss the tolerance.", names)
        return None
    sigma = density.sigma(checks.positions)
    guards = CheckingRule(density, log_scale, 0.0, 0.0).chances(inputs)
    options = []
    for least in np.geomspace(tolerance / 2, 1, 40):
        per_sigma = least / (sigma.mean() + 1e-300)
        chances = np.minimum(least + per_sigma * sigma + guards, 1)
        tally = Tally(n, truncation_errors(errors, chances).sum(), 1 - least)
        if tally.bound <= tolerance:
            cost = _cost(errors, chances, exploration.n_calls + n)
            options.append((cost, CheckingRule(density, log_scale, least, per_sigma), tally))
    _, checking, tally = min(options, key=lambda option: option[0])
    return (checking, tally) if checking.least < 0.5 else None


def _cost(errors: Array, chances: Array, n_spent: int) -> float:
    """Calls per effective draw. A chain stays wherever the estimate is high, as long as it is."""
    variance = np.mean(np.expm1(np.minimum(errors, 10)) ** 2 / chances)
    # The worst place that a chain will find is worse than any in a few hundred checks.
    return float((n_spent + PLANNED_DRAWS * chances.mean()) * (1 + 6 * variance))
