"""Local worker processes that can be killed one at a time."""

import multiprocessing
import os
import signal
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
import loky

from pymc_gphmc.common.errors import WorkerError
from pymc_gphmc.execution import child

cloudpickle.register_pickle_by_value(child)

START_ATTEMPTS = 3
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def _thread_limits(n_parallel: int) -> dict[str, str]:
    """Return environment variables that give each of `n_parallel` workers a share of the cores.

    Variables that the user has set are kept. BLAS libraries follow OpenMP's variable unless their
    own is set, and every variable here follows the same rule.
    """
    share = str(max(1, loky.cpu_count() // n_parallel))
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or share
    return {name: os.environ.get(name, limit) for name in _THREAD_LIMITS} if n_parallel > 1 else {}


def serialize(function: object) -> bytes:
    """Return `function` pickled for a worker, or raise a `WorkerError` with advice."""
    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        raise WorkerError(
            f"The simulator cannot be sent to a worker process ({error}). Open files, "
            "connections and native libraries inside the function, not outside it."
        ) from error


def check_picklable(simulator: object) -> None:
    """Raise the pickling error, with advice, if `simulator` cannot be sent to a chain's process."""
    try:
        cloudpickle.dumps(simulator)
    except Exception as error:
        advice = (
            "The simulator cannot be pickled, which chains in spawned processes need. Pass cores=1 "
            "to pm.sample, or open files, locks and connections inside the function."
        )
        if advice not in getattr(error, "__notes__", []):
            error.add_note(advice)
        raise


class Worker:
    """One worker process, in a loky pool of its own because one death breaks a whole pool."""

    def __init__(self, n_parallel: int) -> None:
        # PyMC's chains and Dask's workers are daemons, which may not have children because those
        # could be orphaned. `child.follow` prevents orphans.
        multiprocessing.current_process().daemon = False
        self.pool = loky.ProcessPoolExecutor(
            max_workers=1,
            initializer=child.follow,
            initargs=(os.getpid(),),
            # loky would restart a worker that grows, and lose the function loaded into it.
            env={"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"} | _thread_limits(n_parallel),
        )
        self._pids: set[int] = set()
        # A multiprocessing child skips `atexit` and would wait for this worker forever.
        self.kill = Finalize(None, _kill, (weakref.ref(self.pool), self._pids), exitpriority=100)

    def responds(self) -> bool:
        """Wait until the process is free to begin a call, and return whether it is alive."""
        try:
            self._pids.add(self.pool.submit(os.getpid).result())
        except BrokenExecutor:
            return False
        return True


def _kill(reference: weakref.ref[loky.ProcessPoolExecutor], pids: set[int]) -> None:
    """Shut down a worker's pool, and end any programs that the worker started."""
    if pool := reference():
        pool.shutdown(kill_workers=True)
        if os.name == "posix":
            for pid in pids:
                _end_group(pid)


def _end_group(leader: int) -> None:
    """End the programs that a dead worker left behind, which loky no longer finds as children."""
    with suppress(ProcessLookupError, PermissionError):
        try:
            os.kill(leader, 0)  # If this finds a process, the id has been reused by another.
        except ProcessLookupError:
            os.killpg(leader, signal.SIGKILL)


class Processes:
    """A pool that runs one function in other processes, one for each thread that is calling.

    Workers start on demand and are kept. A copy of the pool that is made by fork or pickle starts
    its own workers. The cores are shared among `n_parallel` workers.
    """

    def __init__(self, function: Callable[..., Any], n_parallel: int = 1) -> None:
        self.function = function
        self.n_parallel = n_parallel
        self._idle: defaultdict[int, list[Worker]] = defaultdict(list)
        self._started: defaultdict[int, weakref.WeakSet[Worker]] = defaultdict(weakref.WeakSet)
        self._closed = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return Processes, (self.function, self.n_parallel)

    def run(self, *args: Any, timeout: float | None = None) -> Any:
        """Return `function(*args)`. The timeout counts from when a worker is ready.

        Raises `TimeoutError`, or `BrokenExecutor` if the process dies during the call.
        """
        worker = self._ready_worker()
        try:
            result = worker.pool.submit(child.run, args, timeout).result(timeout)
        except BaseException:
            worker.kill()
            raise
        self._idle[os.getpid()].append(worker)
        return result

    def close(self) -> None:
        """Kill every worker, busy or not, and start no more."""
        self._closed.set()
        for worker in list(self._started[os.getpid()]):
            worker.kill()

    def _ready_worker(self) -> Worker:
        """Return a live worker, so that an earlier death is never blamed on the next input."""
        with suppress(IndexError):
            while not (worker := self._idle[os.getpid()].pop()).responds():
                worker.kill()
            return worker
        for _ in range(START_ATTEMPTS):
            with suppress(BrokenExecutor):
                if (worker := self._start()).responds():
                    return worker
        raise WorkerError(
            f"A worker process died {START_ATTEMPTS} times before its first call. Check that "
            "there is memory for it, and that the simulator's modules import in a new Python."
        )

    def _start(self) -> Worker:
        """Return a new worker that has loaded the function."""
        payload = serialize(self.function)
        worker = Worker(self.n_parallel)
        self._started[os.getpid()].add(worker)
        try:
            if self._closed.is_set():
                raise WorkerError("The workers were shut down.")
            error = worker.pool.submit(child.load, payload).exception()
            if isinstance(error, BrokenExecutor):
                raise error
            if error is not None:
                raise WorkerError(f"A worker could not load the simulator: {error!r}") from error
        except BaseException:
            worker.kill()
            raise
        return worker
