"""Decide, from a batch of new calls, how rarely chains can check and still keep a tolerance.

To *check* a proposal is to call the simulator at it. `sampling.tolerance` has the estimator.
"""

import math

import numpy as np
from scipy.special import softmax

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.messages import listed, log
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.output_errors import inaccurate_unread_outputs, inaccurate_variables
from pymc_gphmc.posterior.draws import surrogate_draws
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.sampling.tolerance import CheckingRule, Tally, truncation_errors
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.validation import PLANNED_DRAWS

# The batch has this many calls divided by the tolerance. The rule of three needs 3 if no call shows
# a truncation error, and the rest leaves room for a few that do.
_CALLS_TIMES_TOLERANCE = 3.3
_MIN_CALLS = 30  # calls in the batch
_MAX_SURROGATE_ERROR = 0.5  # nats, above which nearly every draw would have to be checked


def calibration_batch(
    exploration: Exploration, tolerance: float, rng: np.random.Generator
) -> Batch | None:
    """Return a batch of draws from q to calibrate on, or None if every draw should be checked.

    Every draw is checked if the batch would be too large to pay for itself, if the surrogate is
    poor, or if the simulator is noisy.
    """
    n = max(_MIN_CALLS, math.ceil(_CALLS_TIMES_TOLERANCE / tolerance))
    if n > PLANNED_DRAWS / 2 or exploration.error > _MAX_SURROGATE_ERROR or exploration.noise:
        return None
    return Batch(surrogate_draws(exploration.q, n, rng).position, "audit")


@sampler_arithmetic()
def calibrate(
    exploration: Exploration, checks: Evaluations, tolerance: float, *, is_alone: bool
) -> tuple[CheckingRule, Tally] | None:
    """Return the rule that keeps the tolerance with the fewest calls per effective draw.

    The rule comes with the tally of the `checks` under it. The result is None if every draw should
    be checked instead.

    Other step methods see the outputs and not the estimated density, so they undo part of its
    correction. Unless the step `is_alone`, the surrogate must therefore keep the tolerance with no
    correction at all. The emulated outputs must always keep it, since nothing corrects the outputs
    of a draw that is not checked.
    """
    density = exploration.q_with_variance().density
    errors = checks.logp - density.target.logp(checks.positions)
    log_scale = float(np.median(errors))
    inputs = density.factorisation.before(checks.positions)[0]
    errors, n = errors - log_scale, len(errors)
    variation = np.abs(softmax(errors) - 1 / n).sum() / 2
    if not (np.isfinite(log_scale) and (is_alone or variation < tolerance / 2)):
        return None
    wrong = inaccurate_variables(density, checks, tolerance)
    wrong += inaccurate_unread_outputs(density, checks, tolerance)
    if wrong:
        names = listed(wrong)
        log.info("GPHMC checks every draw: the emulator's %s would miss the tolerance.", names)
        return None
    sigma = density.sigma(checks.positions)
    guard_chances = CheckingRule(density, log_scale, 0.0, 0.0).chances(inputs)
    options = []
    for least in np.geomspace(tolerance / 2, 1, 40):
        per_sigma = least / (sigma.mean() + 1e-300)
        chances = np.minimum(least + per_sigma * sigma + guard_chances, 1)
        tally = Tally(n, truncation_errors(errors, chances).sum(), 1 - least)
        if tally.bound <= tolerance:
            cost = _cost(errors, chances, exploration.n_calls + n)
            options.append((cost, CheckingRule(density, log_scale, least, per_sigma), tally))
    _, checking, tally = min(options, key=lambda option: option[0])
    return (checking, tally) if checking.least < 0.5 else None


def _cost(errors: Array, chances: Array, n_spent: int) -> float:
    """Return a figure proportional to the calls per effective draw, for these chances of a check.

    A chain sticks wherever the estimated density is too high, for a time in proportion to the
    excess. So the estimate's variance lowers the number of effective draws.
    """
    variance = np.mean(np.expm1(np.minimum(errors, 10)) ** 2 / chances)
    # The worst place that a chain will find is worse than any in a few hundred checks.
    return float((n_spent + PLANNED_DRAWS * chances.mean()) * (1 + 6 * variance))
