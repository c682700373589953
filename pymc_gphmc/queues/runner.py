"""A runner whose calls are jobs, which go on while no driver is there to watch them."""

import shutil
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from pymc_gphmc.common.errors import EvaluationError, WorkerError
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import Finished, describe_failure
from pymc_gphmc.execution.child import KILLED
from pymc_gphmc.execution.executors import Runner
from pymc_gphmc.execution.gather import gather
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.programs.folders import make_marked
from pymc_gphmc.queues.jobs import Job, job_script, jobs_in
from pymc_gphmc.queues.scheduler import JobState, Scheduler
from pymc_gphmc.queues.tasks import task_for
from pymc_gphmc.runs.run import Run

# The pause between two looks at the queue is this share of the time since the last submission,
# within these limits in seconds.
_PAUSE_SHARE = 0.05
_SHORTEST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0


class _Call(NamedTuple):
    point: Array
    phase: str
    future: Future[Run]

    @property
    def key(self) -> str:
        return digest(self.point)


class Queued(Runner):
    """A runner that submits each call to a `scheduler`, unless `root` already has its job.

    One thread submits, watches and reads all the jobs. A job's files are deleted only after its
    run has been taken, and so stored. Closing the runner leaves its jobs in the queue.
    """

    is_concurrent = True

    def __init__(self, simulator: GraphSimulator, scheduler: Scheduler, root: Path) -> None:
        self.n_parallel = scheduler.max_jobs
        self._scheduler = scheduler
        self._max_array_size = cache(scheduler.max_array_size)
        self._task = task_for(simulator)
        self._root = root / digest(simulator.data_key)[:8]
        self._jobs = jobs_in(self._root)
        self._inherited = {*self._jobs.values()}
        self._arrivals: SimpleQueue[_Call] = SimpleQueue()
        self._waiting: list[_Call] = []
        self._watched: list[_Call] = []
        self._last_submission = time.monotonic()
        self._news = threading.Event()
        self._stop: BaseException | None = None
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def run(self, points: Array, phase: str, jacobian: bool) -> Finished:
        with closing(gather(partial(self._accept, phase), points)) as finished:
            for index, run in finished:
                yield index, run
                self._forget(digest(points[index]))

    def close(self) -> None:
        self._stop = self._stop or WorkerError("The driver has stopped.")
        self._news.set()
        self._watcher.join()

    def clear(self) -> None:
        """Delete the files of all jobs, which are no longer wanted."""
        self._jobs.clear()
        shutil.rmtree(self._root, ignore_errors=True)
        if not any(self._root.parent.glob("*/")):
            shutil.rmtree(self._root.parent, ignore_errors=True)

    def _accept(self, phase: str, point: Array) -> Future[Run]:
        call = _Call(point, phase, Future())
        call.future.set_running_or_notify_cancel()  # Only the watcher settles it.
        self._arrivals.put(call)
        self._news.set()
        if self._stop:
            raise self._stop
        return call.future

    def _watch(self) -> None:
        """Look at the queue until the runner is closed. Any error ends every call."""
        try:
            while not self._stop:
                self._news.clear()
                self._take_arrivals()
                self._settle_ended()
                self._submit_waiting()
                pause = _PAUSE_SHARE * (time.monotonic() - self._last_submission)
                if self._news.wait(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)):
                    time.sleep(0.1)  # The rest of a batch is on its way.
        except BaseException as error:
            is_ours = isinstance(error, EvaluationError | KeyboardInterrupt)
            self._stop = error if is_ours else WorkerError(f"The jobs cannot be tended: {error!r}")
        self._take_arrivals()
        for call in *self._waiting, *self._watched:
            if not call.future.done():
                call.future.set_exception(self._stop)

    def _take_arrivals(self) -> None:
        while not self._arrivals.empty():
            call = self._arrivals.get()
            (self._watched if call.key in self._jobs else self._waiting).append(call)

    def _settle_ended(self) -> None:
        """Give each job that has ended its run, and each that was aborted or is gone its loss.

        A status is believed only once the job is over, as a solver may have failed because a part
        of it was killed. A completed job's status may be slow to show on a shared file system.
        """
        # The queue is read before the files, or a job could end in between and seem lost.
        if not self._watched or (states := self._scheduler.states()) is None:
            return
        for call in self._watched:
            job = self._jobs[call.key]
            state = states.get(job.name)
            try:
                if state is JobState.ABORTED or not (state or job.has_ended):
                    raise InterruptedError(f"{KILLED}: its job did not complete.\n{job.log}")
                if state is not JobState.ACTIVE and job.has_ended:
                    call.future.set_result(self._task.collect(job, call.point, call.phase))
            except (InterruptedError, EvaluationError) as error:
                self._forget(call.key)
                # The set-up may have been mended since an earlier driver submitted the job.
                is_stale = job in self._inherited
                call.future.set_exception(InterruptedError(error) if is_stale else error)
        self._watched = [call for call in self._watched if not call.future.done()]

    def _submit_waiting(self) -> None:
        """Submit as many of the waiting calls as the limit on jobs allows, in arrays."""
        while (
            self._waiting and (room := self.n_parallel - len(self._watched)) > 0 and not self._stop
        ):
            array = self._root / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
            make_marked(self._root.parent)
            array.mkdir(parents=True)
            n_jobs = 0
            while self._waiting and n_jobs < min(room, self._max_array_size()):
                n_jobs += self._prepare(self._waiting[0], Job(array / str(n_jobs)))
                del self._waiting[0]
            script = array / "job.sh"
            task = self._task
            script.write_text(job_script(self._scheduler.preamble, task.command, task.timeout))
            if n_jobs:
                self._scheduler.submit(script, n_jobs)
            self._last_submission = time.monotonic()

    def _prepare(self, call: _Call, job: Job) -> bool:
        """Make the job's files and watch it. Return False if the call fails while they are made."""
        job.folder.mkdir()
        try:
            self._task.prepare(job.run_folder, call.point, call.phase)
        except (EvaluationError, OSError):
            raise
        except Exception as error:
            job.remove()
            failure = describe_failure(error)
            call.future.set_result(Run(call.point, None, (), None, failure, 0.0, call.phase))
            return False
        (job.folder / "key").write_text(call.key)
        self._jobs[call.key] = job
        self._watched.append(call)
        return True

    def _forget(self, key: str) -> None:
        with suppress(KeyError):
            self._jobs.pop(key).remove()
