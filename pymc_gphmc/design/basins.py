"""The optima that local searches have reached, and whether more are likely to be found."""

from dataclasses import dataclass, field

import numpy as np

from pymc_gphmc.design.laplace import Laplace
from pymc_gphmc.design.trust_region import Searching
from pymc_gphmc.posterior.exact import Evaluation

NEGLIGIBLE_LOG_MASS = 12.0


@dataclass(eq=False)
class Basin:
    """An optimum, the searches that ended there, and all that they saw on the way."""

    laplace: Laplace
    found_at: int  # how many starts had been followed by then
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
        w = len(self.heavy)
        return w * (w + 1) / (n_starts - w - 2) if n_starts > w + 2 else np.inf

    def covering(self, here: Evaluation) -> Basin | None:
        """A basin in whose bulk `here` lies. Until a width is measured, it is only a guess."""
        return next((b for b in self if b.is_measured and b.laplace.covers(here)), None)

    def connected(self, here: Evaluation) -> Searching[Basin | None]:
        """A basin with no valley between it and `here`: searches stall short of rough tops."""
        for basin in sorted(self, key=lambda each: each.laplace.distance(here))[:3]:
            top = basin.laplace.optimum
            for fraction in 0.5, 0.25, 0.75:
                [probe] = yield (here.position + fraction * (top.position - here.position))[None]
                if probe.logp < min(here.logp, top.logp) - 1:
                    break
            else:
                return basin
        return None
