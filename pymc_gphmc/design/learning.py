"""Active learning of the emulator: fit, propose a batch, judge the fit by it, and fit again."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.design.acquisition import next_batch, pilot_batch
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.rounds import (
    PLANNED_DRAWS,
    POOR_ERROR,
    Round,
    forecast,
    is_hopeless,
    worthwhile,
    would_pay,
)
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.posterior.approximation import Approximation
from pymc_gphmc.posterior.density import AnyEmulator

_GROWTH = 0.3
_MAX_PILOTS = 3
_LEAST_TOLERATED = 0.05  # A pilot stage is too small to measure less waste.


def learn(
    history: History, modes: Sequence[Population], rounds: list[Round], rng: np.random.Generator
) -> Asking[Approximation]:
    """Add to `rounds` until more would not pay or, given a budget, until it is spent."""
    q = refit(history, modes, None, 0.0, rng)
    if history.max_calls < math.inf:
        q, tested = yield from _improve(history, q, modes, rounds, math.inf, rng)
        q = q.polished(rng)
        # No run has tested the last fit. If it has invented a mode, the one before is the better.
        is_supported = not rounds or rounds[-1].supports(_gains(q, tested, rng))
        return q if is_supported else tested.polished(rng)
    for _ in range(_MAX_PILOTS):
        q, _ = yield from _improve(history, q, modes, rounds, PLANNED_DRAWS, rng)
        frozen, n_learnt = q.polished(rng), q.density.emulator.n_learnt
        if _is_futile(history, q, rounds):
            break
        tolerated = 2 * max(forecast(rounds), worthwhile(n_learnt, PLANNED_DRAWS), _LEAST_TOLERATED)
        size = batch_size(history, min(n_learnt // 3, 300), len(q.modes))
        rounds.append((yield from tested_on(history, frozen, *pilot_batch(frozen, size, rng))))
        if rounds[-1].waste < tolerated:
            break
        q, modes = _refit_or_keep(history, q, q.modes, rounds[-1].error, rng), q.modes
    return frozen


def _improve(
    history: History,
    q: Approximation,
    modes: Sequence[Population],
    rounds: list[Round],
    n_draws: float,
    rng: np.random.Generator,
) -> Asking[tuple[Approximation, Approximation]]:
    """Returns the last fit, and the one before it. `modes` are walkers that runs have confirmed."""
    tested = q
    while history.remaining >= 1:
        n_learnt, n_spent = q.density.emulator.n_learnt, sum(len(each.actual) for each in rounds)
        # The search's runs say little of how many more are needed, so the first batch is small.
        n_useful = n_learnt if q.density.emulator.structure else min(n_learnt, 50 + 3 * n_spent)
        size = batch_size(history, n_useful, len(q.modes))
        batch = next_batch(q, size, rng, rounds[-1].leads if rounds else ())
        rounds.append((yield from tested_on(history, q, *batch)))
        # Walkers in an invented mode would drag each fit's scales further from the real one.
        tested, modes = q, modes if rounds[-1].error == math.inf else q.modes
        q = _refit_or_keep(history, q, modes, rounds[-1].error, rng)
        if not would_pay(rounds, n_learnt, n_draws) or n_spent + 2 * size > n_draws:
            break
        if n_draws < math.inf and _is_futile(history, q, rounds):
            break
    return q, tested


def _is_futile(history: History, q: Approximation, rounds: Sequence[Round]) -> bool:
    """Whether to leave the rest to true gradients. A subspace still gains from every run."""
    return history.uses_jacobian and not q.density.emulator.structure and is_hopeless(rounds)


def tested_on(
    history: History, q: Approximation, positions: Array, is_typical: Array
) -> Asking[Round]:
    rows = np.sort(np.unique(positions, axis=0, return_index=True)[1])  # A walker may stand still.
    positions, is_typical = positions[rows], is_typical[rows]
    n_calls, answers = history.n_calls, (yield from history.evaluate(positions, "explore"))
    with own_algebra():
        predicted, noise = q.density.target.logp(answers.positions), q.density.noise
        result = Round(n_calls, predicted, answers.logp, is_typical)
        if noise:
            thawed = q.density.thawed(history.evaluations.runs)
            sigma = np.sqrt(np.mean(thawed.sigma(positions[is_typical]) ** 2))
            return replace(result, noise=noise, sigma=float(sigma))
        return replace(result, leads=[*answers.positions[result.underrated]])


def _refit_or_keep(
    history: History,
    q: Approximation,
    modes: Sequence[Population],
    error: float,
    rng: np.random.Generator,
) -> Approximation:
    with suppress(np.linalg.LinAlgError, ValueError):  # The last good fit will still do.
        return refit(history, modes, q.density.emulator, error, rng)
    return q


@own_algebra()
def refit(
    history: History,
    modes: Sequence[Population],
    last: AnyEmulator | None,
    error: float,
    rng: np.random.Generator,
    *,
    is_tested: bool = True,
) -> Approximation:
    """Learn from all of `history`, and move the walkers in `modes` onto the new surrogate.

    `error` is that of the `last` fit: on new calls if it `is_tested`, and otherwise a guess.
    """
    density = history.fit([mode.draws for mode in modes], last, error)
    is_trusted = is_tested and bool(last) and error < POOR_ERROR
    q = Approximation.settled(density, modes, rng, is_trusted=is_trusted)
    if len(q.modes) == len(modes):
        return q
    return refit(history, q.modes, density.emulator, error, rng, is_tested=is_tested)


def batch_size(history: History, n_learnt: int, n_modes: int) -> int:
    """A fixed share of the runs so far, in whole loads of the workers.

    The fit of a log-likelihood strays easily, so its budget is spread over a dozen rounds at least.
    """
    part = max(6, history.max_calls / 12)
    growth = min(_GROWTH * n_learnt, part if history.n_outputs == 1 else math.inf)
    size = history.width * math.ceil(max(min(16, part) * n_modes, growth) / history.width)
    return int(history.remaining if history.remaining < 1.4 * size else size)


@own_algebra()
def _gains(new: Approximation, old: Approximation, rng: np.random.Generator) -> Array:
    """How far the new surrogate's log density lies above the old one's, at its own draws."""
    draws = new.pooled_draws(512, rng)
    return new.density.target.logp(draws) - old.density.target.logp(draws)
