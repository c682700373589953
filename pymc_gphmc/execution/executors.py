"""Where calls run: in this process, in local workers, or on the user's executor."""

import os
import pickle
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Integral
from typing import Any, Protocol

from pymc_gphmc.common.arguments import MAX_WORKERS, count
from pymc_gphmc.common.errors import LostCalls, WorkerError
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import Finished, Simulator, call_simulator
from pymc_gphmc.execution.commands import STOP
from pymc_gphmc.execution.gather import call_here, gather
from pymc_gphmc.execution.processes import Processes, serialize
from pymc_gphmc.execution.relay import Relay
from pymc_gphmc.execution.vectorised import run_together
from pymc_gphmc.runs.run import Run


class Runner(Protocol):
    """An object that makes the calls of a batch, up to `n_parallel` at once.

    If it `is_concurrent`, it makes them outside the caller's thread, and takes several batches at
    once.
    """

    n_parallel: int
    is_concurrent: bool = False

    def run(self, points: Array, phase: str, jacobian: bool) -> Finished:
        """Yield each call as it finishes, with the index of its point."""

    def executor(self) -> Executor | None:
        """Return the user's executor, if this runner has one."""
        return None

    def close(self) -> None:
        """Release any processes that this runner started."""
        return


def choose_runner(simulator: Simulator, executor: Executor | None, workers: int | None) -> Runner:
    """Validate `executor` and `workers`, and return the runner that they describe."""
    if workers is not None:
        if isinstance(workers, bool) or not isinstance(workers, Integral) or workers < 1:
            raise ValueError(f"workers must be a positive integer, not {workers!r}.")
        workers = count("workers", workers, most=MAX_WORKERS)
    if executor is None:
        if workers and getattr(simulator, "is_vectorised", False):
            return Vectorised(simulator, workers)
        if workers is None or workers == 1:
            return Serial(simulator)
        waits_outside = getattr(simulator, "waits_outside", False)
        return (Threads if waits_outside else Local)(simulator, workers)
    if not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor()."
        )
    return Borrowed(simulator, executor, workers or _n_parallel_of(executor))


@dataclass
class Serial(Runner):
    """A runner that makes one call after another, in this process."""

    simulator: Simulator
    n_parallel: int = 1

    def run(self, points: Array, phase: str, jacobian: bool) -> Finished:
        for index, point in enumerate(points):
            yield index, call_here(self.simulator, point, phase, jacobian)


class Vectorised(Serial):
    """A runner that passes `n_parallel` rows at once to the user's function, in this process."""

    def run(self, points: Array, phase: str, jacobian: bool) -> Finished:
        return run_together(self.simulator, points, phase, jacobian, self.n_parallel)


class Threads(Runner):
    """A runner whose threads wait for outside programs. Each process starts its own."""

    is_concurrent = True

    def __init__(self, simulator: Simulator, n_parallel: int) -> None:
        self.simulator = simulator
        self.n_parallel = n_parallel
        self._pools: dict[int, tuple[ThreadPoolExecutor, threading.Event]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.simulator, self.n_parallel)

    def run(self, points: Array, phase: str, jacobian: bool) -> Finished:
        if os.getpid() not in self._pools:
            stop = threading.Event()
            pool = ThreadPoolExecutor(self.n_parallel, initializer=STOP.set, initargs=(stop,))
            self._pools[os.getpid()] = pool, stop
        pool = self._pools[os.getpid()][0]
        call = self._function()
        try:
            yield from gather(lambda point: pool.submit(call, point, phase, jacobian), points)
        except LostCalls:
            raise  # This batch is over, and another may be using the threads.
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with suppress(KeyError):
            pool, stop = self._pools.pop(os.getpid())
            stop.set()
            pool.shutdown(cancel_futures=True)

    def _function(self) -> Callable[[Array, str, bool], Run]:
        """Return the function with which a thread makes one call."""
        return partial(call_simulator, self.simulator)


class Local(Threads):
    """A runner whose threads wait for worker processes on this machine."""

    def __init__(self, simulator: Simulator, n_parallel: int) -> None:
        serialize(simulator)
        super().__init__(simulator, n_parallel)
        self._processes = Processes(super()._function(), n_parallel)

    def close(self) -> None:
        self._processes.close()
        self._processes = Processes(self._processes.function, self.n_parallel)
        super().close()

    def _function(self) -> Callable[[Array, str, bool], Run]:
        return self._processes.run


class Borrowed(Runner):
    """A runner on the user's executor, which it never shuts down.

    A chain's process reaches the executor through a `Relay`.
    """

    is_concurrent = True

    def __init__(self, simulator: Simulator, executor: Executor, n_parallel: int) -> None:
        self.n_parallel = n_parallel
        payload = simulator if isinstance(executor, ThreadPoolExecutor) else serialize(simulator)
        self._executor = executor
        self._run = partial(_submit_all, executor, payload)
        self._relay = Relay(self._run)
        self._owner: int | None = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {"n_parallel": self.n_parallel, "_relay": self._relay, "_owner": None}

    def run(self, points: Array, phase: str, jacobian: bool) -> Finished:
        run = self._run if os.getpid() == self._owner else self._relay.run
        return run(points, phase, jacobian)

    def executor(self) -> Executor:
        if os.getpid() != self._owner:
            raise WorkerError(
                "A chain's process cannot send a changed model to the executor. Build a new "
                "GPHMC() after pm.set_data, or pass cores=1 to pm.sample."
            )
        return self._executor


def _submit_all(
    executor: Executor, simulator: Simulator | bytes, points: Array, phase: str, jacobian: bool
) -> Finished:
    """Submit a call for each point to `executor`, and return the runs as they finish."""
    task = partial(simulate, simulator, phase, jacobian)
    # Without a unique argument, Dask answers a repeat or a retry with the earlier outcome.
    return gather(lambda point: executor.submit(task, point, uuid.uuid4().hex), points)


def simulate(
    simulator: Simulator | bytes, phase: str, jacobian: bool, point: Array, _nonce: str
) -> Run:
    """Make one call on an executor's worker, which unpickles each simulator only once."""
    if isinstance(simulator, bytes):
        with _LOADING:
            simulator = _load(simulator)
    return call_simulator(simulator, point, phase, jacobian)


_LOADING = threading.Lock()


@lru_cache(maxsize=4)
def _load(payload: bytes) -> Simulator:
    try:
        return pickle.loads(payload)
    except Exception as error:
        raise WorkerError(
            f"A worker could not load the simulator: {error!r}. Workers need the same packages "
            "and modules as this process."
        ) from error


def _n_parallel_of(executor: Any) -> int:
    """Return how many calls an executor can make at once, for which there is no standard query."""
    if type(executor).__module__.startswith("distributed."):
        n_parallel = _dask_threads()
    else:  # mpi4py has `num_workers`, and the standard library and loky have `_max_workers`.
        n_parallel = getattr(executor, "num_workers", None) or getattr(executor, "_max_workers", 0)
    if not n_parallel:
        raise ValueError(
            f"This {type(executor).__name__} has no workers yet, or does not say how many. "
            "Pass workers=, the number of calls to run at once."
        )
    return min(n_parallel, MAX_WORKERS)


def _dask_threads() -> int:
    """Return the current Dask client's number of threads, which its executor does not show."""
    from distributed import Client

    try:
        return sum(Client.current().nthreads().values())
    except ValueError:  # No client is the current one.
        return 0
