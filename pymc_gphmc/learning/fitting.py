"""Judge q by the calls that it chose, and fit it again."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import chi, chi2

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.fitting import AnyEmulator
from pymc_gphmc.learning.acquisition import next_batch
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.resampling import dequantised
from pymc_gphmc.mcmc.target import State as Draws
from pymc_gphmc.mcmc.target import zero_if_undefined
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity
from pymc_gphmc.posterior.surrogate_posterior import Approximation
from pymc_gphmc.search.optima import NEGLIGIBLE_LOG_MASS, heavy
from pymc_gphmc.state.local_search import Anchor, Stage
from pymc_gphmc.state.loop_state import State
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Asked, Role
from pymc_gphmc.state.validation import POOR_ERROR, Round

_UNTESTED_ERROR = 0.2  # nats
_LEAST_TESTED = 6


def tested(q: Approximation, state: State, runs: Evaluations) -> Round | None:
    """What `q` had predicted of the calls that it chose, beside their answers among `runs`.

    None if too few of q's draws are left, or if they merely filled up a batch of the search.
    """
    answers, is_typical = state.asked.tests(runs)
    if is_typical.sum() < (_LEAST_TESTED if any(state.asked.roles >= 0) else 2):
        return None
    predicted = q.density.target.logp(answers.positions)
    result = Round(state.n_calls - len(answers), predicted, answers.logp, is_typical)
    if noise := q.density.noise:
        sigma = q.density.thawed(state.evaluations.runs).sigma(answers.positions[is_typical])
        return replace(result, noise=noise, sigma=float(np.sqrt(np.mean(sigma**2))))
    return replace(result, leads=[*answers.positions[result.underrated]])


def from_q(prior: Prior, state: State, n: int, rng: np.random.Generator) -> Asked:
    """`n` calls that test q and teach it; while it is tempered, its walkers' positions."""
    assert state.q is not None
    if not state.is_cold:
        return Asked.of(state.q.pooled_draws(n, rng), Role.TAIL)
    q = state.q.thawed(state.evaluations.runs)
    positions, is_typical = next_batch(q, n, rng, state.rounds[-1].leads if state.rounds else ())
    return Asked(positions, np.where(is_typical, Role.TYPICAL, Role.TAIL))


def learnt(
    prior: Prior,
    state: State,
    seeds: Sequence[Anchor],
    test: Round | None,
    rng: np.random.Generator,
) -> State:
    """The state with `test` on record, and a new fit whose walkers are q's and the `seeds`'."""
    old = state.q
    rounds = [*state.rounds, *filter(None, [test])]
    anchors = [
        replace(each, stage=Stage.SEEDED) if each.is_at_top and id(each) in map(id, seeds) else each
        for each in state.anchors
    ]
    floor = max((seed.centre.logp for seed in seeds), default=-np.inf) - 3 * NEGLIGIBLE_LOG_MASS
    modes = [
        mode for mode in (old.modes if old else ()) if mode.draws.logp.max() > floor - mode.size
    ]
    if test and test.error == np.inf and (peaks := heavy(anchors)):
        modes = []  # Walkers in an invented mode would lead each fit further astray.
        seeds = peaks
    modes += [_walkers(prior, state, seed, rng) for seed in seeds]
    last = old.density.emulator if old else None
    try:
        q = refit(prior, state, modes, last, test.error if test else None, rng)
    except (np.linalg.LinAlgError, ValueError):
        if old is None:
            raise
        q = old  # The last good fit will still do.
    is_tested = bool(test or state.is_tested) and not seeds
    if old and rounds and is_tested:
        draws = q.pooled_draws(512, rng)
        gains = q.density.target.logp(draws) - old.density.target.logp(draws)
        is_tested = rounds[-1].supports(gains) and not old.lacks(draws)
    return replace(state, q=q, anchors=anchors, rounds=rounds, is_tested=is_tested)


def fit(
    prior: Prior,
    state: State,
    draws: Sequence[Draws],
    last: AnyEmulator | None,
    error: float,
    beta: float = 1.0,
) -> SurrogateDensity:
    """The surrogate density that has learnt all the runs, so as to be accurate around `draws`."""
    return SurrogateDensity.fit(
        prior.factorisation,
        _beside(prior, state.evaluations, draws[0].position),
        draws,
        last,
        error,
        state.uses_jacobian,
        beta,
        state.blocks or (),
    )


def refit(
    prior: Prior,
    state: State,
    modes: Sequence[Population],
    last: AnyEmulator | None,
    error: float | None,
    rng: np.random.Generator,
) -> Approximation:
    """A new `fit`, with the walkers in `modes` moved onto it.

    `error` is that of the `last` fit on new calls, if there were any.
    """
    earlier = state.rounds[-1].error if state.rounds else _UNTESTED_ERROR
    guess = earlier if error is None else error
    density = fit(prior, state, [mode.draws for mode in modes], last, guess)
    is_trusted = error is not None and error < POOR_ERROR
    q = Approximation.settled(density, modes, rng, is_trusted=is_trusted)
    if len(q.modes) == len(modes):
        return q
    return refit(prior, state, q.modes, density.emulator, error, rng)


def _walkers(prior: Prior, state: State, seed: Anchor, rng: np.random.Generator) -> Population:
    """Draws from the seed's normal, and some at runs far outside it that have a typical density.

    Searches land all along a bent ridge, where walkers from its top would never get. While any
    are running, such a run may belong to another mode.
    """
    top = seed.centre
    walkers = Population.gaussian(
        top.position, top.logp, seed.factor, prior.factorisation.joint, rng
    )
    k = seed.factor.shape[1]
    runs = state.evaluations
    typical = Evaluations(each for each in runs if each.logp > top.logp - chi2.isf(0.01, k) / 2)
    if not typical or any(each.is_running for each in state.anchors):
        return walkers
    white = seed.whitened(typical.positions)
    distances = np.linalg.norm(white, axis=1)
    is_far = distances > 2 * chi.isf(1e-4, k)
    for peak in heavy(state.anchors):
        is_far &= distances <= np.linalg.norm(peak.whitened(typical.positions), axis=1)
    if not is_far.any():
        return walkers
    # Finite differences come in clusters, of which one run is enough.
    rows = np.flatnonzero(is_far)[
        np.unique(np.rint(white[is_far] / 3), axis=0, return_index=True)[1]
    ]
    positions = dequantised(typical.positions[rows], walkers.joint & ~walkers.continuous, rng)
    outliers = Draws(positions, typical.logp[rows], np.zeros_like(positions))
    return walkers.joined_by(outliers, min(0.5, len(rows) / 16), rng)


def _beside(prior: Prior, evaluations: Evaluations, draws: Array) -> Evaluations:
    """A run from a table says nothing of parameters that the simulator does not read, such as a
    noise level. It takes those of `draws`, so that its density shows how well its outputs fit.
    """
    rows = [
        row
        for row, each in enumerate(evaluations)
        if each.run and not each.run.is_exact and each.run.is_real and not each.failure
    ]
    if not (rows and prior.is_unread.any()):
        return evaluations
    given = Evaluations(evaluations[row] for row in rows)
    positions = np.where(prior.is_unread, np.median(draws, axis=0), given.positions)
    log_prior = prior.factorisation.before(positions)[1]
    loglik = prior.factorisation.after(positions, given.runs.outputs)[0]
    moved = list(evaluations)
    for row, position, logp in zip(
        rows, positions, zero_if_undefined(log_prior + loglik), strict=True
    ):
        moved[row] = moved[row]._replace(position=position, logp=logp)
    return Evaluations(moved)
