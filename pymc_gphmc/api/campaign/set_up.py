"""Choose where a campaign's runs are made, and make sure that the right simulator works there."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from pathlib import Path

from pymc_gphmc.common.hashes import digest, function_key
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.execution.stored_evaluator import check_unchanged
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.queues.runner import Queued
from pymc_gphmc.queues.scheduler import Scheduler
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.runs.store.store import Store

_KEY = "campaign set-up"


@contextmanager
def checked_evaluator(
    simulator: GraphSimulator,
    store: Store,
    workers: int | None,
    executor: Executor | None,
    queue: Scheduler | None,
) -> Iterator[Evaluator]:
    """Yield an evaluator for a campaign, and close it afterwards.

    The store remembers a hash of the simulator, and the place where that last worked. While both
    hold, a restart costs no call. Another hash calls for a spot check, and another place for a
    trial.
    """
    _check_options(simulator, queue, is_local=workers is not None or executor is not None)
    place = type(queue).__name__ if queue else "here"
    runner = Queued(simulator, queue, _jobs_folder(store, queue)) if queue else None
    evaluator = Evaluator(
        simulator, executor=executor, workers=workers, runner=runner, has_worked=False
    )

    def check() -> None:
        """Make a spot check if the simulator's hash is not the stored one."""
        if (key := _simulator_key(simulator)) != _plan(store).get("simulator"):
            if runner and not store.latest(1):  # Nothing vouches for the jobs of another simulator.
                runner.clear()
            check_unchanged(store, evaluator)
            store.journal.replace_plan(_KEY, {"simulator": key})

    def record_place(run: Run | None = None) -> None:
        if evaluator.trial.has_passed and (plan := _plan(store)).get("place") != place:
            store.journal.replace_plan(_KEY, plan | {"place": place})

    with closing(evaluator):
        check()
        evaluator.trial.has_passed |= _plan(store).get("place") == place
        with evaluator.watching(record_place):
            yield evaluator
        if simulator.programs:  # Their files may have been edited meanwhile.
            check()
        record_place()
    if runner:
        runner.clear()


def _plan(store: Store) -> Plan:
    return store.journal.plan(_KEY) or {}


def _simulator_key(simulator: GraphSimulator) -> str:
    functions = [box.routine.function for box in simulator.blackboxes] or [simulator]
    return digest(*sorted(map(function_key, functions)))


def _jobs_folder(store: Store, queue: Scheduler) -> Path:
    """Return the folder for a store's jobs, which no other store of the same name shares."""
    if queue.folder is None:
        return store.path.with_name(f"{store.path.name}.jobs")
    return queue.folder / f"{store.path.name}-{digest(str(store.path))[:8]}.jobs"


def _check_options(simulator: GraphSimulator, queue: Scheduler | None, *, is_local: bool) -> None:
    if any(box.is_absent for box in simulator.blackboxes):
        raise ValueError(
            "The blackbox has no function, so run() cannot call it. Describe the simulator with "
            "program(), or make the runs yourself with ask() and tell()."
        )
    if queue is not None and not isinstance(queue, Scheduler):
        raise TypeError(
            f"queue must be a scheduler, such as Slurm(time='00:30:00'), not {queue!r}."
        )
    if queue and is_local:
        raise ValueError("With queue=, leave out workers= and executor=, and use Slurm(max_jobs=).")
