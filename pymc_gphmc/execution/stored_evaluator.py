"""An evaluator that keeps its runs in a store, and never makes the same call twice."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.common.types import Array, FilePath
from pymc_gphmc.execution.call import Simulator
from pymc_gphmc.execution.evaluator import Evaluator, Review
from pymc_gphmc.execution.spot_check import N_RECENT_RUNS, change_at_extremes, spot_check
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.runs.store.schema import CHANGED
from pymc_gphmc.runs.store.store import INHERITED, Store

Query = tuple[bytes, int]
"""The bytes of an input, and which repeat is wanted there (0 for the first answer)."""


def open_evaluator(
    simulator: Simulator, *, store: FilePath | None = None, recheck: str = "", **options: Any
) -> Evaluator:
    """Return an evaluator with `Evaluator`'s `options`, which uses a `store` if one is named.

    The store must pass `check_unchanged`.
    """
    evaluator = Evaluator(simulator, **options)
    if store is None:
        return evaluator
    opened = Store(store, simulator.name, simulator.n_inputs, getattr(simulator, "data_key", ""))
    check_unchanged(opened, evaluator, recheck)
    if remember_later := getattr(simulator, "remember_later", None):
        remember_later(
            lambda: [run for run in opened.all() if run.is_full_precision] + opened.emulated()
        )
    return StoredEvaluator(evaluator, opened)


def check_unchanged(store: Store, evaluator: Evaluator, recheck: str = "") -> None:
    """Refuse a store whose runs the simulator no longer gives, or else record the simulator there.

    If the store holds runs, one is repeated. The most extreme runs of the phase `recheck` are
    repeated too. So are those of all phases if a blackbox's code has been edited, since an edit may
    change only some of its answers.
    """
    simulator = evaluator.simulator
    change = spot_check(store.latest(N_RECENT_RUNS), evaluator).change
    code = {"code": getattr(simulator, "code_keys", [])}
    stored_code = store.journal.plan("code")
    is_edited = stored_code not in (None, code)
    if (recheck or is_edited) and not change:
        runs = [run for run in store.latest(INHERITED) if is_edited or run.phase == recheck]
        change = change_at_extremes(runs, evaluator)
    if change:
        raise StoreError(
            f"The simulator has changed since it filled {store.path}: {change}\n{CHANGED}"
        )
    store.adopt(simulator.names)
    if stored_code != code:
        store.journal.replace_plan("code", code)


def reopen_evaluator(old: Evaluator, simulator: Simulator, **changes: Any) -> Evaluator:
    """Return an evaluator for `simulator` with the options of `old`, updated by `changes`."""
    is_moved = changes.keys() & {"executor", "workers"}
    options = changes if is_moved else old.options() | changes
    if isinstance(old, StoredEvaluator):
        path = options.setdefault("store", old.store.path)
        if simulator is old.simulator and Path(path).expanduser().absolute() == old.store.path:
            del options["store"]  # The store has already passed its spot check.
            return StoredEvaluator(Evaluator(simulator, **options), old.store)
    return open_evaluator(simulator, **options)


class StoredEvaluator(Evaluator):
    """An evaluator that answers from a store where it can, and commits each new run to it."""

    def __init__(
        self, evaluator: Evaluator, store: Store, entry: tuple[str, Plan] | None = None
    ) -> None:
        vars(self).update(vars(evaluator))
        self.store = store
        self._entry = entry
        self._unstored = evaluator.unstored()

    def unstored(self) -> Evaluator:
        return self._unstored

    def plan(self, key: str) -> Plan | None:
        return self.store.journal.plan(key)

    def with_plan(self, key: str, plan: Plan) -> Evaluator:
        return StoredEvaluator(self, self.store, (key, plan))

    def inherit(self, key: str) -> list[Run]:
        return self.store.inherit(key)

    def _answer(
        self, points: Array, phase: str, jacobian: bool, repeat: Array, review: Review
    ) -> list[Run]:
        if self._entry:
            points = _snap_to_recorded(points, self.store.journal.record_plan(*self._entry, points))
        store = self.store
        queries = _queries(points, repeat)
        answers: dict[Query, Run] = {}
        for row, (point, nth) in enumerate(queries):
            if stored := store.find(np.frombuffer(point), jacobian, nth):
                answers[point, nth] = review(row, replace(stored, phase=phase))
        missing = [query for query in dict.fromkeys(queries) if query not in answers]
        points = np.array([np.frombuffer(point) for point, _ in missing])
        with closing(self.finished(points, phase, jacobian)) as finished:
            for index, call in finished:
                run = review(queries.index(missing[index]), call)
                answers[missing[index]] = store.add(run, jacobian, repeat=missing[index][1])
        calls = []
        for query in queries:
            calls.append(answers[query])
            answers[query] = replace(answers[query], replayed=True)  # A duplicate is free.
        return calls


@np.errstate(over="ignore", invalid="ignore")
def _snap_to_recorded(points: Array, recorded: Array) -> Array:
    """Return `points`, taking the `recorded` row wherever the two differ only by rounding."""
    if recorded.size != points.size or not points.size:
        return points
    recorded = recorded.reshape(points.shape)
    precision = np.where(recorded == recorded.astype(np.float32), 1e-6, 1e-11)
    spread = np.median(np.abs(recorded - np.median(recorded, axis=0)), axis=0)
    is_same = np.abs(points - recorded) <= precision * np.abs(recorded) + 1e-6 * spread
    return np.where(is_same.all(axis=1, keepdims=True), recorded, points)


def _queries(points: Array, repeat: Array) -> list[Query]:
    """Return each row's key in the store. Each repeat of an input gets a key of its own."""
    seen: Counter[bytes] = Counter()
    queries = []
    for point, is_repeat in zip(map(np.ndarray.tobytes, points), repeat.tolist(), strict=True):
        seen[point] += is_repeat
        queries.append((point, seen[point] * is_repeat))
    return queries
