"""The one road to the expensive function."""

from collections import Counter
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from pymc_gphmc._types import Array, FilePath
from pymc_gphmc.evaluation.call import Call, Simulator
from pymc_gphmc.evaluation.runners import choose_runner
from pymc_gphmc.evaluation.spot_check import spot_check
from pymc_gphmc.evaluation.store import Store

Request = tuple[bytes, int]
"""The bytes of an input, and which repeat is wanted there (0 for the first answer)."""


class Evaluator:
    """Call a simulator at batches of inputs, wherever it runs, and never pay twice.

    Parameters
    ----------
    simulator : Simulator
    store : str or path-like, optional
        A SQLite file that receives every call and replays those it has. If it already holds
        calls, one is repeated now, to check that the simulator has not changed.
    executor : concurrent.futures.Executor, optional
        Runs the calls, also those of the evaluator's copies in other processes of this machine.
    workers : int, optional
        How many calls run at once. Without an executor, more than one means local processes.

    Attributes
    ----------
    width : int
        How many calls run at once.
    """

    def __init__(
        self,
        simulator: Simulator,
        *,
        store: FilePath | None = None,
        executor: Executor | None = None,
        workers: int | None = None,
    ) -> None:
        if not isinstance(store, str | PathLike | None):
            raise TypeError(f"store must be a path such as 'run.db', not {store!r}.")
        self.simulator = simulator
        self._options: dict[str, Any] = {"store": store, "workers": workers}
        self._runner = choose_runner(simulator, executor, workers)
        self.width = self._runner.width
        self._store = None if store is None else self._checked_store(store)

    def evaluate(
        self, inputs: Array, phase: str, *, jacobian: bool = False, repeat: bool = False
    ) -> list[Call]:
        """Return one call for each row of `inputs`, in that order.

        Parameters
        ----------
        inputs : ndarray of shape (B, d)
        phase : str
            The part of the run that is asking.
        jacobian : bool
            Also ask for derivatives. A failure may then be theirs alone.
        repeat : bool
            Ask for a second, independent answer at inputs that were called before.
        """
        points = np.array(inputs, dtype=np.float64)
        if len(points) and points.shape[1:] != (self.simulator.n_inputs,):
            raise ValueError(
                f"inputs has shape {points.shape}, not (B, {self.simulator.n_inputs})."
            )
        if self._store is None:
            return self._run(points, phase, jacobian)
        return self._replay_or_run(self._store, _requests(points, repeat), phase, jacobian)

    def inherit(self, run_key: str) -> list[Call]:
        """Register a run, and return the calls stored before `run_key` was first registered.

        So a resumed script sees what it saw the first time, and a changed one sees everything.
        Each input comes once, oldest first, with its Jacobian if one is stored; a mode's summit
        comes again as a "check". Of more than a few thousand, the newest are kept, and those from
        outside the chains before all others.
        """
        return [] if self._store is None else self._store.inherit(run_key)

    def with_simulator(self, simulator: Simulator, **changes: Any) -> "Evaluator":
        """Return an evaluator for `simulator` with this one's options, but for `changes`."""
        if changes.keys() & {"executor", "workers"}:
            options = self._options | {"workers": None} | changes
        else:
            options = self._options | {"executor": self._runner.executor()} | changes
        if simulator is not self.simulator or options["store"] != self._options["store"]:
            return Evaluator(simulator, **options)
        twin = Evaluator(simulator, **options | {"store": None})  # It has passed its spot check.
        twin._store, twin._options["store"] = self._store, options["store"]
        return twin

    def close(self) -> None:
        """Stop the local workers, to free their memory. They start again when needed."""
        self._runner.close()

    def _checked_store(self, path: FilePath) -> Store:
        store = Store(path, self.simulator.name, self.simulator.n_inputs)
        spot_check(store, lambda point: self._run(point[None], "check", False)[0])
        return store

    def _run(self, points: Array, phase: str, jacobian: bool) -> list[Call]:
        calls = dict(self._runner.run(points, phase, jacobian))
        return [calls[index] for index in range(len(points))]

    def _replay_or_run(
        self, store: Store, requests: list[Request], phase: str, jacobian: bool
    ) -> list[Call]:
        answers: dict[Request, Call] = {}
        for point, repeat in requests:
            if stored := store.find(np.frombuffer(point), jacobian, repeat):
                answers[point, repeat] = replace(stored, phase=phase)
        missing = [request for request in dict.fromkeys(requests) if request not in answers]
        points = np.array([np.frombuffer(point) for point, _ in missing])
        with closing(self._runner.run(points, phase, jacobian)) as finished:
            for index, call in finished:
                answers[missing[index]] = store.add(call, jacobian, repeat=missing[index][1])
        calls = []
        for request in requests:
            calls.append(answers[request])
            answers[request] = replace(answers[request], replayed=True)  # Paid for only once.
        return calls


def _requests(points: Array, repeat: bool) -> list[Request]:
    """Name each row's request. An input repeated several times gets an answer for each."""
    seen: Counter[bytes] = Counter()
    requests = []
    for point in map(np.ndarray.tobytes, points):
        seen[point] += repeat
        requests.append((point, seen[point]))
    return requests
