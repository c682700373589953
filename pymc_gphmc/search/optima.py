"""Comparison of the local searches: which share an optimum, and which are not worth continuing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import chi2

from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.search.trust_region import stop_climbing
from pymc_gphmc.state.local_search import LocalSearch, SearchContext, Stage, highest

NEGLIGIBLE_LOG_MASS = 12.0  # nats below the largest log mass, beyond which a mode is ignored
LEAST_STARTS = 5  # the fewest starts that make a search wide enough
STARTS_IF_HARD = 32  # for a rugged posterior, whose best optimum is a plateau or was reached once
_HORIZON = 10  # steps within which a local search must be on course to catch up with the best
_NEAR_OPTIMUM = 1.2  # the expected gain, in nats, under which the best search stops climbing
_SAME = 3.0  # the most nats, and pooled standard deviations, between two points at one optimum


def prune(
    searches: Sequence[LocalSearch], context: SearchContext, q: SurrogatePosterior | None
) -> list[LocalSearch]:
    """Return the searches, with those ended that have joined another or cannot catch up.

    The best search, if its local model is a regression, also stops climbing once it is near its
    optimum, because walkers can do the rest.
    """
    searches = list(searches)
    best_logp = highest(searches).logp
    for index in np.argsort([-each.logp for each in searches]):
        search = searches[index]
        if search.stage in (Stage.START, Stage.HAS_WALKERS, Stage.ENDED):
            continue
        is_near_optimum = search.stage == Stage.STEP and search.gain < _NEAR_OPTIMUM
        if search.logp == best_logp and is_near_optimum and not len(search.path):
            search = searches[index] = stop_climbing(search, context)
        attainable = _attainable_gain(search, searches) if search.is_climbing else 0
        has_joined = any(_has_joined(search, with_walkers_covariance(each, q)) for each in searches)
        if has_joined or _deficit(search, best_logp) > attainable:
            searches[index] = replace(search, stage=Stage.ENDED)
    return searches


def significant_optima(searches: Sequence[LocalSearch]) -> list[LocalSearch]:
    """Return the searches that are at optima of significant mass, largest mass first."""
    optima = sorted(
        (each for each in searches if each.is_at_optimum), key=lambda each: -each.log_mass
    )
    return [each for each in optima if each.log_mass > optima[0].log_mass - NEGLIGIBLE_LOG_MASS]


def with_walkers_covariance(search: LocalSearch, q: SurrogatePosterior | None) -> LocalSearch:
    """Return the search with its walkers' covariance, if it has any, which is the more accurate."""
    if q is None or search.stage != Stage.HAS_WALKERS:
        return search
    mode = q.modes[q.regions(search.centre.position[None])[0]]
    return replace(search, factor=mode.dynamics.factor)


def first_arrivals(searches: Sequence[LocalSearch], q: SurrogatePosterior | None) -> list[int]:
    """Return, for each significant mode, the index of the first start that reached it.

    Optima whose walkers `q` has merged lie along one ridge, and count as one mode.
    """
    firsts: dict[int, int] = {}
    for rank, optimum in enumerate(significant_optima(searches)):
        index = next(i for i, each in enumerate(searches) if _leads_to(each, optimum))
        first = sum(not each.is_neighbour for each in searches[:index])
        mode = (
            q.regions(optimum.centre.position[None])[0]
            if q and optimum.stage == Stage.HAS_WALKERS
            else ~rank
        )
        firsts[mode] = min(first, firsts.get(mode, first))
    return list(firsts.values())


def is_rugged(searches: Sequence[LocalSearch]) -> bool:
    """Return whether some local search has stalled far below the best."""
    best_logp = highest(searches).logp
    stalled = [each for each in searches if each.stage == Stage.HAS_WALKERS or each.recent_gain < 1]
    return any(_deficit(each, best_logp) > 0 for each in stalled)


def is_reached_once(searches: Sequence[LocalSearch], q: SurrogatePosterior | None) -> bool:
    """Return whether the highest search is at an optimum whose level no other start has reached.

    Optima with basins as small as that one's may then remain unseen.
    """
    best = highest(searches)
    level = best.logp - _SAME
    others = (each for each in searches if each is not best and not each.is_neighbour)
    optimum = with_walkers_covariance(best, q)
    is_confirmed = any(each.logp > level or _leads_to(each, optimum) for each in others)
    return best.is_at_optimum and not (best.is_neighbour or is_confirmed)


def was_hard(searches: Sequence[LocalSearch]) -> bool:
    """Return whether the posterior is rugged, and has had the starts that a hard one needs."""
    return n_started(searches) >= STARTS_IF_HARD and is_rugged(searches)


def suspicious_misfit(searches: Sequence[LocalSearch], q: SurrogatePosterior) -> float:
    """Return the nats of misfit above which the search is a likelier cause than the model.

    Only a hard search is suspected. If one start alone reached its best optimum, any misfit counts.
    Starts that agree on a plateau do not show that nothing is higher, so a misfit then counts if a
    fit without it would make the known optima negligible.
    """
    if not was_hard(searches):
        return np.inf
    return -np.inf if is_reached_once(searches, q) else NEGLIGIBLE_LOG_MASS


def n_started(searches: Sequence[LocalSearch]) -> int:
    """Return the number of starts, leaving out neighbours and starts that had zero density."""
    starts = (each for each in searches if not each.is_neighbour)
    return sum(each.centre.run is not None or each.is_running for each in starts)


def _attainable_gain(search: LocalSearch, searches: Sequence[LocalSearch]) -> float:
    """Return how many more nats a climbing search can be expected to gain.

    BFGS is slow along a valley, and so is given more steps. Any other search is given fewer once
    some optimum has walkers, because learning is then waiting for the search to end.
    """
    if len(search.path):
        return 4 * _HORIZON * search.recent_gain
    if len(search.logp_history) > 2 and any(each.stage == Stage.HAS_WALKERS for each in searches):
        earlier, last = np.diff(search.logp_history[-3:])
        return max(earlier, 3 * last)
    return _HORIZON * search.recent_gain


def _deficit(search: LocalSearch, best_logp: float) -> float:
    """Return the nats by which `search` is too low to matter beside an optimum at `best_logp`."""
    return best_logp - search.logp - NEGLIGIBLE_LOG_MASS - search.factor.shape[1]


def _has_joined(search: LocalSearch, optimum: LocalSearch) -> bool:
    """Return whether `search` should end because it duplicates the search at `optimum`.

    Of two searches at one optimum the lower ends, unless it has walkers.
    """
    is_ahead = optimum.logp >= search.logp or optimum.stage == Stage.HAS_WALKERS
    may_yield = (
        search is not optimum and optimum.is_at_optimum and (is_ahead or not search.is_at_optimum)
    )
    return may_yield and _leads_to(search, optimum)


def _leads_to(search: LocalSearch, optimum: LocalSearch) -> bool:
    """Return whether `search` has stopped beside `optimum`, is in its normal or heads for it.

    The normal has no width along an integer, so the two searches' integers must be equal.
    """
    offset = search.centre.position - optimum.centre.position
    if offset[~optimum.factor.any(axis=1)].any() or search.centre.run is None:
        return False
    rise = search.logp - optimum.logp
    pooled = np.c_[search.factor, optimum.factor] / np.sqrt(2)
    has_stopped = search.is_at_optimum or search.stage == Stage.ENDED
    distance = np.linalg.norm(np.linalg.lstsq(pooled, offset)[0])
    if has_stopped and abs(rise) < _SAME and distance < _SAME:
        return True
    k = optimum.factor.shape[1]
    white = optimum.whitened(np.array([search.centre.position, search.goal]))
    here, goal = np.sum(white**2, axis=1)
    is_inside = here < chi2.isf(1e-4, k) and rise + here / 2 < _SAME
    return is_inside or (rise < _SAME and goal < min(here, chi2.isf(0.1, k)))
