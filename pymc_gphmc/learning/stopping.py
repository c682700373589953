"""How many calls the next round of learning should make: none, once more would not pay."""

import math
from collections.abc import Sequence
from itertools import dropwhile

import numpy as np

from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.validation import PLANNED_DRAWS, POOR_ERROR, Validation

_NEGLIGIBLE_WASTE = 0.003
_GROWTH = 0.3
_WORTH_OF_SEARCH = 50  # calls of learning
_LEAST_BATCH = 16  # for each mode


def n_to_learn(state: LoopState, max_calls: float) -> int:
    """A fixed share of the runs so far, or the rest of a budget; or none.

    The fit of a log-likelihood strays easily, so its budget is spread over a dozen rounds.
    """
    if state.q is None:
        return 0
    emulator = state.q.density.emulator
    n_learnt = min(emulator.n_learnt, len(state.evaluations.real))
    n_spent = _n_since_arrival(state.validations)
    growth = _GROWTH * n_learnt
    if not emulator.structure:  # The search's runs say little of how many more are needed.
        growth = min(growth, _LEAST_BATCH + n_spent)
    if state.n_outputs == 1 and not state.uses_jacobian:  # Most of them are finite differences.
        n_learnt = min(n_learnt, _WORTH_OF_SEARCH + n_spent)
    n_draws = PLANNED_DRAWS if max_calls == math.inf else math.inf
    # True gradients can take over from a poor surrogate, but a subspace gains from every run.
    may_give_up = n_draws < math.inf and state.uses_jacobian and not emulator.structure
    if state.is_tested and not would_pay(state.validations, n_learnt, n_draws):
        return 0
    if n_spent > 0.75 * n_draws or (may_give_up and is_hopeless(state.validations)):
        return 0
    part = max(6, max_calls / 12)
    growth = min(growth, part if state.n_outputs == 1 else math.inf)
    remaining = max_calls - state.n_calls
    n = math.ceil(max(min(_LEAST_BATCH, part) * len(state.q.modes), growth))
    n = math.ceil(min(n, max(part, remaining / 2)))  # A poor fit must not choose all that is left.
    return int(remaining) if remaining < 1.4 * n else n


def _n_since_arrival(validations: Sequence[Validation]) -> int:
    """The calls of `validations`, but for early ones that lay wholly below where the walkers got to."""
    level = max((np.median(each.actual) for each in validations), default=0)
    return sum(
        len(each.actual) for each in dropwhile(lambda r: r.actual.max() < level, validations)
    )


def is_hopeless(validations: Sequence[Validation]) -> bool:
    """Whether many calls have left the surrogate so poor that only true gradients could help."""
    n_spent = sum(len(each.actual) for each in validations)
    return n_spent > PLANNED_DRAWS / 8 and all(each.error > 3 for each in validations[-3:])


def has_plateaued(validations: Sequence[Validation]) -> bool:
    """Whether the error has ceased to fall."""
    errors = [each.error for each in validations]
    return len(errors) >= 7 and bool(np.median(errors[-3:]) >= 0.8 * np.median(errors[-7:-4]))


def would_pay(validations: Sequence[Validation], n_learnt: int, n_draws: float) -> bool:
    """Whether more learning would save more calls among `n_draws` than it costs.

    The calls s that a draw wastes fall about as 1 / n in those learnt from. So (1 + s)(n + n_draws)
    is least once s = n / (n + n_draws).
    """
    last = validations[-1].extra_calls
    # One small batch can be lucky.
    forecast = (
        max(last / 1.5, validations[-2].extra_calls / 4) if len(validations) > 1 else 4 * last
    )
    errors = [each.error for each in validations]
    has_stalled = has_plateaued(validations) and max(errors[-3:]) < 2
    # A call far above all predictions has found something new, and that is no stall.
    is_news = any(each.peak_excess > 3 for each in validations[-2:])
    is_wasteful = forecast > max(_NEGLIGIBLE_WASTE, n_learnt / (n_learnt + n_draws))
    # A poor fit that is mostly accepted has holes, which one batch cannot size.
    return (is_wasteful or errors[-1] > POOR_ERROR) and (is_news or not has_stalled)
