"""The one road to the expensive function."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import Simulator
from pymc_gphmc.execution.executors import choose_runner
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store.journal import Plan

Review = Callable[[int, Run], Run]


class Evaluator:
    """Call a simulator at batches of inputs, wherever it runs.

    Parameters
    ----------
    simulator : Simulator
    executor : concurrent.futures.Executor, optional
        Runs the calls, also those of the evaluator's copies in other processes of this machine.
    workers : int, optional
        How many calls run at once. Without an executor, more than one means local processes.

    Attributes
    ----------
    n_parallel : int
        How many calls run at once.
    """

    def __init__(
        self, simulator: Simulator, *, executor: Executor | None = None, workers: int | None = None
    ) -> None:
        self.simulator = simulator
        self._runner = choose_runner(simulator, executor, workers)
        self.n_parallel = self._runner.n_parallel
        self._records: list[list[Run]] = []

    def evaluate(
        self,
        inputs: Array,
        phase: str,
        *,
        jacobian: bool = False,
        repeat: bool | Array = False,
        review: Review = lambda row, run: run,
    ) -> list[Run]:
        """Return one call for each row of `inputs`, in that order.

        Parameters
        ----------
        inputs : ndarray of shape (B, d)
        phase : str
            The part of the run that is asking.
        jacobian : bool
            Also ask for derivatives. A failure may then be theirs alone.
        repeat : bool, or ndarray of shape (B,)
            Ask for a second, independent answer at inputs that were called before.
        review : callable
            Takes a row and its new run, and returns the run to keep: perhaps a failed one.
        """
        points = np.array(inputs, dtype=np.float64)
        if len(points) and points.shape[1:] != (self.simulator.n_inputs,):
            raise ValueError(
                f"inputs has shape {points.shape}, not (B, {self.simulator.n_inputs})."
            )
        return self._answer(points, phase, jacobian, np.broadcast_to(repeat, len(points)), review)

    @contextmanager
    def recording(self) -> Iterator[list[Run]]:
        """A list that takes each call within the block as it ends, also if its batch never does."""
        self._records.append([])
        try:
            yield self._records[-1]
        finally:
            self._records.pop()

    def inherit(self, key: str) -> list[Run]:
        """The runs that earlier explorations left for the one called `key`."""
        return []

    def plan(self, key: str) -> Plan | None:
        """The plan that an earlier run noted under `key`."""
        return None

    def with_plan(self, key: str, plan: Plan) -> "Evaluator":
        """An evaluator for one batch, which notes `plan` and the inputs before it calls.

        If `key` was noted before, inputs that differ from those only by rounding become those.
        """
        return self

    def unstored(self) -> "Evaluator":
        """An evaluator on the same workers whose every answer is a new call."""
        return self

    def options(self) -> dict[str, Any]:
        """The arguments with which another evaluator would run its calls in the same place."""
        return {"executor": self._runner.executor(), "workers": self.n_parallel}

    def close(self) -> None:
        """Stop the local workers, to free their memory. They start again when needed."""
        self._runner.close()

    def _answer(
        self, points: Array, phase: str, jacobian: bool, repeat: Array, review: Review
    ) -> list[Run]:
        runs = dict(self._run(points, phase, jacobian))
        return [review(index, runs[index]) for index in range(len(points))]

    def _run(
        self, points: Array, phase: str, jacobian: bool
    ) -> Generator[tuple[int, Run], None, None]:
        with closing(self._runner.run(points, phase, jacobian)) as finished:
            for index, run in finished:
                for record in self._records:
                    record.append(run)
                yield index, run
