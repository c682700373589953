"""The one loop that asks a study for calls, makes them and tells it the results."""

import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from statistics import median
from typing import Any, NamedTuple, Protocol

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.runs.run import Run
from pymc_gphmc.state.loop_state import LoopState

_FEW = 0.2  # the largest share of a round that may be left behind as slow
_SLOW = 1.5  # times the median call, plus a second, after which a call is slow
_TICK = 0.2  # seconds between two looks at the calls in flight


class Stage(NamedTuple):
    """Where a study stands: in words, and as its `state` and its calls so far and at most."""

    name: str
    n_rounds: int
    n_calls: int
    max_calls: int | None
    state: LoopState | None


class Study(Protocol):
    """Work that goes by rounds: an `Explorer`, or a campaign that is being run.

    A study records each batch before it hands it out, and each run as its call ends. So a study
    that is resumed first asks for what is left of its recorded batches.

    Attributes
    ----------
    evaluator : Evaluator
    round_size : int
        The size of a round, if the study can learn from a part of one. Otherwise it is 0.
    """

    evaluator: Evaluator
    round_size: int

    @property
    def stage(self) -> Stage: ...

    def ask(self) -> Any:
        """Return the next batch, whose `size` is 0 if no call is wanted for now."""

    def call(self, batch: Any) -> Any:
        """Make the calls of `batch`. With a `round_size`, this may be in a thread of its own."""

    def tell(self, results: Any) -> None:
        """Take what `call` returned."""


def drive(study: Study, *, progressbar: bool) -> None:
    """Make the calls that `study` asks for, until it wants none and none is in flight."""
    flight = _Flight(study)
    with _Bars(disable=not progressbar) as bars:
        evaluator = study.evaluator
        with evaluator.watching(flight.note_end), evaluator.watching(bars.note_end):
            while True:
                began = time.monotonic()
                batch = study.ask()
                seconds_to_ask = time.monotonic() - began
                if progressbar:
                    bars.show(study.stage, batch.size)
                if batch.size:
                    flight.start(batch)
                    flight.wait(seconds_to_ask)
                elif flight.batches:
                    flight.wait()
                else:
                    return


class _Flight:
    """The batches whose calls have begun, and whose results have not been told."""

    def __init__(self, study: Study) -> None:
        self.batches: list[Future[Any]] = []
        self._study = study
        self._n_left = 0
        self._seconds: list[float] = []

    def start(self, batch: Any) -> None:
        """Begin a batch or, if it cannot go on beside the study's own work, make all of it."""
        study = self._study
        if not (study.round_size and study.evaluator.is_concurrent):
            study.tell(study.call(batch))
            return
        self._n_left = batch.size + self._n_left * bool(self.batches)
        future = Future[Any]()

        def settle() -> None:
            try:
                future.set_result(study.call(batch))
            except BaseException as error:
                future.set_exception(error)

        self.batches.append(future)
        threading.Thread(target=settle, daemon=True).start()

    def note_end(self, run: Run) -> None:
        self._n_left -= 1
        self._seconds.append(run.seconds)

    def wait(self, seconds_to_ask: float | None = None) -> None:
        """Tell each batch as it ends, until all have or it is time to ask for the next.

        Asking takes about `seconds_to_ask`. It is time once the workers would run out of calls
        meanwhile, or once only a few slow calls are left. With None, every call is waited for.
        """
        size = self._study.round_size
        n_parallel = self._study.evaluator.n_parallel
        last_crowded = time.monotonic()
        while self.batches:
            for batch in wait(self.batches, _TICK, FIRST_COMPLETED).done:
                self.batches.remove(batch)
                self._study.tell(batch.result())
            if seconds_to_ask is None:
                continue
            usual = median(self._seconds[-size:] or [0.0])
            if self._n_left > min(n_parallel, _FEW * size):
                last_crowded = time.monotonic()
            are_slow = time.monotonic() - last_crowded > _SLOW * usual + 1
            work_left = usual * (self._n_left // n_parallel)
            is_running_out = 0 < work_left < seconds_to_ask and self._n_left < size / 2
            if are_slow or is_running_out:
                return


class _Bars(Progress):
    """Two progress bars: of all the calls, and of those in the present round."""

    def __init__(self, *, disable: bool) -> None:
        figures = TextColumn("{task.completed} {task.fields[text]}")
        columns = "{task.description}", BarColumn(20), figures, TimeElapsedColumn()
        super().__init__(*columns, disable=disable)
        self._all = self.add_task("Starting", total=None, text="calls")
        self._round = self.add_task("", visible=False, text="")

    def show(self, stage: Stage, size: int) -> None:
        """Show the study's `stage`, as a batch of `size` calls begins."""
        text = "calls"
        if stage.state and stage.state.evaluations:
            text += f", best log density {stage.state.best:.1f}"
        if stage.state and stage.state.validations:
            text += f", surrogate error {stage.state.validations[-1].error:.2g}"
        total = stage.max_calls if size else stage.n_calls
        self.update(self._all, description=stage.name, completed=stage.n_calls, text=text)
        self.tasks[0].total = total
        self.tasks[0].finished_time = None
        title = f"Round {stage.n_rounds}"
        self.reset(self._round, total=size, description=title, visible=size > 0, text=f"of {size}")

    def note_end(self, run: Run) -> None:
        self.advance(self._all)
        if not self.tasks[1].finished:  # Slow calls of earlier rounds end in this one too.
            self.advance(self._round)
