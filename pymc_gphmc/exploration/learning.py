"""The loop of exploration: fit, propose, call, judge."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.emulation.landscape import Landscape
from pymc_gphmc.emulation.training import MAX_POINTS
from pymc_gphmc.exploration.acquisition import scout
from pymc_gphmc.exploration.modes import Mode, pooled_draws, refit, weighed
from pymc_gphmc.exploration.rounds import PLANNED_DRAWS, Round, would_pay
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.search.checks import check_gradient, check_repeatable
from pymc_gphmc.search.climb import Summit
from pymc_gphmc.search.ledger import Ledger, logps_of
from pymc_gphmc.search.survey import survey

_GROWTH = 0.3


def initialise(
    ledger: Ledger, summits: Sequence[Summit], n_known: int, rng: np.random.Generator
) -> list[Mode]:
    """Make the first calls around each summit, enough to pin down the trend."""
    modes, allowance = [], ledger.remaining / (2 * len(summits))
    for summit in summits:
        last_call = ledger.n_calls + allowance
        check_repeatable(ledger, summit.evaluation)
        check_gradient(ledger, *summit, rng)
        top, factor = survey(ledger, summit, (last_call - ledger.n_calls) / 2)
        population = Population.gaussian(
            top.position, top.logp, factor, ledger.factorisation.layout.continuous, rng
        )
        size = min(_trend_calls(ledger, top.outputs.size) - n_known, last_call - ledger.n_calls)
        ledger.evaluate(population.draws.position[: max(0, int(size))], "explore")
        modes.append(Mode(population))
    return modes


def _trend_calls(ledger: Ledger, n_outputs: int) -> int:
    """A log-likelihood starts from a quadratic, and predictions from a linear fit."""
    d = min(ledger.factorisation.simulator.n_inputs, ledger.factorisation.layout.size)
    return d * (d - 1) // 2 + 4 if n_outputs == 1 and not ledger.uses_jacobian else d + 4


def learn(
    ledger: Ledger,
    modes: Sequence[Mode],
    rng: np.random.Generator,
    on_round: Callable[[Round], None],
) -> tuple[list[Mode], Landscape, list[Round]]:
    """Add batches of calls until they would not pay or, given a budget, until it is spent."""
    n_draws = PLANNED_DRAWS if ledger.max_calls == math.inf else math.inf
    rounds: list[Round] = []
    confirmed = modes
    modes, landscape = refit(
        modes, ledger.factorisation, ledger.evaluations, ledger.uses_jacobian, rng
    )
    tested = modes, landscape
    while ledger.remaining >= 1:
        n_learnt = sum(len(mode.training.gp.X_train_) for mode in modes if mode.training)
        n_spent = sum(len(each.actual) for each in rounds)
        size = _batch_size(ledger, min(n_learnt, 100 + 2 * n_spent), len(modes))
        positions, predicted, is_typical = _next_batch(modes, landscape, size, rng)
        n_calls, actual = ledger.n_calls, logps_of(ledger.evaluate(positions, "explore"))
        rounds.append(Round(n_calls, predicted, actual, is_typical))
        on_round(rounds[-1])
        tested = modes, landscape
        # Walkers in an invented mode would drag each fit's scales further from the real one.
        confirmed = confirmed if rounds[-1].error == math.inf else modes
        modes, landscape = refit(
            confirmed,
            ledger.factorisation,
            ledger.evaluations,
            ledger.uses_jacobian,
            rng,
            rounds[-1].error,
        )
        if not would_pay(rounds, n_learnt, n_draws) or n_spent + size >= MAX_POINTS * len(modes):
            break
    modes = _polished(modes, landscape, rng)
    # No call has tested the last fit. If it has invented a mode, the one before is the better.
    if rounds and not rounds[-1].supports(_gains(modes, landscape, tested[1], rng)):
        return _polished(*tested, rng), tested[1], rounds
    return modes, landscape, rounds


def _batch_size(ledger: Ledger, n_learnt: int, n_modes: int) -> int:
    """A fixed share of the calls so far, in whole loads of the workers."""
    smallest = min(16, max(6, ledger.max_calls / 12)) * n_modes
    size, width = max(smallest, _GROWTH * n_learnt), ledger.exact.evaluator.width
    size = width * math.ceil(size / width)
    return int(ledger.remaining if ledger.remaining < 1.4 * size else size)


@own_algebra()
def _next_batch(
    modes: Sequence[Mode], landscape: Landscape, size: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Plain draws, which measure the error, and scouted points, which teach the most.

    Returns the positions, the surrogate's log density there, and which are the plain draws.
    """
    # A light mode needs nearly as many calls as a heavy one to be as accurate.
    needs = np.array([mode.share for mode in modes]) ** 0.25
    edges = np.rint(np.cumsum([0, *needs]) / needs.sum() * size).astype(int)
    batches, is_typical = [], []
    for index, (mode, n) in enumerate(zip(modes, np.diff(edges), strict=True)):
        assert mode.training is not None
        n_plain = max((n + 1) // 2 if n < 24 else 12, int(n * 0.33))
        plain = rng.choice(mode.population.draws.position, n_plain, replace=False)
        target = landscape.within(index)
        scouted = scout(
            landscape.factorisation, target, mode.population, mode.training, n - n_plain, rng
        )
        batches += [plain, scouted]
        is_typical += [mode.share > 0.01] * n_plain + [False] * len(scouted)
    positions = np.concatenate(batches)
    return positions, landscape.target.logp(positions), np.array(is_typical)


@own_algebra()
def _polished(modes: Sequence[Mode], landscape: Landscape, rng: np.random.Generator) -> list[Mode]:
    """Fit the jumps to the final surrogate, and let go of the Gaussian processes."""
    targets = [landscape.within(index) for index in range(len(modes))]
    polished = [
        Mode(mode.population.polished(target, rng))
        for mode, target in zip(modes, targets, strict=True)
    ]
    return weighed(polished, targets, 4000, rng)


@own_algebra()
def _gains(
    modes: Sequence[Mode], new: Landscape, old: Landscape, rng: np.random.Generator
) -> Array:
    """How far the new surrogate's log density lies above the old one's, at its own draws."""
    draws = pooled_draws(modes, 512, rng)
    return new.target.logp(draws) - old.target.logp(draws)
