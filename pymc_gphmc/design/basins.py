"""The optima that local searches have reached, and whether more are likely to be found."""

from dataclasses import dataclass, field

import numpy as np

from pymc_gphmc.design.laplace import Laplace
from pymc_gphmc.design.trust_region import Searching
from pymc_gphmc.posterior.exact import Evaluation

NEGLIGIBLE_LOG_MASS = 12.0
LEVEL, SHALLOW = 1.0, 4.0
"""The depths in nats of a valley that is none, and of one that walkers cross by themselves."""


@dataclass(eq=False)
class Basin:
    """An optimum, the searches that ended there, and all that they saw on the way."""

    laplace: Laplace
    found_at: int  # how many starts had been followed by then; 0 if it is no news, as on a ridge
    n_hits: int
    is_rival: bool  # whether it was in contention when it was found
    seen: list[Evaluation] = field(default_factory=list)
    is_measured: bool = False


class Basins(list[Basin]):
    @property
    def heavy(self) -> list[Basin]:
        """Those with real mass, heaviest first."""
        ranked = sorted(self, key=lambda basin: -basin.laplace.log_mass)
        least = ranked[0].laplace.log_mass - NEGLIGIBLE_LOG_MASS if ranked else 0
        return [basin for basin in ranked if basin.laplace.log_mass > least]

    @property
    def height(self) -> float:
        """The log density at the highest optimum."""
        return max(basin.laplace.optimum.logp for basin in self)

    @property
    def has_rivals(self) -> bool:
        return sum(basin.is_rival for basin in self) > 1

    @property
    def is_confirmed(self) -> bool:
        """Whether a second start has reached the heaviest optimum."""
        return bool(self) and self.heavy[0].n_hits > 1

    def is_still_finding(self, n_starts: int) -> bool:
        """Whether the later half of the starts found a mode: Good and Turing's sign of more."""
        return self.has_rivals and n_starts < 2 * max(each.found_at for each in self.heavy) + 2

    def n_unseen(self, n_starts: int) -> float:
        """The expected number of modes not found yet (Boender and Rinnooy Kan 1987)."""
        w = sum(basin.found_at > 0 for basin in self.heavy)
        return w * (w + 1) / (n_starts - w - 2) if n_starts > w + 2 else np.inf

    def covering(self, here: Evaluation) -> Searching[Basin | None]:
        """A basin in whose bulk `here` lies. Its width is an estimate, so one call checks it."""
        for basin in [each for each in self if each.is_measured and each.laplace.covers(here)]:
            if (yield from _valley(here, basin.laplace.optimum, [0.5])) <= LEVEL:
                return basin
        return None

    def connected(self, here: Evaluation) -> Searching[tuple[Basin | None, float]]:
        """A basin with no valley between it and `here`, as searches stall short of rough tops.

        Also the depth of the shallowest valley that was found.
        """
        least = np.inf
        for basin in sorted(self, key=lambda each: each.laplace.distance(here))[:3]:
            least = min(least, (yield from _valley(here, basin.laplace.optimum, [0.5, 0.25, 0.75])))
            if least <= LEVEL:
                return basin, least
        return None, least


def _valley(a: Evaluation, b: Evaluation, fractions: list[float]) -> Searching[float]:
    """Its depth by the hill-valley test (Ursem 1999), at these fractions of the way to `b`."""
    depth = 0.0
    for fraction in fractions:
        [probe] = yield (a.position + fraction * (b.position - a.position))[None]
        if (depth := max(depth, min(a.logp, b.logp) - probe.logp)) > SHALLOW:
            break
    return depth
