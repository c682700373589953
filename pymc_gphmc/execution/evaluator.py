"""The evaluator, which turns each batch of inputs into runs of the simulator."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import Finished, Simulator
from pymc_gphmc.execution.executors import Runner, choose_runner
from pymc_gphmc.execution.trial import Trial
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store.journal import Plan

Review = Callable[[int, Run], Run]


class Evaluator:
    """An object that calls a simulator at batches of inputs, here or on workers.

    Parameters
    ----------
    simulator : Simulator
    executor : concurrent.futures.Executor, optional
        Runs the calls, also those of the evaluator's copies in other processes of this machine.
    workers : int, optional
        How many calls run at once. Without an executor, more than one means local workers.
    runner : Runner, optional
        Makes the calls, in place of those two.
    has_worked : bool, optional
        Whether to skip the `trial`. By default only an outside program gets one.

    Attributes
    ----------
    n_parallel : int
        How many calls run at once.
    trial : Trial
        Makes calls one at a time, until one has worked.
    """

    def __init__(
        self,
        simulator: Simulator,
        *,
        executor: Executor | None = None,
        workers: int | None = None,
        runner: Runner | None = None,
        has_worked: bool | None = None,
    ) -> None:
        self.simulator = simulator
        self._runner = runner or choose_runner(simulator, executor, workers)
        self.n_parallel = self._runner.n_parallel
        self.is_concurrent = self._runner.is_concurrent
        if has_worked is None:
            has_worked = not getattr(simulator, "programs", ())
        self.trial = Trial(simulator.name, has_passed=has_worked)
        self._watchers: list[Callable[[Run], None]] = []

    def evaluate(
        self,
        inputs: Array,
        phase: str,
        *,
        jacobian: bool = False,
        repeat: bool | Array = False,
        review: Review = lambda row, run: run,
    ) -> list[Run]:
        """Return one run for each row of `inputs`, in that order.

        Parameters
        ----------
        inputs : ndarray of shape (B, d)
        phase : str
            The purpose of the calls, such as "search" or "sample".
        jacobian : bool
            Also ask for derivatives. A failure may then come from the derivatives alone.
        repeat : bool, or ndarray of shape (B,)
            Ask for a second, independent answer at inputs that were called before.
        review : callable
            Takes a row's index and its run, and returns the run to keep, which may be a failure.
        """
        points = np.array(inputs, dtype=np.float64)
        if len(points) and points.shape[1:] != (self.simulator.n_inputs,):
            raise ValueError(
                f"inputs has shape {points.shape}, not (B, {self.simulator.n_inputs})."
            )
        return self._answer(points, phase, jacobian, np.broadcast_to(repeat, len(points)), review)

    @contextmanager
    def watching(self, watcher: Callable[[Run], None]) -> Iterator[None]:
        """Pass each run to `watcher` as its call ends, even if its batch never does."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.pop()

    def inherit(self, key: str) -> list[Run]:
        """Return the stored runs that the exploration called `key` inherits from earlier ones."""
        return []

    def plan(self, key: str) -> Plan | None:
        """Return the plan that was recorded under `key`, or None."""
        return None

    def with_plan(self, key: str, plan: Plan) -> "Evaluator":
        """Return an evaluator for one batch, which records `plan` and the inputs before calling.

        If a plan was recorded under `key` before, its inputs replace any new ones that differ from
        them only by rounding. Without a store, nothing is recorded.
        """
        return self

    def unstored(self) -> "Evaluator":
        """Return an evaluator that uses the same workers and no store, so each call is new."""
        return self

    def options(self) -> dict[str, Any]:
        """Return the arguments that give another evaluator this executor and number of workers."""
        executor = self._runner.executor()
        return {
            "executor": executor,
            "workers": self.n_parallel,
            "has_worked": self.trial.has_passed,
        }

    def close(self) -> None:
        """Stop the local workers, to free their memory. They start again when needed."""
        self._runner.close()

    def _answer(
        self, points: Array, phase: str, jacobian: bool, repeat: Array, review: Review
    ) -> list[Run]:
        """Return the reviewed run for each point, in order."""
        runs = dict(self.finished(points, phase, jacobian))
        return [review(index, runs[index]) for index in range(len(points))]

    def finished(self, points: Array, phase: str, jacobian: bool) -> Finished:
        """Yield each point's index and run as its call ends, and show the run to any watcher."""
        run_batch = partial(self._runner.run, phase=phase, jacobian=jacobian)
        with closing(self.trial.run(run_batch, points)) as finished:
            for index, run in finished:
                for watcher in self._watchers:
                    watcher(run)
                yield index, run
