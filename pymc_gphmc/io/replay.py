"""An evaluator that keeps its runs in a store, and never pays twice."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from pymc_gphmc._types import Array, FilePath
from pymc_gphmc.io.spot_check import spot_check
from pymc_gphmc.io.store import Store
from pymc_gphmc.simulator.evaluator import Evaluator, Review
from pymc_gphmc.simulator.runs import Run, Simulator

Request = tuple[bytes, int]
"""The bytes of an input, and which repeat is wanted there (0 for the first answer)."""


def open_evaluator(
    simulator: Simulator, *, store: FilePath | None = None, **options: Any
) -> Evaluator:
    """An evaluator with `Evaluator`'s options, and a store if one is named.

    If the store holds runs, one is repeated now, to check that the simulator has not changed.
    """
    if not isinstance(store, str | PathLike | None):
        raise TypeError(f"store must be a path such as 'run.db', not {store!r}.")
    evaluator = Evaluator(simulator, **options)
    if store is None:
        return evaluator
    opened = Store(store, simulator.name, simulator.n_inputs)
    spot_check(opened, lambda point: evaluator.evaluate(point[None], "check")[0])
    return StoredEvaluator(evaluator, opened)


def reopen_evaluator(old: Evaluator, simulator: Simulator, **changes: Any) -> Evaluator:
    """An evaluator for `simulator` with the options of `old`, but for `changes`."""
    is_moved = changes.keys() & {"executor", "workers"}
    options = changes if is_moved else old.options() | changes
    if isinstance(old, StoredEvaluator):
        path = options.setdefault("store", old.store.path)
        if simulator is old.simulator and Path(path).expanduser().absolute() == old.store.path:
            del options["store"]  # It has passed its spot check.
            return StoredEvaluator(Evaluator(simulator, **options), old.store)
    return open_evaluator(simulator, **options)


class StoredEvaluator(Evaluator):
    """`evaluator`, but `store` receives every run and replays those that it has."""

    def __init__(self, evaluator: Evaluator, store: Store) -> None:
        vars(self).update(vars(evaluator))
        self.store = store

    def inherit(self, key: str) -> list[Run]:
        return self.store.inherit(key)

    def _answer(
        self, points: Array, phase: str, jacobian: bool, repeat: bool, review: Review
    ) -> list[Run]:
        store, requests = self.store, _requests(points, repeat)
        answers: dict[Request, Run] = {}
        for point, nth in requests:
            if stored := store.find(np.frombuffer(point), jacobian, nth):
                answers[point, nth] = replace(stored, phase=phase)
        missing = [request for request in dict.fromkeys(requests) if request not in answers]
        points = np.array([np.frombuffer(point) for point, _ in missing])
        with closing(self._runner.run(points, phase, jacobian)) as finished:
            for index, call in finished:
                run = review(requests.index(missing[index]), call)
                answers[missing[index]] = store.add(run, jacobian, repeat=missing[index][1])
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
