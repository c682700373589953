"""Local searches from many starts, which find every separate optimum that has real mass."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.laplace import Laplace, measure_width
from pymc_gphmc.design.trust_region import Searching, TrustRegion
from pymc_gphmc.design.verification import try_gradient
from pymc_gphmc.posterior.exact import Evaluation

NEGLIGIBLE_LOG_MASS = 12.0
_MAX_FAILED_STARTS = 20
_LARGEST_SHARE = 0.85  # of the budget: whatever happens, the rest is left for learning


@dataclass
class Multistart:
    """A search in progress, in the prior's scales `basis`.

    With `n_wanted` given, exactly that many starts are followed, as far as the budget goes.
    """

    history: History
    basis: Array
    rng: np.random.Generator
    n_wanted: int | None = None
    optima: list[Laplace] = field(default_factory=list)
    hits: list[int] = field(default_factory=list)  # how many starts ended at each optimum
    n_starts: int = 0
    _unmeasured: list[int] = field(default_factory=list)
    _n_rivals: int = 0  # the optima that were in contention when they were found
    _is_out_of_calls: bool = False

    def run(self, chosen: Iterable[Array], draws: Array) -> Asking[None]:
        """Follow the `chosen` starts and then the `draws`, until more would not pay."""
        history, starts, running = self.history, self._starts(chosen, draws), dict[Any, Array]()
        while not self.n_starts and self._wants_more() and (x := next(starts, None)) is not None:
            [start] = yield from history.evaluate(x[None], "search")
            if start.logp > -np.inf:
                start = yield from try_gradient(history, start, self.basis, self.rng)
                running = _resumed(self._follow(start), None)
        if not self.n_starts:
            raise _no_finite_start(history)
        cost = 1 if history.uses_jacobian else max(1, history.factorisation.simulator.n_inputs)
        while True:
            while len(running) * cost < history.width and self._wants_more():
                if (x := next(starts, None)) is None:
                    break
                running |= _resumed(self._try(x), None)
            if not running:
                break
            running = yield from self._advance(running)
            while self._unmeasured:
                index = self._unmeasured.pop()
                measuring = measure_width(history, self.optima[index], history.remaining / 4)
                self.optima[index] = yield from measuring

    def heavy_optima(self) -> list[Laplace]:
        """The optima that matter, heaviest first."""
        ranked = sorted(self.optima, key=lambda each: -each.log_mass)
        return [each for each in ranked if each.log_mass > ranked[0].log_mass - NEGLIGIBLE_LOG_MASS]

    def is_cut_short(self) -> bool:
        """Whether the budget stopped the search while a better mode was still likely."""
        return self._is_out_of_calls and not self._is_confirmed()

    def is_contested(self) -> bool:
        """Whether the budget stopped a search whose starts had ended at different optima."""
        return self._is_out_of_calls and self._n_rivals > 1

    def _starts(self, chosen: Iterable[Array], draws: Array) -> Iterator[Array]:
        """A simulator may fail over most of a wide prior, so each draw that fails is followed by
        a start nearer to what worked, or to the initial point."""
        yield from chosen
        for draw in draws:
            n_starts = self.n_starts
            yield draw
            if self.n_starts == n_starts:
                initial = self.history.factorisation.initial
                anchor = self.optima[0].optimum.position if self.optima else initial
                yield anchor + (draw - anchor) * 10 ** self.rng.uniform(-2, -0.3)

    def _is_confirmed(self) -> bool:
        """Whether a second start has reached the heaviest optimum."""
        masses = [each.log_mass for each in self.optima]
        return bool(masses) and self.hits[np.argmax(masses)] > 1

    def _wants_more(self) -> bool:
        """Cheap starts are followed by the dozen, dear ones fewer; rival optima call for more."""
        spent, n_starts = self.history.n_calls, self.n_starts
        if not n_starts:
            return spent < _MAX_FAILED_STARTS and self.history.remaining > 0
        stages = [(3, math.inf), (6, 1000), (24, 200)]
        if len(self.optima) > 1:
            stages += [(8, 1500), (40, 400)]
        if self.n_wanted is not None:
            stages = [(self.n_wanted, math.inf)]
        if not any(n_starts < most and spent < calls for most, calls in stages):
            return False
        share = 0.5 if self._is_confirmed() and not self.n_wanted else _LARGEST_SHARE
        self._is_out_of_calls |= spent * (1 + 0.5 / n_starts) > share * self.history.max_calls
        return not self._is_out_of_calls

    def _advance(self, running: dict[Any, Array]) -> Asking[dict[Any, Array]]:
        """Evaluate all the local searches' requests as one batch, and collect their next ones."""
        history, positions = self.history, np.concatenate(list(running.values()))
        if history.n_calls + len(positions) > _LARGEST_SHARE * history.max_calls:
            for search in running:
                search.close()
            self._is_out_of_calls = True
            return {}
        answers, following = iter((yield from history.evaluate(positions, "search"))), {}
        for search, request in running.items():
            following |= _resumed(search, [next(answers) for _ in request])
        return following

    def _try(self, position: Array) -> Searching[None]:
        [start] = yield position[None]
        if start.logp > -np.inf:
            yield from self._follow(start)

    def _follow(self, start: Evaluation) -> Searching[None]:
        """One local search, dropped as soon as it joins a known optimum."""
        self.n_starts += 1
        search = TrustRegion(self.history, start, self.basis)
        steps, joined = search.run(), None
        answers: Any = None
        try:
            while (joined := self._covering(search.laplace.optimum)) is None:
                answers = yield steps.send(answers)
        except StopIteration:
            joined = yield from self._connected(search.laplace.optimum)
        finally:
            self._record(search, joined)

    def _covering(self, here: Evaluation) -> int | None:
        return next((i for i, each in enumerate(self.optima) if each.covers(here)), None)

    def _is_in_contention(self, here: Evaluation) -> bool:
        """Far below the best, a local search is given up early, and its end need be no optimum."""
        return here.logp >= self.history.best - 5 * NEGLIGIBLE_LOG_MASS

    def _connected(self, here: Evaluation) -> Searching[int | None]:
        """An optimum with no valley between it and `here`: searches stall short of rough tops."""
        if not self._is_in_contention(here):
            return None
        for index, (top, _) in enumerate(self.optima):
            between = np.array([[0.5], [0.25], [0.75]]) * (top.position - here.position)
            for offset in between:
                [probe] = yield (here.position + offset)[None]
                if probe.logp < min(here.logp, top.logp) - 1:
                    break
            else:
                return index
        return None

    def _record(self, search: TrustRegion, joined: int | None) -> None:
        end = search.laplace.optimum
        if joined is not None:
            self.hits[joined] += 1
            if end.logp > self.optima[joined].optimum.logp + 1:
                self.optima[joined] = search.laplace
                self._unmeasured.append(joined)
        elif search.is_complete or end.logp >= self.history.best - 1 or not self.optima:
            self.optima.append(search.laplace)
            self.hits.append(int(search.is_complete))
            if self._is_in_contention(end):
                self._n_rivals += 1
                self._unmeasured.append(len(self.optima) - 1)


def _resumed(search: Searching[None], answers: Any) -> dict[Any, Array]:
    """The local search with its next request, unless it has ended."""
    try:
        return {search: search.send(answers)}
    except StopIteration:
        return {}


def _no_finite_start(history: History) -> Exception:
    evaluations = history.evaluations
    failures = [e for e in evaluations if e.failure not in (None, "-inf")]
    advice = "Pass initvals= with a point where the model has a finite log density."
    if not evaluations:
        return ValueError(f"No finite start: the prior is zero at every point tried. {advice}")
    if len(failures) < len(evaluations):
        return ValueError(
            f"No finite start: the log density was -inf or NaN after all {len(evaluations)} "
            f"calls. Check the data, and what the noise model makes of the outputs. {advice}"
        )
    return ValueError(
        f"No finite start: {history.factorisation.simulator.name} failed in all {len(failures)} "
        f"calls. {advice} The first failure, at inputs {failures[0].inputs}: "
        f"{failures[0].failure}"
    )
