"""Choose where a campaign's runs are made, and make sure that the right simulator works there."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager

from pymc_gphmc.common.hashes import digest, function_key
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.execution.stored_evaluator import check_unchanged
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.queues.runner import Queued
from pymc_gphmc.queues.scheduler import Scheduler
from pymc_gphmc.runs.run import Run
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
    key = digest(*sorted(function_key(box.routine.function) for box in simulator.blackboxes))
    now = {"simulator": key, "place": type(queue).__name__ if queue else "here"}
    before = store.journal.plan(_KEY) or {}
    runner = None
    if queue:
        root = (queue.folder or store.path.parent) / f"{store.path.name}.jobs"
        runner = Queued(simulator, queue, root)
    evaluator = Evaluator(
        simulator, executor=executor, workers=workers, runner=runner, has_worked=before == now
    )

    def note_success(run: Run) -> None:
        nonlocal before
        if before != now and not run.failure:
            store.journal.replace_plan(_KEY, before := now)

    with closing(evaluator):
        if before.get("simulator") != key:
            if runner and not store.latest(1):  # Nothing vouches for the jobs of another simulator.
                runner.clear()
            check_unchanged(store, evaluator)
            before = now if evaluator.trial.has_passed else {"simulator": key}
            store.journal.replace_plan(_KEY, before)
        with evaluator.watching(note_success):
            yield evaluator
    if runner:
        runner.clear()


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
