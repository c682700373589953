"""Collect a batch of futures as they finish, and repeat those whose worker or solver was lost."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue

from pymc_gphmc.common.errors import EvaluationError, LostCalls
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import Finished, Simulator, call_simulator
from pymc_gphmc.runs.run import Run

ATTEMPTS = 3  # how many times a call may be lost before that is an error


def gather(submit: Callable[[Array], Future[Run]], points: Array) -> Finished:
    """Yield (index, run) in order of completion. Leaving early cancels the pending calls.

    The simulator's own exceptions come back inside a `Run`, so one that comes from a future is
    the executor's, and says nothing about the density. If a point runs out of attempts, the rest
    of the batch is still yielded before the error is raised.
    """
    pending: dict[Future[Run], int] = {}
    finished: SimpleQueue[Future[Run]] = SimpleQueue()  # `wait` can miss a cancelled future.
    attempts: Counter[int] = Counter()
    abandoned: dict[int, BaseException] = {}

    def start(index: int) -> None:
        attempts[index] += 1
        future = _try_submit(submit, points[index])
        pending[future] = index
        future.add_done_callback(finished.put)

    try:
        for index in range(len(points)):
            start(index)
        while pending:
            future = finished.get()
            index = pending.pop(future)
            if (loss := _loss(future)) is None:
                yield index, future.result()
            elif attempts[index] < ATTEMPTS:
                start(index)
            else:
                abandoned[index] = loss
    finally:
        for future in pending:
            future.cancel()
    for loss in abandoned.values():
        raise _gave_up([points[index] for index in abandoned], loss) from loss


def call_here(simulator: Simulator, point: Array, phase: str, jacobian: bool) -> Run:
    """Make one call in this thread and return its run, retrying a lost call as `gather` does."""
    for _ in range(ATTEMPTS):
        try:
            return call_simulator(simulator, point, phase, jacobian)
        except InterruptedError as error:
            loss = error
    raise _gave_up([point], loss) from loss


def _try_submit(submit: Callable[[Array], Future[Run]], point: Array) -> Future[Run]:
    """Return the future of a call at `point`. An executor's refusal counts as a lost call."""
    try:
        return submit(point)
    except Exception as error:
        refused: Future[Run] = Future()
        refused.set_exception(error)
        return refused


def _loss(future: Future[Run]) -> BaseException | None:
    """Return the error with which the call of `future` was lost, or None if it was not lost."""
    error = CancelledError() if future.cancelled() else future.exception()
    return None if isinstance(error, EvaluationError | KeyboardInterrupt) else error


def _gave_up(points: list[Array], loss: BaseException) -> LostCalls:
    """Return the error for calls that were lost at every attempt, the first of them by `loss`."""
    if isinstance(loss, InterruptedError):
        return LostCalls(
            f"The call at {points[0]} was lost {ATTEMPTS} times, last {loss}\n"
            "Give the solver more memory or time. If those inputs should have zero density, catch "
            "the error and return NaN. With store=, finished calls are not repeated.",
            points,
        )
    return LostCalls(
        f"The executor lost or refused the call at {points[0]} {ATTEMPTS} times, last with "
        f"{type(loss).__name__}: {loss}\n"
        "If the simulator crashes there, give its blackbox a timeout=, which runs it in a process "
        "of its own so that a crash costs one call. If the executor is broken or shut down, run "
        "again with a new one; with store=, finished calls are not repeated.",
        points,
    )
