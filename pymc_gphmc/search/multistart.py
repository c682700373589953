"""Climb from many starts, and keep every separate summit that has real mass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.posterior.exact import Evaluation
from pymc_gphmc.search.checks import try_gradient
from pymc_gphmc.search.climb import Asking, Climb, Summit
from pymc_gphmc.search.ledger import Ledger
from pymc_gphmc.search.survey import survey

NEGLIGIBLE_LOG_MASS = 12.0
_MAX_FAILED_STARTS = 20
_LARGEST_SHARE = 0.85  # of the budget: whatever happens, the rest is left for learning


@dataclass
class Search:
    """A search in progress, from `starts`, in the prior's scales `basis`.

    With `n_starts` given, exactly that many climbs are made, as far as the budget goes.
    """

    ledger: Ledger
    basis: Array
    rng: np.random.Generator
    n_starts: int | None = None
    summits: list[Summit] = field(default_factory=list)
    hits: list[int] = field(default_factory=list)  # how many complete climbs ended at each summit
    n_climbs: int = 0
    _n_optima: int = 0  # the summits that were in contention when they were found
    _is_out_of_calls: bool = False

    def run(self, starts: Iterator[Array]) -> None:
        """Climb until more starts would not pay, with as many at once as the workers can serve."""
        cost = (
            1 if self.ledger.uses_jacobian else max(1, self.ledger.factorisation.simulator.n_inputs)
        )
        at_once = math.ceil(self.ledger.exact.evaluator.width / cost)
        asking: dict[Asking[None], Array] = {}
        while True:
            while len(asking) < (at_once if self.n_climbs else 1) and self._wants_more():
                if (start := next(starts, None)) is None:
                    break
                ascent = self._ascend(start)
                asking[ascent] = next(ascent)
            if not asking:
                break
            asking = self._answer(asking)
        if not self.summits:
            raise self._no_finite_start()

    def heavy_summits(self) -> list[Summit]:
        """The summits that matter, heaviest first."""
        ranked = sorted(self.summits, key=lambda summit: -summit.log_mass)
        return [s for s in ranked if s.log_mass > ranked[0].log_mass - NEGLIGIBLE_LOG_MASS]

    def is_cut_short(self) -> bool:
        """Whether the budget stopped the search while a better mode was still likely."""
        return self._is_out_of_calls and not self._is_confirmed()

    def is_contested(self) -> bool:
        """Whether the budget stopped a search whose climbs had ended at different optima."""
        return self._is_out_of_calls and self._n_optima > 1

    def _is_confirmed(self) -> bool:
        """Whether a second climb has reached the heaviest summit."""
        masses = [summit.log_mass for summit in self.summits]
        return bool(masses) and self.hits[np.argmax(masses)] > 1

    def _wants_more(self) -> bool:
        """Cheap climbs are made by the dozen, dear ones fewer; rival summits call for more."""
        spent, n_climbs = self.ledger.n_calls, self.n_climbs
        if not n_climbs:
            return spent < _MAX_FAILED_STARTS and self.ledger.remaining > 0
        stages = [(3, math.inf), (6, 1000), (24, 200)]
        if len(self.summits) > 1:
            stages += [(8, 1500), (40, 400)]
        if self.n_starts is not None:
            stages = [(self.n_starts, math.inf)]
        if not any(n_climbs < most and spent < calls for most, calls in stages):
            return False
        share = 0.5 if self._is_confirmed() and not self.n_starts else _LARGEST_SHARE
        self._is_out_of_calls |= spent * (1 + 0.5 / n_climbs) > share * self.ledger.max_calls
        return not self._is_out_of_calls

    def _answer(self, asking: dict[Asking[None], Array]) -> dict[Asking[None], Array]:
        """Evaluate all requests as one batch, and collect the next ones."""
        positions = np.concatenate(list(asking.values()))
        allowed = _LARGEST_SHARE * self.ledger.max_calls - self.ledger.n_calls
        if self.n_climbs and len(positions) > allowed:
            for ascent in asking:
                ascent.close()
            self._is_out_of_calls = True
            return {}
        answers, following = iter(self.ledger.evaluate(positions, "search")), {}
        for ascent, request in asking.items():
            try:
                following[ascent] = ascent.send([next(answers) for _ in request])
            except StopIteration:
                continue
        return following

    def _ascend(self, position: Array) -> Asking[None]:
        """One climb, dropped as soon as it joins a known summit."""
        [start] = yield position[None]
        if start.logp == -np.inf:
            return
        if not self.n_climbs:
            start = try_gradient(self.ledger, start, self.basis, self.rng)
        self.n_climbs += 1
        climb = Climb(self.ledger, start, self.basis)
        steps, joined = climb.run(), None
        answers: Any = None
        try:
            while (joined := self._covering(climb.summit.evaluation)) is None:
                answers = yield steps.send(answers)
        except StopIteration:
            joined = yield from self._connected(climb.summit.evaluation)
        finally:
            self._record(climb, joined)

    def _covering(self, here: Evaluation) -> int | None:
        return next((i for i, s in enumerate(self.summits) if s.covers(here)), None)

    def _is_in_contention(self, here: Evaluation) -> bool:
        """Far below the best, a climb is given up early, and its end need be no optimum."""
        return here.logp >= self.ledger.best - 5 * NEGLIGIBLE_LOG_MASS

    def _connected(self, here: Evaluation) -> Asking[int | None]:
        """A summit with no valley between it and `here`: climbs stall short of rough tops."""
        if not self._is_in_contention(here):
            return None
        for index, (top, _) in enumerate(self.summits):
            between = np.array([[0.5], [0.25], [0.75]]) * (top.position - here.position)
            for offset in between:
                [probe] = yield (here.position + offset)[None]
                if probe.logp < min(here.logp, top.logp) - 1:
                    break
            else:
                return index
        return None

    def _record(self, climb: Climb, joined: int | None) -> None:
        summit = climb.summit
        if joined is not None:
            self.hits[joined] += 1
            if summit.evaluation.logp > self.summits[joined].evaluation.logp + 1:
                self.summits[joined] = summit
        elif (
            climb.is_complete or summit.evaluation.logp >= self.ledger.best - 1 or not self.summits
        ):
            # An ascent that began at its top has seen no curvature, and would cover every start.
            if climb.is_complete and self._is_in_contention(summit.evaluation):
                summit = survey(self.ledger, summit, self.ledger.remaining / 4)
            self.summits.append(summit)
            self.hits.append(int(climb.is_complete))
            self._n_optima += self._is_in_contention(summit.evaluation)

    def _no_finite_start(self) -> Exception:
        evaluations = self.ledger.evaluations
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
            f"No finite start: {self.ledger.factorisation.simulator.name} failed in all {len(failures)} "
            f"calls. {advice} The first failure, at inputs {failures[0].inputs}: "
            f"{failures[0].failure}"
        )
