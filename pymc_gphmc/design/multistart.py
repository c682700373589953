"""Local searches from many starts, which find every separate optimum that has real mass."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.basins import NEGLIGIBLE_LOG_MASS, SHALLOW, Basin, Basins
from pymc_gphmc.design.exploration import Search
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.laplace import Laplace, measure_width, plateau_probes
from pymc_gphmc.design.screening import Screen
from pymc_gphmc.design.starts import first_finite, shrunk
from pymc_gphmc.design.tempering import Annealing, batch_for_tempering, simmer, temper
from pymc_gphmc.design.trust_region import Searching, TrustRegion
from pymc_gphmc.design.verification import try_gradient
from pymc_gphmc.posterior.exact import Evaluation, Evaluations

N_SCREENED = 128  # A basin with 5% of the prior holds one of them, 999 times in 1,000.
_MOST_TEMPERATURES, _N_TEMPERED = 8, 4
_LEAST_STARTS, _MOST_STARTS, _MOST_CALLS = 3, 200, 4000
# Starts go on while both they and their calls are fewer than in one of these pairs.
_EFFORT = [(6, 1000), (24, 150)]
_EFFORT_AMONG_OPTIMA = [*_EFFORT, (8, 1500), (40, 300)]
_CALLS_FOR_UNSEEN_MODES = 800
_LARGEST_SHARE = 0.85  # of the budget: whatever happens, the rest is left for learning

Running = dict[Any, Array]
"""Local searches, each with the positions that it waits for."""


class Multistart:
    """A search in the prior's scales `basis`, from `n_wanted` starts or as many as it takes.

    The first `n_former` starts are optima that a full search has found before.
    """

    def __init__(
        self,
        history: History,
        basis: Array,
        rng: np.random.Generator,
        n_wanted: int | None,
        n_former: int = 0,
    ) -> None:
        self.history, self.basins, self.n_starts = history, Basins(), 0
        self._basis, self._rng, self._n_wanted = basis, rng, n_wanted
        self._n_former, self._n_screened, self._is_out_of_calls = n_former, 0, False

    @property
    def result(self) -> Search:
        is_cut_short = self._is_out_of_calls and not self.basins.is_confirmed
        return Search(self.n_starts, is_cut_short, self._is_still_finding)

    @property
    def _is_still_finding(self) -> bool:
        return self.basins.is_still_finding(self.n_starts - self._n_former)

    def run(
        self, chosen: Sequence[Array], draws: Array, screened: int | Evaluations
    ) -> Asking[None]:
        """Follow the `chosen` starts, then the best of the `screened`, or of that many `draws`."""
        history, self._chosen, self._draws = self.history, list(chosen), list(draws)
        self._prior, self._unprobed, self._plateaus = draws, list[Laplace](), list[Laplace]()
        start = yield from first_finite(history, self._chosen, self._draws, self._rng)
        start = yield from try_gradient(history, start, self._basis, self._rng)
        running = _resumed(self._follow(start), None)
        self._screen = yield from self._screened(screened, start.position)
        yield from self._continue(running)
        # Searches that end in different places show a posterior that is more than one hill.
        is_full = self._n_screened >= N_SCREENED and not self._n_wanted
        if is_full and len(self.basins) > 1 and self._screen and not self._is_explained():
            yield from self._follow_mass()

    def _continue(self, running: Running) -> Asking[None]:
        history = self.history
        cost = 1 if history.uses_jacobian else max(1, history.factorisation.simulator.n_inputs)
        while running:
            running = yield from self._advance(running)
            yield from self._measure_new_optima()
            while len(running) * cost < history.width and (search := self._next()):
                running |= _resumed(search, None)

    def _follow_mass(self) -> Asking[None]:
        """Temper, and start from the best runs that no known basin accounts for.

        Walkers set out from the prior or, past a plateau or a lesser optimum, from the best runs.
        """
        history, n_before = self.history, len(self.history.evaluations)
        size = max(history.width, batch_for_tempering(history))
        heights = [
            b.laplace.optimum.logp for b in self.basins if self._is_in_contention(b.laplace.optimum)
        ]
        allowance = min(history.remaining / 8, _MOST_TEMPERATURES * size)
        # Tempering only adds to the search, so a fit that fails merely ends it.
        with suppress(np.linalg.LinAlgError):
            if self._plateaus or min(heights, default=math.inf) < history.best - SHALLOW / 2:
                yield from simmer(history, self._prior, size, 2 * allowance, self._rng)
            else:
                hot = Annealing.from_prior(history, self._prior, self._rng, self._screen.draws)
                yield from temper(hot, size, allowance, self._rng)
        ranked = sorted(history.evaluations[n_before:], key=lambda each: -each.logp)
        for start in ranked[:_N_TEMPERED]:
            if self._is_in_contention(start) and self._can_afford_one():
                yield from self._continue(_resumed(self._follow_if_apart(start), None))

    def _follow_if_apart(self, start: Evaluation) -> Searching[None]:
        is_higher = start.logp > self.basins.height
        if is_higher or (yield from self.basins.connected(start))[1] > SHALLOW:
            yield from self._follow(start)

    def _screened(self, n: int | Evaluations, working: Array) -> Asking[Screen]:
        """Evaluate `n` draws. If nearly all fail, some are tried nearer to a point that works."""
        if isinstance(n, Evaluations):
            return Screen(self.history.factorisation, n[:: len(n) // (4 * N_SCREENED) + 1])
        history, draws = self.history, self._draws[:n]
        del self._draws[:n]
        answers = [*(yield from history.evaluate(np.array(draws), "search"))]
        if sum(each.logp > -np.inf for each in answers) < len(draws) // 8:
            nearer = shrunk(draws[: n // 4], working, self._rng)
            answers += yield from history.evaluate(nearer, "search")
        self._n_screened = len(answers)
        return Screen(history.factorisation, answers)

    def _next(self) -> Searching[None] | None:
        """The next local search, if another is wanted."""
        if self._plateaus and not (self._unprobed or self.basins.is_confirmed):
            self._unprobed = self._plateaus[:1] * (self.history.n_calls < _MOST_CALLS / 3)
        is_due = (self._chosen or self._unprobed) and self.n_starts < (self._n_wanted or math.inf)
        if not ((is_due or self._wants_more()) and self._can_afford_one()):
            return None
        if self._unprobed:
            return self._probe(self._unprobed.pop())
        if self._chosen:
            return self._try(self._chosen.pop(0))
        if self._screen:
            start = self._screen.take([basin.seen for basin in self.basins])
            return (
                self._follow(start)
                if start.run and start.run.is_exact
                else self._try(start.position)
            )
        return self._try(self._draws.pop(0)) if self._draws else None

    def _wants_more(self) -> bool:
        """Cheap starts are followed by the dozen, dear ones fewer; rival optima call for more."""
        basins, n, spent = self.basins, self.n_starts, self.history.n_calls - self._n_screened
        if self._n_wanted is not None:
            return n < self._n_wanted
        is_open = self._is_still_finding and n < _MOST_STARTS and spent < _MOST_CALLS
        if n < _LEAST_STARTS or is_open:
            return True
        if self._n_former:
            return n < self._n_former + 2
        if self._is_explained():
            return False
        if len(basins.heavy) > 1 and basins.n_unseen(n) > 0.5 and spent < _CALLS_FOR_UNSEEN_MODES:
            return True
        effort = _EFFORT_AMONG_OPTIMA if len(basins) > 1 else _EFFORT
        return any(n < most and spent < calls for most, calls in effort)

    def _is_explained(self) -> bool:
        seen = [basin.seen for basin in self.basins]
        return self._n_screened >= N_SCREENED and self._screen.is_explained(seen)

    def _can_afford_one(self) -> bool:
        basins, spent = self.basins, self.history.n_calls
        is_settled = basins.is_confirmed and not self._is_still_finding
        share = 0.5 if is_settled and not self._n_wanted else _LARGEST_SHARE
        half_a_start = (spent - self._n_screened) / self.n_starts / 2
        self._is_out_of_calls |= spent + half_a_start > share * self.history.max_calls
        return not self._is_out_of_calls

    def _advance(self, running: Running) -> Asking[Running]:
        """Evaluate all the local searches' requests as one batch, and collect their next ones."""
        history, positions = self.history, np.concatenate(list(running.values()))
        if history.n_calls + len(positions) > _LARGEST_SHARE * history.max_calls:
            for search in running:
                search.close()
            self._is_out_of_calls = True
            return {}
        answers, following = iter((yield from history.evaluate(positions, "search"))), Running()
        for search, request in running.items():
            following |= _resumed(search, [next(answers) for _ in request])
        return following

    def _measure_new_optima(self) -> Asking[None]:
        """Also queue, as starts, the neighbours of a heavy optimum along each integer input."""
        history, continuous = self.history, self.history.factorisation.layout.continuous
        units = np.eye(len(continuous))[history.factorisation.joint & ~continuous]
        for basin in self.basins:
            if not basin.is_measured and self._is_in_contention(basin.laplace.optimum):
                n_before = len(history.evaluations)
                basin.laplace = yield from measure_width(
                    history, basin.laplace, history.remaining / 4
                )
                basin.seen += [e for e in history.evaluations[n_before:] if e.logp > -np.inf]
                if basin in self.basins.heavy:
                    self._chosen += list(basin.laplace.optimum.position + np.r_[units, -units])
                if basin is self.basins.heavy[0] and self._screen and not self._is_explained():
                    self._unprobed.append(basin.laplace)
            basin.is_measured = True

    def _try(self, position: Array) -> Searching[None]:
        [start] = yield position[None]
        if start.logp > -np.inf:
            yield from self._follow(start)

    def _probe(self, laplace: Laplace) -> Searching[None]:
        """Follow the best way off a plateau. If there is one, it is probed again later."""
        draws = self._rng.permutation(self._prior)[: (self._n_screened or N_SCREENED) // 2]
        if len(positions := plateau_probes(self.history.factorisation, laplace, draws)):
            best = max((yield positions), key=lambda each: each.logp)
            if best.logp > laplace.optimum.logp + 1:
                self._plateaus.append(laplace)
                yield from self._follow(best)

    def _follow(self, start: Evaluation) -> Searching[None]:
        """One local search, dropped as soon as it joins a known optimum."""
        self.n_starts += 1
        search, seen = TrustRegion(self.history, start, self._basis), [start]
        steps, joined, tested, valley = search.run(), None, None, math.inf
        answers: Any = None
        try:
            while True:
                if (here := search.laplace.optimum) is not tested:
                    tested, joined = here, (yield from self.basins.covering(here))
                if joined:
                    break
                answers = yield steps.send(answers)
                seen += [each for each in answers if each.logp >= start.logp]
        except StopIteration:
            if self._is_in_contention(search.laplace.optimum):
                joined, valley = yield from self.basins.connected(search.laplace.optimum)
        finally:
            self._record(search, joined, seen, is_apart=valley > SHALLOW)

    def _is_in_contention(self, here: Evaluation) -> bool:
        """Far below the best, a local search is given up early, and its end need be no optimum."""
        return here.logp >= self.history.best - 5 * NEGLIGIBLE_LOG_MASS

    def _record(
        self, search: TrustRegion, joined: Basin | None, seen: list[Evaluation], *, is_apart: bool
    ) -> None:
        end, is_complete = search.laplace.optimum, search.is_complete
        if joined is not None:
            joined.n_hits += 1
            joined.seen += seen
            if end.logp > joined.laplace.optimum.logp + NEGLIGIBLE_LOG_MASS:  # It was no optimum.
                joined.n_hits, joined.found_at = 1, self.n_starts - self._n_former
            if end.logp > joined.laplace.optimum.logp + 1:
                joined.laplace, joined.is_measured = search.laplace, False
        elif is_complete or end.logp >= self.history.best - 1 or not self.basins:
            is_news = is_apart or end.logp > self.basins.height + SHALLOW
            found_at = is_news * max(0, self.n_starts - self._n_former)
            is_rival = self._is_in_contention(end)
            self.basins.append(Basin(search.laplace, found_at, is_complete, is_rival, seen))


def _resumed(search: Searching[None], answers: Any) -> Running:
    """The local search with its next request, unless it has ended."""
    try:
        return {search: search.send(answers)}
    except StopIteration:
        return {}
