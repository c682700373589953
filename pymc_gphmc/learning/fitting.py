"""Validation of q on the calls that it chose, and refitting of q to all the runs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import chi, chi2

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.fitting import AnyEmulator
from pymc_gphmc.learning.acquisition import next_batch
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.resampling import dequantised
from pymc_gphmc.mcmc.target import State, zero_if_undefined
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.search.optima import NEGLIGIBLE_LOG_MASS, significant_optima
from pymc_gphmc.state.local_search import LocalSearch, Stage
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Request, Role
from pymc_gphmc.state.validation import POOR_ERROR, Validation

_UNTESTED_ERROR = 0.2  # the surrogate error, in nats, that is assumed before any validation
# The fewest plain draws that make a validation, in a batch shared with the search.
_LEAST_TESTED = 6


def validate(q: SurrogatePosterior, state: LoopState, runs: Evaluations) -> Validation | None:
    """Return the comparison of q's predictions with the `runs` at the points that q chose.

    The result is None if too few plain draws were answered. More are required if the batch also
    served local searches, since the draws may merely have filled it up.
    """
    answers, is_typical = state.request.tests(runs)
    if is_typical.sum() < (_LEAST_TESTED if any(state.request.roles >= 0) else 2):
        return None
    predicted = q.density.target.logp(answers.positions)
    result = Validation(state.n_calls - len(answers), predicted, answers.logp, is_typical)
    if noise := q.density.noise:
        sigma = q.density.with_variance(state.evaluations.runs).sigma(answers.positions[is_typical])
        return replace(result, noise=noise, sigma=float(np.sqrt(np.mean(sigma**2))))
    return replace(result, underpredicted=[*answers.positions[result.underpredicted_rows]])


def request_from_surrogate(
    prior: Prior, state: LoopState, n: int, rng: np.random.Generator
) -> Request:
    """Return a request for `n` calls that test and improve q, or draws from q if it is tempered."""
    assert state.q is not None
    if not state.is_untempered:
        return Request.of(state.q.pooled_draws(n, rng), Role.TAIL)
    if state.q.density.emulator.structure and not state.blocks:  # In a subspace, every draw tells.
        return Request.of(state.q.pooled_draws(n, rng), Role.TYPICAL)
    q = state.q.with_variance(state.evaluations.runs)
    positions, is_typical = next_batch(
        q, n, rng, state.validations[-1].underpredicted if state.validations else ()
    )
    return Request(positions, np.where(is_typical, Role.TYPICAL, Role.TAIL))


def update_surrogate(
    prior: Prior,
    state: LoopState,
    new_optima: Sequence[LocalSearch],
    validation: Validation | None,
    rng: np.random.Generator,
) -> LoopState:
    """Return the state with `validation` recorded and q refitted.

    The new q has the old q's walkers, unless their mode has proved negligible or spurious, and new
    walkers at each of the `new_optima`.
    """
    old = state.q
    validations = [*state.validations, *filter(None, [validation])]
    searches = [
        replace(each, stage=Stage.HAS_WALKERS)
        if each.is_at_optimum and id(each) in map(id, new_optima)
        else each
        for each in state.searches
    ]
    floor = max((optimum.logp for optimum in new_optima), default=-np.inf) - 3 * NEGLIGIBLE_LOG_MASS
    modes = [
        mode for mode in (old.modes if old else ()) if mode.draws.logp.max() > floor - mode.size
    ]
    if validation and validation.error == np.inf and (significant := significant_optima(searches)):
        modes = []  # Walkers in an invented mode would lead each fit further astray.
        new_optima = significant
    modes += [_initial_walkers(prior, state, optimum, rng) for optimum in new_optima]
    last = old.density.emulator if old else None
    try:
        q = refit(prior, state, modes, last, validation.error if validation else None, rng)
    except (np.linalg.LinAlgError, ValueError):
        if old is None:
            raise
        q = old  # The last good fit will still do.
    is_tested = bool(validation or state.is_tested) and not new_optima
    if old and validations and is_tested:
        draws = q.pooled_draws(512, rng)
        gains = q.density.target.logp(draws) - old.density.target.logp(draws)
        is_tested = validations[-1].supports(gains) and not old.is_exceeded_by(draws)
    return replace(state, q=q, searches=searches, validations=validations, is_tested=is_tested)


def fit_density(
    prior: Prior,
    state: LoopState,
    draws: Sequence[State],
    last: AnyEmulator | None,
    error: float,
    beta: float = 1.0,
) -> SurrogateDensity:
    """Return a surrogate density that is fitted to the runs, to be accurate around `draws`."""
    return SurrogateDensity.fit(
        prior.factorisation,
        _with_typical_unread(prior, state.evaluations, draws[0].position),
        draws,
        last,
        error,
        state.uses_jacobian,
        beta,
        state.blocks or (),
    )


def refit(
    prior: Prior,
    state: LoopState,
    modes: Sequence[Population],
    last: AnyEmulator | None,
    error: float | None,
    rng: np.random.Generator,
) -> SurrogatePosterior:
    """Return a newly fitted q, with the walkers in `modes` moved onto it.

    `error` is the surrogate error of the `last` fit on new calls, if there were any. The fit is
    repeated whenever moving the walkers changes the number of modes.
    """
    earlier = state.validations[-1].error if state.validations else _UNTESTED_ERROR
    guess = earlier if error is None else error
    density = fit_density(prior, state, [mode.draws for mode in modes], last, guess)
    is_trusted = error is not None and error < POOR_ERROR
    q = SurrogatePosterior.equilibrated(density, modes, rng, is_trusted=is_trusted)
    if len(q.modes) == len(modes):
        return q
    return refit(prior, state, q.modes, density.emulator, error, rng)


def _initial_walkers(
    prior: Prior, state: LoopState, optimum: LocalSearch, rng: np.random.Generator
) -> Population:
    """Return walkers from the optimum's normal, and some at distant runs of typical density.

    Local searches end all along a curved ridge, in places that walkers from the optimum would never
    reach. No distant run is used while any search is running, as it may belong to another mode.
    """
    centre = optimum.centre
    walkers = Population.gaussian(
        centre.position, centre.logp, optimum.factor, prior.factorisation.joint, rng
    )
    k = optimum.factor.shape[1]
    runs = state.evaluations
    typical = Evaluations(each for each in runs if each.logp > centre.logp - chi2.isf(0.01, k) / 2)
    if not typical or any(each.is_running for each in state.searches):
        return walkers
    white = optimum.whitened(typical.positions)
    distances = np.linalg.norm(white, axis=1)
    is_far = distances > 2 * chi.isf(1e-4, k)
    for other in significant_optima(state.searches):
        is_far &= distances <= other.distances(typical.positions)
    if not is_far.any():
        return walkers
    # Finite differences come in clusters, of which one run is enough.
    _, firsts = np.unique(np.rint(white[is_far] / 3), axis=0, return_index=True)
    rows = np.flatnonzero(is_far)[firsts]
    positions = dequantised(typical.positions[rows], walkers.joint & ~walkers.continuous, rng)
    outliers = State(positions, typical.logp[rows], np.zeros_like(positions))
    return walkers.mixed_with(outliers, min(0.5, len(rows) / 16), rng)


def _with_typical_unread(prior: Prior, evaluations: Evaluations, draws: Array) -> Evaluations:
    """Return the evaluations, with tabulated runs given the draws' median unread parameters.

    A run from a table says nothing about the parameters that the simulator does not read, such as a
    noise level. With typical values for those, its density shows how well its outputs fit.
    """
    rows = [
        row
        for row, each in enumerate(evaluations)
        if each.run and not each.run.is_full_precision and each.run.is_real and not each.failure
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
