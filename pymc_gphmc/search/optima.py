"""What the anchors show together: which are at the same optimum, and whether more are likely."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import chi2

from pymc_gphmc.posterior.surrogate_posterior import Approximation
from pymc_gphmc.search.trust_region import at_top
from pymc_gphmc.state.local_search import Anchor, Ground, Stage

NEGLIGIBLE_LOG_MASS = 12.0
LEAST_STARTS = 5
_HORIZON = 10  # steps, within which an anchor must be set to catch up with the best
_NEAR_THE_TOP = 1.2  # nats
_SAME = 3.0  # nats, or pooled standard deviations


def pruned(anchors: Sequence[Anchor], ground: Ground, q: Approximation | None) -> list[Anchor]:
    """The anchors, with each ended that has met a better one or that at its pace never will.

    The best one stops near its top, as walkers can do the rest.
    """
    anchors = list(anchors)
    height = max(each.centre.logp for each in anchors)
    for index in np.argsort([-each.centre.logp for each in anchors]):
        anchor = anchors[index]
        if anchor.stage in (Stage.VISIT, Stage.SEEDED, Stage.ENDED):
            continue
        is_near_top = anchor.stage == Stage.STEP and anchor.gain < _NEAR_THE_TOP
        if anchor.centre.logp == height and is_near_top and not len(anchor.path):
            anchor = anchors[index] = at_top(anchor, ground)
        reach = _reach(anchor, anchors) if anchor.is_climbing else 0
        has_joined = any(_has_joined(anchor, widened(each, q)) for each in anchors)
        if has_joined or _depth(anchor, height) > reach:
            anchors[index] = replace(anchor, stage=Stage.ENDED)
    return anchors


def heavy(anchors: Sequence[Anchor]) -> list[Anchor]:
    """The anchors at optima that have real mass, heaviest first."""
    peaks = sorted((each for each in anchors if each.is_at_top), key=lambda each: -each.log_mass)
    return [each for each in peaks if each.log_mass > peaks[0].log_mass - NEGLIGIBLE_LOG_MASS]


def widened(anchor: Anchor, q: Approximation | None) -> Anchor:
    """The anchor with the covariance of its walkers, if it has any: they know it better."""
    if q is None or anchor.stage != Stage.SEEDED:
        return anchor
    mode = q.modes[q.regions(anchor.centre.position[None])[0]]
    return replace(anchor, factor=mode.dynamics.factor)


def first_arrivals(anchors: Sequence[Anchor], q: Approximation | None) -> list[int]:
    """For each heavy mode, the number of the first start that reached it.

    Optima whose walkers `q` has pooled lie along one ridge, and are one mode.
    """
    firsts: dict[int, int] = {}
    for rank, peak in enumerate(heavy(anchors)):
        index = next(i for i, each in enumerate(anchors) if _leads_to(each, peak))
        first = sum(not each.is_neighbour for each in anchors[:index])
        mode = (
            q.regions(peak.centre.position[None])[0] if q and peak.stage == Stage.SEEDED else ~rank
        )
        firsts[mode] = min(first, firsts.get(mode, first))
    return list(firsts.values())


def is_rugged(anchors: Sequence[Anchor]) -> bool:
    """Whether some anchor has stalled far below the best."""
    height = max(each.centre.logp for each in anchors)
    stalled = [each for each in anchors if each.stage == Stage.SEEDED or each.pace < 1]
    return any(_depth(each, height) > 0 for each in stalled)


def _reach(anchor: Anchor, anchors: Sequence[Anchor]) -> float:
    """How far a climbing anchor may yet be expected to rise.

    BFGS crawls along a valley, and is given long. Once walkers wait for the search, others are not.
    """
    if len(anchor.path):
        return 4 * _HORIZON * anchor.pace
    if len(anchor.heights) > 2 and any(each.stage == Stage.SEEDED for each in anchors):
        earlier, last = np.diff(anchor.heights[-3:])
        return max(earlier, 3 * last)
    return _HORIZON * anchor.pace


def _depth(anchor: Anchor, height: float) -> float:
    """How far it lies below anything that could matter beside an optimum of this `height`."""
    return height - anchor.centre.logp - NEGLIGIBLE_LOG_MASS - anchor.factor.shape[1]


def _has_joined(anchor: Anchor, peak: Anchor) -> bool:
    """Of two anchors at one optimum, the lower yields, unless it has walkers."""
    is_ahead = peak.centre.logp >= anchor.centre.logp or peak.stage == Stage.SEEDED
    may_yield = anchor is not peak and peak.is_at_top and (is_ahead or not anchor.is_at_top)
    return may_yield and _leads_to(anchor, peak)


def _leads_to(anchor: Anchor, peak: Anchor) -> bool:
    """Whether `anchor` has stopped beside `peak`, lies in its normal, or heads for its centre.

    The normal has no width along an integer.
    """
    offset = anchor.centre.position - peak.centre.position
    if offset[~peak.factor.any(axis=1)].any() or anchor.centre.run is None:
        return False
    rise = anchor.centre.logp - peak.centre.logp
    pooled = np.c_[anchor.factor, peak.factor] / np.sqrt(2)
    has_stopped = anchor.is_at_top or anchor.stage == Stage.ENDED
    distance = np.linalg.norm(np.linalg.lstsq(pooled, offset)[0])
    if has_stopped and abs(rise) < _SAME and distance < _SAME:
        return True
    k = peak.factor.shape[1]
    here, goal = np.sum(peak.whitened(np.array([anchor.centre.position, anchor.goal])) ** 2, axis=1)
    return (here < chi2.isf(1e-4, k) and rise + here / 2 < _SAME) or goal < min(
        here, chi2.isf(0.1, k)
    )
