"""The size of the next round of learning, which is zero once more calls would not pay.

Learning stops when the surrogate is good enough for its purpose, or when it `has_stalled`. For
exact draws, `is_worth_improving` says what is good enough. For a campaign, the audit says so.
"""

import math
from collections.abc import Sequence
from itertools import dropwhile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.validation import HOPELESS_ERROR, PLANNED_DRAWS, POOR_ERROR, Validation

_NEGLIGIBLE_EXTRA_CALLS = 0.003  # extra calls per effective draw that are not worth reducing
_GROWTH = 0.3  # the size of a batch, as a share of the runs learnt from so far
# The search's finite differences teach the emulator little, so together they count as at most this
# many runs in the stopping rule.
_WORTH_OF_SEARCH = 50
_LEAST_BATCH = 16  # calls for each mode
_MOST_BATCH = PLANNED_DRAWS / 8  # Larger batches would add cost faster than a stall is noticed.
_MAX_ERRORS = 20  # calls after which to give up, if every one has raised an exception
# Calls after which to give up, if none has a finite log density. This many draws find a region that
# holds 1% of the prior, 98 times in 100.
_MAX_FAILURES = 400


class NoFiniteStart(ValueError):
    """The error raised when the model's density is zero at every point that was tried."""

    n_calls = 0


def check_start(factorisation: Factorisation, state: LoopState, *, is_over: bool) -> None:
    """Give up if no call has found any density, and sooner if all have raised an exception."""
    runs = state.evaluations.runs
    has_only_raised = all("\n" in (run.failure or "") for run in runs)
    limit = _MAX_ERRORS if has_only_raised else _MAX_FAILURES
    if state.best > -np.inf or not (is_over or state.n_calls >= limit):
        return
    if not runs or any(run.failure in (None, "-inf") for run in runs):
        cause = f"the log density was -inf or NaN after all {len(runs)} calls"
        cause += ". Check the data, and what the noise model makes of the outputs"
        more = ""
    else:
        cause = f"{factorisation.simulator.name} failed in all {len(runs)} calls"
        more = f" The first failure, at inputs {runs[0].inputs}: {runs[0].failure}"
    error = NoFiniteStart(
        f"No finite start: {cause}. Pass initvals= with a point where the model has a finite log "
        f"density.{more}"
    )
    error.n_calls = state.n_calls
    raise error


def n_to_learn(state: LoopState, max_calls: float) -> int:
    """Return how many calls the next round of learning should make, or 0 to stop.

    A round is a fixed share of the runs so far, or what is left of the budget. The fit of a
    log-likelihood goes wrong easily, so its budget is spread over a dozen rounds.
    """
    if state.q is None:
        return 0
    validations = state.validations
    emulator = state.q.density.emulator
    n_learnt = min(emulator.n_learnt, len(state.evaluations.real))
    n_spent = _n_since_arrival(validations)
    growth = min(_GROWTH * n_learnt, _MOST_BATCH)
    # The search's runs say little of how many more are needed, until a plain fit has proved weak.
    if not (emulator.structure or emulator.has_network):
        growth = min(growth, _LEAST_BATCH + n_spent)
    if state.n_outputs == 1 and not state.uses_jacobian:  # Most runs are finite differences.
        n_learnt = min(n_learnt, _WORTH_OF_SEARCH + n_spent)
    n_draws = PLANNED_DRAWS if max_calls == math.inf else math.inf
    # True gradients can take over from a poor surrogate, but a subspace gains from every run.
    may_give_up = n_draws < math.inf and (state.uses_jacobian or state.is_too_wide)
    may_give_up &= not emulator.structure
    if state.is_tested and not is_worth_improving(validations, n_learnt, n_draws):
        return 0
    if has_stalled(validations) or (may_give_up and is_hopeless(validations)):
        return 0
    part = max(6, max_calls / 12)
    growth = min(growth, part if state.n_outputs == 1 else math.inf)
    remaining = max_calls - state.n_calls
    n = math.ceil(max(min(_LEAST_BATCH, part) * len(state.q.modes), growth))
    n = math.ceil(min(n, max(part, remaining / 2)))  # A poor fit must not choose all that is left.
    return int(remaining) if remaining < 1.4 * n else n


def is_worth_improving(validations: Sequence[Validation], n_learnt: int, n_draws: float) -> bool:
    """Return whether more learning would save more calls over `n_draws` draws than it costs.

    The extra calls per effective draw, s, fall roughly as 1 / n after learning from n runs. The
    total cost (1 + s)(n + n_draws) is therefore least when s = n / (n + n_draws).
    """
    last = validations[-1].extra_calls
    # One small batch can be lucky.
    forecast = (
        max(last / 1.5, validations[-2].extra_calls / 4) if len(validations) > 1 else 4 * last
    )
    is_inefficient = forecast > max(_NEGLIGIBLE_EXTRA_CALLS, n_learnt / (n_learnt + n_draws))
    # A rough fit whose draws are mostly accepted has gaps, which one batch may miss.
    return is_inefficient or any(each.error > POOR_ERROR / 2 for each in validations[-2:])


def has_stalled(validations: Sequence[Validation]) -> bool:
    """Return whether the median error of three rounds has ceased to fall.

    It has to lie a fifth under its highest value in the last four rounds, or six if the fit is
    poor. The error rises whenever q takes in more of the posterior, which is why the highest value
    counts. A call that is far above all earlier ones has found something new, so the rounds before
    it do not count. Nor does learning end on its largest error, which may be a first sign of that.
    """
    peaks = np.maximum.accumulate([each.actual.max() for each in validations])
    rounds = [each for each, peak in zip(validations, peaks, strict=True) if peak >= peaks[-1] - 3]
    errors = [each.error for each in rounds]
    lag = 6 if max(errors[-3:], default=0) > POOR_ERROR else 4
    recent = errors[-lag - 3 :]
    if len(recent) < lag + 3 or recent[-1] > max(recent[:-1]):
        return False
    medians = np.median(sliding_window_view(recent, 3), axis=1)
    return bool(medians[-1] >= 0.8 * medians.max())


def is_hopeless(validations: Sequence[Validation]) -> bool:
    """Return whether q is still so poor after many calls that more are unlikely to help."""
    n_spent = sum(len(each.actual) for each in validations)
    return n_spent > PLANNED_DRAWS / 8 and all(
        each.error > HOPELESS_ERROR for each in validations[-3:]
    )


def _n_since_arrival(validations: Sequence[Validation]) -> int:
    """Return how many calls learning has made since the walkers reached the posterior.

    Early batches do not count if they lie wholly below the highest median log density of any batch.
    """
    level = max((np.median(each.actual) for each in validations), default=0)
    return sum(
        len(each.actual) for each in dropwhile(lambda r: r.actual.max() < level, validations)
    )
