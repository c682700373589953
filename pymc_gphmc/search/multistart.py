"""Multistart search: when local searches start, how many are enough, and which calls each gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.search import optima, screening, trust_region
from pymc_gphmc.search.local_model import has_residuals
from pymc_gphmc.search.optima import LEAST_STARTS, STARTS_IF_HARD
from pymc_gphmc.search.screening import LEAST_SCREENED, N_SCREENED
from pymc_gphmc.state.local_search import LocalSearch, SearchContext, Stage, highest
from pymc_gphmc.state.loop_state import LoopState, SearchStatus
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Request
from pymc_gphmc.state.validation import POOR_ERROR

_USUAL_STARTS = 16  # starts that are made while they are cheap, even if fewer would do
_USUAL_CALLS = 300  # Optional starts go on while the searches have cost fewer calls than this.
# Once the local searches have cost this many calls, only `LEAST_STARTS` are required. A search
# whose modes call for more starts is then reported as still finding modes. At twice this many
# calls, the search ends whatever its state.
_MOST_CALLS = 4000
_N_AROUND = 64  # draws around the best optimum, if it lies on a plateau
_PLATEAU_WIDTH = 0.25  # the width, in prior deviations, above which an input is undetermined
# Local searches run side by side as if at least this many calls were parallel, so that they learn
# from each other's runs even when calls are made one at a time.
_LEAST_PARALLEL = 24
_GOOD_ERROR = 0.1  # the surrogate error, in nats, that releases the calls reserved for a first fit
# The most of the budget that the search may take, leaving the rest for learning.
_BUDGET_SHARE = 0.85


@dataclass(frozen=True)
class Multistart:
    """The rules of a search for modes by many local searches.

    The search makes `n_starts` starts or, if that is None, as many as its stopping rule requires.
    `max_calls` is the budget of the whole exploration, and `n_parallel` calls run at once.
    """

    prior: Prior
    n_starts: int | None
    max_calls: float
    n_parallel: int

    @property
    def chosen(self) -> Array:
        """Return the starts that are fixed in advance, such as the model's initial point."""
        return self.prior.starts[: 1 if self.n_starts == 1 else None]

    def n_allowed(self, state: LoopState) -> float:
        """Return how many more calls the search may make, which is never without limit."""
        if self.max_calls < math.inf:
            return max(0.0, _BUDGET_SHARE * self.max_calls - state.n_calls)
        n_made = min(state.n_calls, sum(run.phase == "search" for run in state.evaluations.runs))
        return max(0.0, 2 * _MOST_CALLS * max(1, (self.n_starts or 0) / _USUAL_STARTS) - n_made)

    def n_spare(self, state: LoopState) -> float:
        """Return how many more calls may widen the search, after reserving some for a good fit."""
        d = self.prior.n_features
        has_fit = any(each.error < _GOOD_ERROR for each in state.validations[-1:])
        n_reserved = 0 if has_fit else (d + 2) * (12 + d if self._is_loglik_only(state) else 8)
        return max(0.0, min(self.n_allowed(state), self.max_calls - n_reserved - state.n_calls))

    def n_to_screen(self, state: LoopState) -> int:
        """Return how many more draws from the prior to call before the local searches start.

        Residuals lead to an optimum from far away, so a few draws are enough if the simulator has
        residuals and many calls run at once.
        """
        if self.n_starts == 1:
            return 0
        is_parallel = self.n_parallel >= LEAST_SCREENED
        needs_few = state.uses_coarse or (is_parallel and self._has_residuals(state))
        n_least = self._n_least_screened(state)
        n_to_pass = 0 if self.n_starts else min(self.max_calls / 2, n_least)
        n_affordable = max(self.max_calls / 4, n_to_pass)
        n_wanted = int(min(n_least if needs_few else N_SCREENED, n_affordable))
        return int(min(self._n_unscreened(state.evaluations, n_wanted), self.n_spare(state)))

    def is_screened(self, state: LoopState) -> bool:
        """Return whether the runs cover enough of the prior to rule out modes elsewhere.

        A search that has once been wide enough stays so, although `refine` uses other draws from
        the prior.
        """
        if self.n_starts or not state.search_status.is_cut_short:
            return True
        return not self._n_unscreened(state.evaluations, self._n_least_screened(state))

    def n_wanted(self, state: LoopState) -> int:
        """Return the fewest calls that let every local search go on, and fit its local model."""
        context = self._context(state)
        n_wanted = sum(trust_region.n_wanted(search, context) for search in state.searches)
        if any(search.stage == Stage.STEP and not len(search.path) for search in state.searches):
            n_wanted = max(n_wanted, self.prior.n_features + 4)
        return n_wanted + self._n_around(state, n_wanted // 2) + self._n_to_screen_now(state)

    def request(self, state: LoopState, n: int, rng: np.random.Generator) -> Request:
        """Return a request for up to `n` calls that advance the search.

        Each running local search gets the calls that it needs, best search first. Any calls that
        are left over are shared among the searches by rank.
        """
        searches = state.searches
        context = self._context(state)
        order = np.argsort([-each.logp if each.centre.run else -np.inf for each in searches])
        running = [index for index in order if searches[index].is_running]
        draws = Request.joined()
        if n_around := min(self._n_around(state, n // 3 * bool(running)), n):
            optimum = optima.significant_optima(searches)[0]
            owner = next(index for index, each in enumerate(searches) if each is optimum)
            factor = optima.with_walkers_covariance(optimum, state.q).factor
            around = screening.around(self.prior, optimum.centre.position, factor, n_around, rng)
            draws = Request.of(around, owner)
        needs = [trust_region.n_wanted(searches[index], context) for index in running]
        counts = np.diff(np.minimum(np.cumsum([0, *needs]), n - draws.size))
        if (n_draws := min(self._n_to_screen_now(state), n - draws.size - counts.sum())) > 0:
            draws = Request.joined(
                draws, screening.request_from_prior(self.prior, state, n_draws, rng)
            )
        takes_more = [searches[index].stage in (Stage.STEP, Stage.SAMPLE) for index in running]
        edges = np.cumsum([0, *takes_more / np.arange(2, len(running) + 2)])
        n_spare = n - draws.size - counts.sum()
        counts += np.diff(np.rint(n_spare * edges / (edges[-1] or 1))).astype(int)
        parts = [
            Request.of(trust_region.positions(searches[index], count, context, rng), index)
            for index, count in zip(running, counts, strict=True)
            if count
        ]
        return Request.joined(*parts, draws)

    def advance(self, state: LoopState, runs: Evaluations) -> LoopState:
        """Return the state after the local searches have learnt from `runs` and new ones begun."""
        context = self._context(state)
        searches = state.searches or [
            LocalSearch.at(position, self.prior) for position in self.chosen
        ]
        searches = [
            trust_region.advance(search, state.request.answers(runs, index), context)
            for index, search in enumerate(searches)
        ]
        # Climbing by finite differences is expensive, and is needless if the only start already
        # lies in the posterior.
        is_expensive = searches[0].stage == Stage.DIFFERENCES and not state.uses_jacobian
        if self.n_starts == 1 and not state.searches and is_expensive:
            searches = [replace(searches[0], stage=Stage.WIDTH)]
        if self.n_allowed(state) < 2 * self.prior.n_features:  # A first fit needs the width.
            best = highest(searches)
            if best.stage == Stage.STEP and len(best.path) > 1:
                searches = [
                    trust_region.stop_climbing(a, context) if a is best else a for a in searches
                ]
        searches = optima.prune(searches, context, state.q)
        state = replace(state, searches=searches + self._neighbours(searches))
        n_due = self._n_due(state)
        known = [optima.with_walkers_covariance(each, state.q) for each in searches]
        starts = screening.ranked_starts(self.prior, state.evaluations, known) if n_due else []
        n_free = self._n_at_once(state) - sum(each.is_running for each in state.searches)
        n_affordable = max(self.n_spare(state), not optima.n_started(state.searches))
        new = [
            trust_region.begin(LocalSearch.at(start.position, self.prior), start, context)
            for start in starts[: int(max(0, min(n_free, n_due, n_affordable)))]
        ]
        state = replace(state, searches=[*state.searches, *new])
        is_explained = n_due > 0 and not starts and not self._n_missing(state)
        return replace(state, search_status=self._status(state, is_explained))

    def new_optima(self, state: LoopState, *, is_over: bool) -> list[LocalSearch]:
        """Return the significant optima that are waiting for walkers.

        If the search `is_over`, those that still lack runs for a first fit are included. So is the
        best search, if it has not reached an optimum and there is no surrogate yet.
        """
        waiting = [
            each
            for each in optima.significant_optima(state.searches)
            if each.stage != Stage.HAS_WALKERS
        ]
        if not is_over:
            return [each for each in waiting if each.stage == Stage.AWAITS_WALKERS]
        if state.searches and state.q is None:
            best = highest(state.searches)
            if best.is_running and not best.is_at_optimum:
                waiting.append(best)
        return waiting

    def _n_needed(self, state: LoopState, searches: Sequence[LocalSearch]) -> int:
        """Return how many starts it takes to conclude that `searches` have found every mode.

        The later half of the starts must have found no new mode (Good 1953), and w modes call for
        w (w + 1) starts and a few more (Boender and Rinnooy Kan 1987).
        """
        firsts = optima.first_arrivals(searches, state.q)
        w = len(firsts)
        is_unconfirmed = not self.n_starts and optima.is_reached_once(state.searches, state.q)
        is_doubtful = is_unconfirmed or self._is_on_plateau(state)
        is_hard = is_doubtful and optima.is_rugged(state.searches)
        n_least = STARTS_IF_HARD if is_hard else LEAST_STARTS
        return max(n_least, 2 * max(firsts, default=0) + 2, w * (w + 1) + w + 2)

    def _n_due(self, state: LoopState) -> int:
        """Return how many more starts to make: at least one if a run is far above every search.

        If `n_starts` is given, it alone decides.
        """
        n_started = optima.n_started(state.searches)
        if self.n_starts:
            return max(0, self.n_starts + len(self.chosen) - 1 - n_started)
        spent = sum(each.n_calls for each in state.searches)
        n_usual = _USUAL_STARTS if spent < min(_USUAL_CALLS, self.max_calls / 4) else 0
        # Several optima may lie on one ridge, so they count only once their walkers could have met.
        is_known = (
            any(each.error < POOR_ERROR for each in state.validations) or len(state.validations) > 3
        )
        counted = [
            replace(each, stage=Stage.ENDED)
            if each.stage != Stage.HAS_WALKERS or not is_known
            else each
            for each in state.searches
        ]
        n_needed = self._n_needed(state, counted) if spent < _MOST_CALLS else LEAST_STARTS
        is_outdone = state.best > highest(state.searches).logp + screening.HIGHER
        return max(n_usual - n_started, n_needed - n_started, is_outdone)

    def _is_on_plateau(self, state: LoopState) -> bool:
        """Return whether the data leave an input undetermined at the best optimum.

        Local searches then agree with each other without showing that there is no better mode. A
        search with residuals finds its own way off a plateau, unless the posterior is rugged.
        """
        significant = optima.significant_optima(state.searches)
        if self.n_starts or not significant or significant[0].is_running:
            return False
        factor = optima.with_walkers_covariance(significant[0], state.q).factor
        widths = np.linalg.norm(factor, axis=1) / 2  # A marginal is wide along any ridge.
        if self._has_residuals(state):  # Residuals can follow a ridge, so use conditional widths.
            if not optima.is_rugged(state.searches):
                return False
            widths = 1 / np.linalg.norm(np.linalg.pinv(factor), axis=0).clip(1e-300)
        is_read = ~self.prior.is_unread & self.prior.factorisation.layout.continuous
        return bool(np.any(is_read & (widths > _PLATEAU_WIDTH * self.prior.basis.sum(axis=1))))

    def _n_around(self, state: LoopState, n_spare: int) -> int:
        """Return how many draws to make around the best optimum, if it lies on a plateau.

        A fixed number come first. On a rugged posterior, each batch then has `n_spare` more.
        """
        if not self._is_on_plateau(state):
            return 0
        n_made = optima.significant_optima(state.searches)[0].n_around
        return max(_N_AROUND - n_made, n_spare * optima.is_rugged(state.searches))

    def _n_to_screen_now(self, state: LoopState) -> int:
        """Return how many of the missing draws from the prior the budget allows now."""
        return int(min(self._n_missing(state), self.n_spare(state))) if state.searches else 0

    def _n_missing(self, state: LoopState) -> int:
        """Return how many more draws from the prior complete the screening and give good starts."""
        if self.n_starts or not state.search_status.is_cut_short:
            return 0
        n_least = self._n_least_screened(state)
        n_made = n_least - self._n_unscreened(state.evaluations, n_least)
        n_good = n_least - self._n_unscreened(state.evaluations.good, n_least)
        n_wanted = np.clip(_USUAL_STARTS // 2 * n_made // max(1, n_good), n_least, N_SCREENED)
        return self._n_unscreened(state.evaluations, n_wanted)

    def _status(self, state: LoopState, is_explained: bool) -> SearchStatus:
        """Return the search's status. `is_explained` says that no candidate start is left."""
        n_ended = optima.n_started([each for each in state.searches if not each.is_running])
        best = highest(state.searches)
        is_wide = is_explained or n_ended >= (self.n_starts or LEAST_STARTS)
        n_needed = self._n_needed(state, state.searches)
        is_unfinished = best.is_climbing or any(
            a.is_neighbour and a.is_running for a in state.searches
        )
        return SearchStatus(
            n_starts=max(1, n_ended),
            is_cut_short=is_unfinished or not (is_wide and self.is_screened(state)),
            is_finding_modes=n_needed > max(n_ended, LEAST_STARTS) and not is_explained,
        )

    def _neighbours(self, searches: Sequence[LocalSearch]) -> list[LocalSearch]:
        """Return new local searches beside each significant optimum, at untried integer levels."""
        factorisation = self.prior.factorisation
        is_integer = factorisation.joint & ~factorisation.layout.continuous
        known = {tuple(each.centre.position[is_integer]) for each in searches}
        positions = {
            tuple(position[is_integer]): position
            for optimum in optima.significant_optima(searches)[::-1]
            for position in self.prior.other_levels(optimum.centre.position)
        }
        new = [position for levels, position in positions.items() if levels not in known]
        return [
            replace(LocalSearch.at(position, self.prior), is_neighbour=True) for position in new
        ]

    def _n_at_once(self, state: LoopState) -> int:
        """Return how many local searches one round has enough calls for."""
        n_parallel = max(self.n_parallel, min(_LEAST_PARALLEL, self.max_calls / 12))
        return max(1, int(n_parallel // (3 + self._is_loglik_only(state) * self.prior.n_features)))

    def _n_least_screened(self, state: LoopState) -> int:
        """Return the fewest draws from the prior that make a sufficient screening.

        A log-likelihood needs more, because it shows nothing of a mode from outside its basin.
        """
        return LEAST_SCREENED * (1 if state.uses_coarse or self._has_residuals(state) else 3)

    def _n_unscreened(self, evaluations: Evaluations, n: int) -> int:
        """Return how many of the prior's first `n` draws `evaluations` do not cover."""
        return len(screening.uncovered_draws(self.prior, evaluations.runs.inputs, n))

    def _is_loglik_only(self, state: LoopState) -> bool:
        """Return whether a call gives only a log-likelihood, with no gradient."""
        return not (self._has_residuals(state) or state.uses_jacobian)

    def _has_residuals(self, state: LoopState) -> bool:
        return has_residuals(self.prior, state.evaluations.good[0])

    def _context(self, state: LoopState) -> SearchContext:
        return SearchContext(self.prior, state.evaluations.runs, state.uses_jacobian, state.best)
