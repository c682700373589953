"""Active learning of the emulator: fit, propose a batch, judge the fit by it, and fit again."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.design.acquisition import acquire
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.laplace import Laplace
from pymc_gphmc.design.rounds import PLANNED_DRAWS, Round, would_pay
from pymc_gphmc.design.verification import check_gradient, check_repeatable
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.emulator.training import MAX_POINTS
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.model.discrete import joint_mask
from pymc_gphmc.posterior.approximation import Approximation
from pymc_gphmc.posterior.density import SurrogateDensity

_GROWTH = 0.3


def initialise(
    history: History, optima: Sequence[Laplace], n_known: int, rng: np.random.Generator
) -> Asking[list[Population]]:
    """Ask for the first runs around each optimum, enough to pin down the trend."""
    modes, allowance = [], history.remaining / (2 * len(optima))
    for top, factor in optima:
        last_call = history.n_calls + allowance
        yield from check_repeatable(history, top)
        yield from check_gradient(history, top, factor, rng)
        joint = joint_mask(history.factorisation)
        modes.append(Population.gaussian(top.position, top.logp, factor, joint, rng))
        size = min(_trend_calls(history, top.outputs.size) - n_known, last_call - history.n_calls)
        yield from history.evaluate(modes[-1].draws.position[: max(0, int(size))], "explore")
    return modes


def _trend_calls(history: History, n_outputs: int) -> int:
    """A log-likelihood starts from a quadratic, and predictions from a linear fit."""
    d = min(history.factorisation.simulator.n_inputs, history.factorisation.layout.size)
    return d * (d - 1) // 2 + 4 if n_outputs == 1 and not history.uses_jacobian else d + 4


def learn(
    history: History, modes: Sequence[Population], rounds: list[Round], rng: np.random.Generator
) -> Asking[Approximation]:
    """Add to `rounds` until more would not pay or, given a budget, until it is spent."""
    n_draws = PLANNED_DRAWS if history.max_calls == math.inf else math.inf
    q = tested = refit(history, modes, None, 0.0, rng)
    while history.remaining >= 1:
        n_learnt = len(set().union(*(each.hyper.rows for each in q.density.emulator.experts)))
        n_spent = sum(len(each.actual) for each in rounds)
        size = _batch_size(history, min(n_learnt, 100 + 2 * n_spent), len(q.modes))
        (positions, is_typical), n_calls = _next_batch(q, size, rng), history.n_calls
        answers = yield from history.evaluate(positions, "explore")
        with own_algebra():
            predicted = q.density.target.logp(answers.positions)
        rounds.append(Round(n_calls, predicted, answers.logp, is_typical))
        # Walkers in an invented mode would drag each fit's scales further from the real one.
        tested, modes = q, modes if rounds[-1].error == math.inf else q.modes
        with suppress(np.linalg.LinAlgError, ValueError):  # The last good fit will still do.
            q = refit(history, modes, q.density.emulator, rounds[-1].error, rng)
        if not would_pay(rounds, n_learnt, n_draws) or n_spent + size >= MAX_POINTS * len(q.modes):
            break
    q = q.polished(rng)
    # No run has tested the last fit. If it has invented a mode, the one before is the better.
    is_supported = not rounds or rounds[-1].supports(_gains(q, tested, rng))
    return q if is_supported else tested.polished(rng)


@own_algebra()
def refit(
    history: History,
    modes: Sequence[Population],
    last: Emulator | None,
    error: float,
    rng: np.random.Generator,
) -> Approximation:
    """Learn from all of `history`, and move the walkers in `modes` onto the new surrogate."""
    draws = [mode.draws for mode in modes]
    density = SurrogateDensity.fit(
        history.factorisation, history.evaluations, draws, last, error, history.uses_jacobian
    )
    q = Approximation.settled(density, modes, rng)
    return (
        q if len(q.modes) == len(modes) else refit(history, q.modes, density.emulator, error, rng)
    )


def _batch_size(history: History, n_learnt: int, n_modes: int) -> int:
    """A fixed share of the runs so far, in whole loads of the workers."""
    smallest = min(16, max(6, history.max_calls / 12)) * n_modes
    size = history.width * math.ceil(max(smallest, _GROWTH * n_learnt) / history.width)
    return int(history.remaining if history.remaining < 1.4 * size else size)


@own_algebra()
def _next_batch(q: Approximation, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Plain draws, which measure the error, and acquired points; also which are the plain."""
    needs = q.shares**0.25  # A light mode needs nearly as many runs as a heavy one.
    edges = np.rint(np.cumsum([0, *needs]) / needs.sum() * size).astype(int)
    batches, is_typical = [], []
    for index, n in enumerate(np.diff(edges)):
        n_plain = max((n + 1) // 2 if n < 24 else 12, int(n * 0.33))
        draws = q.modes[index].draws.position
        plain = rng.choice(draws, n_plain, replace=n_plain > len(draws))
        batches += [plain, acquire(q, index, n - n_plain, rng)]
        is_typical += [q.shares[index] > 0.01] * n_plain + [False] * (n - n_plain)
    return np.concatenate(batches), np.array(is_typical)


@own_algebra()
def _gains(new: Approximation, old: Approximation, rng: np.random.Generator) -> Array:
    """How far the new surrogate's log density lies above the old one's, at its own draws."""
    draws = new.pooled_draws(512, rng)
    return new.density.target.logp(draws) - old.density.target.logp(draws)
