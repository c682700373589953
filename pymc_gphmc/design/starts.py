"""The search for a first point at which the model has any density."""

from collections.abc import Iterator, Sequence

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation

N_DRAWS = 400
"""Draws from the prior: they find a region that holds 1% of it, 98 times in 100."""

_MAX_ERRORS = 20


class NoFiniteStart(ValueError):
    """The model has no density at any point that was tried."""


def prior_scales(factorisation: Factorisation, draws: Array) -> Array:
    """A column (D, k) for each continuous coordinate, as long as its spread among `draws`."""
    low, high = np.quantile(draws, [0.16, 0.84], axis=0)
    return np.diag(np.where(high > low, (high - low) / 2, 1.0))[:, factorisation.layout.continuous]


def first_finite(
    history: History, chosen: list[Array], draws: list[Array], rng: np.random.Generator
) -> Asking[Evaluation]:
    """Try the `chosen` positions and then the `draws`, and remove those tried from their lists."""
    for position in _candidates(chosen, draws, rng):
        runs = history.evaluations.runs
        has_only_raised = all("\n" in (run.failure or "") for run in runs)
        if history.remaining < 1 or (has_only_raised and len(runs) >= _MAX_ERRORS):
            break
        known = [
            e
            for e in history.evaluations[:1]
            if np.array_equal(e.position, position) and e.run and e.run.is_exact
        ]
        [start] = known or (yield from history.evaluate(position[None], "search"))
        if start.logp > -np.inf:
            return start
    raise _no_finite_start(history)


def _candidates(
    chosen: list[Array], draws: list[Array], rng: np.random.Generator
) -> Iterator[Array]:
    """A simulator may fail over most of a wide prior, so the first draws are also tried shrunk."""
    centre, n_draws = chosen[-1], len(draws)
    while chosen:
        yield chosen.pop(0)
    while draws:
        yield (draw := draws.pop(0))
        if n_draws - len(draws) < _MAX_ERRORS:
            yield shrunk([draw], centre, rng)[0]


def shrunk(draws: Sequence[Array], centre: Array, rng: np.random.Generator) -> Array:
    """Each draw, moved between a half and nearly all of the way to `centre`."""
    return centre + (np.array(draws) - centre) * 10 ** rng.uniform(-2, -0.3, (len(draws), 1))


def _no_finite_start(history: History) -> Exception:
    evaluations = history.evaluations
    failures = [e for e in evaluations if e.failure not in (None, "-inf")]
    advice = "Pass initvals= with a point where the model has a finite log density."
    if not evaluations:
        return NoFiniteStart(f"No finite start: the prior is zero at every point tried. {advice}")
    if len(failures) < len(evaluations):
        return NoFiniteStart(
            f"No finite start: the log density was -inf or NaN after all {len(evaluations)} "
            f"calls. Check the data, and what the noise model makes of the outputs. {advice}"
        )
    return NoFiniteStart(
        f"No finite start: {history.factorisation.simulator.name} failed in all {len(failures)} "
        f"calls. {advice} The first failure, at inputs {failures[0].inputs}: "
        f"{failures[0].failure}"
    )
