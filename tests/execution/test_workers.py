import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing

import cloudpickle
import loky
import numpy as np
import pytest

from pymc_gphmc.blackboxes.user_function import UserFunction
from pymc_gphmc.common.errors import ResultError, WorkerError
from pymc_gphmc.execution.processes import Processes
from pymc_gphmc.execution.stored_evaluator import open_evaluator, reopen_evaluator
from pymc_gphmc.runs.store.dataset import read_store
from tests.marks import posix

psutil = pytest.importorskip("psutil")
pytestmark = posix

POINTS = np.arange(1.0, 9.0).reshape(4, 2)
SQUARES = (POINTS**2).tolist()


def outputs(calls):
    return [call.outputs.tolist() for call in calls]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def dies_once(marker):
    def function(x):
        if x[0] == 3 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x**2

    return function


def in_forked_chain(target):
    chain = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    chain.start()
    chain.join(90)
    chain.kill()
    assert chain.exitcode == 0


def test_calls_are_stored_as_they_finish_and_returned_in_order(simulator, path, eventually):
    def first_is_last(x):
        if x[0] == 1:
            eventually(lambda: read_store(path).sizes["call"] == 3)
        return x**2

    with ThreadPoolExecutor(2) as threads:
        evaluator = open_evaluator(simulator(first_is_last), store=path, executor=threads)
        assert outputs(evaluator.evaluate(POINTS, "explore")) == SQUARES
    assert read_store(path)["inputs"][-1, 0] == 1


def test_width_is_workers_or_what_the_executor_says(simulator):
    assert open_evaluator(simulator()).n_parallel == 1
    assert open_evaluator(simulator(), workers=3).n_parallel == 3
    with ProcessPoolExecutor(5) as pool:
        assert open_evaluator(simulator(), executor=pool).n_parallel == 5
        assert open_evaluator(simulator(), executor=pool, workers=2).n_parallel == 2
    with pytest.raises(ValueError, match="Pass workers="):
        open_evaluator(simulator(), executor=Executor())


def test_a_simulator_that_cannot_travel_is_refused_at_once(simulator):
    lock = threading.Lock()
    with pytest.raises(WorkerError, match="cannot be sent"):
        open_evaluator(simulator(lambda x: lock), workers=2)


def test_copies_in_other_processes_use_the_executor_of_the_original(simulator):
    def function(x):
        if x[0] < 0:
            raise ResultError("wrong shape")
        return x**2

    def chain():
        for copy in evaluator, pickle.loads(cloudpickle.dumps(evaluator)):
            assert outputs(copy.evaluate(POINTS, "sample")) == SQUARES
            with pytest.raises(ResultError, match="wrong shape"):
                copy.evaluate(-POINTS[:1], "sample")
            with pytest.raises(WorkerError, match="cores=1"):
                reopen_evaluator(copy, simulator())

    with ThreadPoolExecutor(2) as threads:
        evaluator = open_evaluator(simulator(function), executor=threads)
        in_forked_chain(chain)
    assert evaluator.simulator.calls == [os.getpid()] * 10


def test_the_relay_ends_with_the_original(simulator, eventually):
    before = set(threading.enumerate())
    with ThreadPoolExecutor(1) as threads:
        copy = pickle.loads(cloudpickle.dumps(open_evaluator(simulator(), executor=threads)))
        eventually(lambda: set(threading.enumerate()) <= before)
        with pytest.raises(WorkerError, match="cannot be reached"):
            copy.evaluate(POINTS, "sample")


def test_a_mistake_on_a_worker_stops_the_run(simulator):
    def mistaken(x):
        raise ResultError("wrong shape")

    with ThreadPoolExecutor(1) as threads, pytest.raises(ResultError):
        open_evaluator(simulator(mistaken), executor=threads).evaluate(POINTS, "search")


def test_a_cancelled_call_is_retried(simulator):
    class Preempted(ThreadPoolExecutor):
        cancellations = 2

        def submit(self, *args):
            self.cancellations -= 1
            if self.cancellations < 0:
                return super().submit(*args)
            (future := Future()).cancel()
            return future

    with Preempted(1) as threads:
        calls = open_evaluator(simulator(), executor=threads).evaluate(POINTS, "search")
    assert outputs(calls) == SQUARES


def test_a_broken_executor_is_an_error_and_not_zero_density(simulator, path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        crashing = simulator(lambda x: os._exit(1) if x[0] == 5 else x)
        with pytest.raises(WorkerError, match="timeout="):
            open_evaluator(crashing, store=path, executor=pool).evaluate(POINTS, "search")
    assert read_store(path)["failure"].values.tolist() == ["", ""]


@pytest.mark.slow
def test_a_lost_local_worker_costs_only_its_own_call(simulator, tmp_path, eventually):
    flaky = simulator(dies_once(tmp_path / "died"))
    evaluator = open_evaluator(flaky, workers=2)
    assert outputs(evaluator.evaluate(POINTS, "explore")) == SQUARES
    assert len(flaky.calls) == len(POINTS) + 1
    assert os.getpid() not in flaky.calls
    evaluator.close()
    eventually(lambda: not any(map(alive, flaky.calls)))


@pytest.mark.slow
def test_a_chain_process_starts_its_own_workers_and_ends_them(simulator):
    def call():
        assert outputs(evaluator.evaluate(POINTS[:1], "sample")) == SQUARES[:1]

    evaluator = open_evaluator(simulator(), workers=2)
    call()
    assert pickle.loads(cloudpickle.dumps(evaluator)).n_parallel == 2
    in_forked_chain(call)
    call()
    before, in_chain, after = evaluator.simulator.calls
    assert before == after != in_chain
    assert not alive(in_chain)


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_keeps_its_calls_and_leaves_no_workers(
    script, simulator, path, eventually, signum
):
    run = script("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        points = [[1, 1], [-1, 1], [-2, 1], [3, 1]]
        open_evaluator(Simulator(), store="run.db", workers=2).evaluate(points, "explore")
    """)
    log = simulator()
    eventually(lambda: len(log.calls) == 3 and read_store(path).sizes["call"] == 1)
    run.send_signal(signum)
    run.wait(90)
    eventually(lambda: not any(map(alive, log.calls)))
    assert len(log.calls) == 3


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.slow
class TestDask:
    def test_repeats_are_real_and_each_worker_unpickles_once(self, client, simulator, tmp_path):
        loads = tmp_path / "loads"

        class Heavy(simulator):
            def __setstate__(self, state):
                with loads.open("a") as file:
                    print(os.getpid(), file=file)
                vars(self).update(state)

        evaluator = open_evaluator(Heavy(), executor=client.get_executor())
        assert evaluator.n_parallel == 2
        assert outputs(evaluator.evaluate(POINTS, "explore")) == SQUARES
        evaluator.evaluate(POINTS[[0, 0, 0]], "check", repeat=True)
        calls = evaluator.simulator.calls
        assert len(calls) == 7
        assert sorted(map(int, loads.read_text().split())) == sorted(set(calls))

    def test_a_timeout_works_inside_a_worker(self, client, simulator):
        routine = UserFunction(lambda x: time.sleep(600) if x[0] == 3 else x**2, timeout=0.5)
        evaluator = open_evaluator(
            simulator(lambda x: routine([x])), executor=client.get_executor()
        )
        calls = evaluator.evaluate(POINTS, "explore")
        assert [call.failure for call in calls] == [None, "timeout after 0.5 s", None, None]

    def test_a_killed_worker_is_retried(self, client, simulator, tmp_path):
        client.cluster.scheduler.allowed_failures = 0  # Dask gives up at once, with KilledWorker.
        flaky = simulator(dies_once(tmp_path / "died"))
        calls = open_evaluator(flaky, executor=client.get_executor()).evaluate(POINTS, "explore")
        assert (tmp_path / "died").exists()
        assert outputs(calls) == SQUARES


@pytest.mark.parametrize(
    ("given", "n_parallel", "expected"),
    [
        ({}, 3, [2, 2]),
        ({}, 16, [1, 1]),
        ({"OPENBLAS_NUM_THREADS": "5"}, 2, [4, 5]),
        ({"OMP_NUM_THREADS": "3"}, 8, [3, 3]),
    ],
)
def test_workers_share_the_cores_unless_told_otherwise(given, n_parallel, expected, monkeypatch):
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    monkeypatch.setattr(loky, "cpu_count", lambda: 8)
    for name in names:
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with closing(
        Processes(lambda: [int(os.environ[name]) for name in names], n_parallel)
    ) as processes:
        assert processes.run() == expected
