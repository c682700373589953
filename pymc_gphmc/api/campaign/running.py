"""A campaign as a study for the driver, which makes its runs and stores them as they end."""

import threading
from contextlib import closing
from copy import copy
from dataclasses import dataclass, field

import numpy as np

from pymc_gphmc.api.campaign.asked_runs import AskedRuns
from pymc_gphmc.api.campaign.chain_status import ChainStatus
from pymc_gphmc.api.campaign.exact_batches import usable_batches
from pymc_gphmc.api.campaign.rounds import Rounds
from pymc_gphmc.api.driver import Stage
from pymc_gphmc.common.errors import EvaluationError, LostCalls, WorkerError
from pymc_gphmc.common.messages import listed, warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.execution.spot_check import N_RECENT_RUNS, spot_check
from pymc_gphmc.learning.stopping import check_start
from pymc_gphmc.posterior.true_density import mark_if_failed
from pymc_gphmc.runs.run import GIVEN, Run
from pymc_gphmc.state.loop_state import LoopState

_MOST_RUNS = 10_000  # to learn from, unless the user sets a budget
_MOST_WITH_CHAINS = 50_000
_SUSPECT_CRASHES = 10  # in a row at the end of a batch, which may mean that the set-up has broken


@dataclass
class Trouble:
    """The runs of a batch that were `lost`, with a `cause`, and the `crashes` that ended it."""

    lost: list[int] = field(default_factory=list)
    cause: str = ""
    crashes: list[int] = field(default_factory=list)


class CampaignRun:
    """One use of `Campaign.run`. All that must outlast it is in the store.

    It learns in rounds of `round_size` until `max_runs` have been asked for in all, and then brings
    the exact runs up to `n_exact`.
    """

    def __init__(
        self,
        rounds: Rounds,
        evaluator: Evaluator,
        round_size: int,
        max_runs: int | None,
        n_exact: int,
    ) -> None:
        self.evaluator = evaluator
        self.round_size = round_size
        self._rounds = rounds
        self._max_runs = max_runs
        self._n_exact = n_exact
        self._begun: dict[int, Array] = {}  # the inputs of each run that was handed out
        self._name = "Searching"
        self._state: LoopState | None = None
        self._is_over = False
        # The threads that store runs need a model of their own, as it may be learning meanwhile.
        self._judge = copy(rounds.called)
        self._judge.output_shapes = None
        self._judging = threading.Lock()

    @property
    def stage(self) -> Stage:
        asked = self._rounds.asked()
        is_exact = asked.is_exact[asked.pending].any()
        name = "Exact runs" if is_exact else self._name
        max_calls = len(asked.inputs) if is_exact else self._max_runs
        return Stage(name, len(asked.batches), int(asked.is_told.sum()), max_calls, self._state)

    def ask(self) -> Array:
        """Return the numbers of the pending runs that have not begun, or else ask for more."""
        asked = self._rounds.asked()
        if all(number in self._begun for number in asked.pending):
            self._ask_for_more(asked)
            asked = self._rounds.asked()
        new = {n: asked.inputs[n] for n in asked.pending.tolist() if n not in self._begun}
        self._begun |= new
        # The initial point is the likeliest to work, so it is the run that is made alone.
        called = self._rounds.called
        [initial], _ = called.before(called.initial[None])
        return np.array(sorted(new, key=lambda number: np.any(new[number] != initial)))

    def call(self, batch: Array) -> Trouble:
        """Make these runs and store each as it ends. A run that is lost holds up no other."""
        left = {self._begun[number].tobytes(): number for number in batch.tolist()}
        trouble = Trouble()
        while left and not self._is_over:
            points = np.array([*map(np.frombuffer, left)])
            try:
                with closing(self.evaluator.finished(points, GIVEN, False)) as finished:
                    for index, run in finished:
                        self._store(run)
                        number = left.pop(points[index].tobytes())
                        trouble.crashes = [*trouble.crashes, number] if run.failure else []
                        if self._is_over:
                            break
            except LostCalls as error:
                trouble.lost += [left.pop(point.tobytes()) for point in error.points]
                trouble.cause = str(error)
        return trouble

    def tell(self, results: Trouble) -> None:
        if len(results.crashes) >= min(_SUSPECT_CRASHES, self.round_size):
            self._check_for_outage(results.crashes)
        if results.lost:
            self._settle_lost(sorted(results.lost), results.cause)

    def close(self) -> None:
        """Have every batch that is still in flight cancel its remaining calls."""
        self._is_over = True

    def _check_for_outage(self, crashes: list[int]) -> None:
        """Stop, and make the `crashes` pending again, if a run that once worked now fails too."""
        if change := spot_check(self._rounds.store.latest(N_RECENT_RUNS), self.evaluator).change:
            self._rounds.asked().retry(crashes)
            raise EvaluationError(
                f"The simulator has stopped working, so its last {len(crashes)} failures were "
                f"taken back. Mend it, and run() again. A run that had worked was repeated: "
                f"{change}"
            )

    def _settle_lost(self, lost: list[int], cause: str) -> None:
        """Give up the lost runs that were to learn from. An exact one must stay pending."""
        asked = self._rounds.asked()
        sizes = np.bincount(asked.rounds)
        if np.any(np.bincount(asked.rounds[lost], minlength=len(sizes)) > sizes / 2):
            raise WorkerError(f"Most runs of a round were lost, and are still pending. {cause}")
        asked.give_up(number for number in lost if not asked.is_exact[number])
        if all(asked.batches[index].chains for index in asked.rounds[lost]):
            return  # The members that wait for them will ask for them again.
        remedy = "To make them, retry() those numbers and run() again."
        if asked.is_exact[lost].any():
            remedy = "sample() needs every exact run, so run() again."
        warn(f"Lost runs: {listed([*map(str, lost)])}. {remedy} {cause}")

    def _ask_for_more(self, asked: AskedRuns) -> None:
        """Record the next batch, if the campaign wants one that need not wait for pending runs."""
        most = _MOST_WITH_CHAINS if any(batch.chains for batch in asked.batches) else _MOST_RUNS
        n_allowed = (self._max_runs or most) - np.sum(~asked.is_exact)
        if len(asked.pending) and n_allowed <= 0:
            return
        status = self._rounds.status(asked)
        self._state = status.state
        self._name = status.verdict.capitalize()
        if asked.told:
            check_start(self._rounds.called, status.state, is_over=n_allowed <= 0)
        ends = ("done", "blocked") if self._max_runs else ("done", "blocked", "stalled")
        if status.verdict not in ends and n_allowed > 0:
            self._rounds.ask(int(min(self.round_size, n_allowed)), status=status)
        elif status.verdict != "done" or len(asked.pending):
            return
        elif isinstance(status, ChainStatus):
            if status.n_draws < self._n_exact:
                self._rounds.ask(self.round_size, status=status)
        elif self._n_exact:
            usable = usable_batches(self._rounds.called, status.finalised, asked)
            n_missing = self._n_exact - sum(len(asked.batches[index].inputs) for index in usable)
            self._n_exact = 0
            if n_missing > 0:
                self._rounds.ask(n_missing, exact=True)

    def _store(self, run: Run) -> None:
        with self._judging:
            run = mark_if_failed(self._judge, self._judge.initial, run)
        self._rounds.store.add(run, False, 0)
