"""What the anchors show together: which are at the same optimum, and whether more are likely."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import chi2

from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.search.trust_region import at_top
from pymc_gphmc.state.local_search import LocalSearch, SearchContext, Stage

NEGLIGIBLE_LOG_MASS = 12.0
LEAST_STARTS = 5
_HORIZON = 10  # steps, within which an anchor must be set to catch up with the best
_NEAR_THE_TOP = 1.2  # nats
_SAME = 3.0  # nats, or pooled standard deviations


def prune(
    searches: Sequence[LocalSearch], context: SearchContext, q: SurrogatePosterior | None
) -> list[LocalSearch]:
    """The anchors, with each ended that has met a better one or that at its pace never will.

    The best one stops near its top, as walkers can do the rest.
    """
    searches = list(searches)
    height = max(each.centre.logp for each in searches)
    for index in np.argsort([-each.centre.logp for each in searches]):
        search = searches[index]
        if search.stage in (Stage.START, Stage.HAS_WALKERS, Stage.ENDED):
            continue
        is_near_top = search.stage == Stage.STEP and search.gain < _NEAR_THE_TOP
        if search.centre.logp == height and is_near_top and not len(search.path):
            search = searches[index] = at_top(search, context)
        reach = _reach(search, searches) if search.is_climbing else 0
        has_joined = any(_has_joined(search, with_walkers_covariance(each, q)) for each in searches)
        if has_joined or _deficit(search, height) > reach:
            searches[index] = replace(search, stage=Stage.ENDED)
    return searches


def significant_optima(searches: Sequence[LocalSearch]) -> list[LocalSearch]:
    """The anchors at optima that have real mass, heaviest first."""
    peaks = sorted((each for each in searches if each.is_at_top), key=lambda each: -each.log_mass)
    return [each for each in peaks if each.log_mass > peaks[0].log_mass - NEGLIGIBLE_LOG_MASS]


def with_walkers_covariance(search: LocalSearch, q: SurrogatePosterior | None) -> LocalSearch:
    """The anchor with the covariance of its walkers, if it has any: they know it better."""
    if q is None or search.stage != Stage.HAS_WALKERS:
        return search
    mode = q.modes[q.regions(search.centre.position[None])[0]]
    return replace(search, factor=mode.dynamics.factor)


def first_arrivals(searches: Sequence[LocalSearch], q: SurrogatePosterior | None) -> list[int]:
    """For each heavy mode, the number of the first start that reached it.

    Optima whose walkers `q` has pooled lie along one ridge, and are one mode.
    """
    firsts: dict[int, int] = {}
    for rank, peak in enumerate(significant_optima(searches)):
        index = next(i for i, each in enumerate(searches) if _leads_to(each, peak))
        first = sum(not each.is_neighbour for each in searches[:index])
        mode = (
            q.regions(peak.centre.position[None])[0]
            if q and peak.stage == Stage.HAS_WALKERS
            else ~rank
        )
        firsts[mode] = min(first, firsts.get(mode, first))
    return list(firsts.values())


def is_rugged(searches: Sequence[LocalSearch]) -> bool:
    """Whether some anchor has stalled far below the best."""
    height = max(each.centre.logp for each in searches)
    stalled = [each for each in searches if each.stage == Stage.HAS_WALKERS or each.recent_gain < 1]
    return any(_deficit(each, height) > 0 for each in stalled)


def _reach(search: LocalSearch, searches: Sequence[LocalSearch]) -> float:
    """How far a climbing anchor may yet be expected to rise.

    BFGS crawls along a valley, and is given long. Once walkers wait for the search, others are not.
    """
    if len(search.path):
        return 4 * _HORIZON * search.recent_gain
    if len(search.logp_history) > 2 and any(each.stage == Stage.HAS_WALKERS for each in searches):
        earlier, last = np.diff(search.logp_history[-3:])
        return max(earlier, 3 * last)
    return _HORIZON * search.recent_gain


def _deficit(search: LocalSearch, height: float) -> float:
    """How far it lies below anything that could matter beside an optimum of this `height`."""
    return height - search.centre.logp - NEGLIGIBLE_LOG_MASS - search.factor.shape[1]


def _has_joined(search: LocalSearch, peak: LocalSearch) -> bool:
    """Of two anchors at one optimum, the lower yields, unless it has walkers."""
    is_ahead = peak.centre.logp >= search.centre.logp or peak.stage == Stage.HAS_WALKERS
    may_yield = search is not peak and peak.is_at_top and (is_ahead or not search.is_at_top)
    return may_yield and _leads_to(search, peak)


def _leads_to(search: LocalSearch, peak: LocalSearch) -> bool:
    """Whether `search` has stopped beside `peak`, lies in its normal, or heads for its centre.

    The normal has no width along an integer.
    """
    offset = search.centre.position - peak.centre.position
    if offset[~peak.factor.any(axis=1)].any() or search.centre.run is None:
        return False
    rise = search.centre.logp - peak.centre.logp
    pooled = np.c_[search.factor, peak.factor] / np.sqrt(2)
    has_stopped = search.is_at_top or search.stage == Stage.ENDED
    distance = np.linalg.norm(np.linalg.lstsq(pooled, offset)[0])
    if has_stopped and abs(rise) < _SAME and distance < _SAME:
        return True
    k = peak.factor.shape[1]
    here, goal = np.sum(peak.whitened(np.array([search.centre.position, search.goal])) ** 2, axis=1)
    return (here < chi2.isf(1e-4, k) and rise + here / 2 < _SAME) or goal < min(
        here, chi2.isf(0.1, k)
    )
