"""Many calls at once: the draws are exact, and the same wherever and whenever the calls end."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from pymc_gphmc import read_store, report
from tests.factorised import explored
from tests.linear import linear_factorised, traced_model
from tests.marks import posix
from tests.slanted import assert_exact, ess, fit, positions, solver
from tests.support import SEED, calls_made, gphmc, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*calls failed")

WIDTH = 2


def fragile():
    return solver(lambda: 1 / 0)


def losing_a_worker(counter, n_calls):
    """A simulator whose process is killed once, in call `n_calls` or the next."""
    predict, log, marker = fragile(), counter.path, counter.path.with_name("lost")

    def function(x):
        if log.stat().st_size >= n_calls and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return predict(x)

    return counter.counting(function)


@cache
def in_order(build):
    """The draws of a run whose calls end in the order in which they were made."""
    with ThreadPoolExecutor(1) as thread:
        return positions(fit(build(fragile()), executor=thread, workers=WIDTH)[1])


@pytest.mark.slow
def test_wide_batches_are_exact_and_keep_every_worker_busy(counter):
    n_parallel, predict, busy, was_full = 16, fragile(), set(), threading.Event()

    def function(x):
        """Until all workers have been seen busy at once, wait for the rest of the batch."""
        busy.add(threading.get_ident())
        if len(busy) == n_parallel:
            was_full.set()
        was_full.wait(0.25)
        busy.discard(threading.get_ident())
        return predict(x)

    with ThreadPoolExecutor(n_parallel) as threads:
        factorised = linear_factorised(counter.counting(function))
        step = gphmc(explored(factorised, max_calls=200, executor=threads))
        assert was_full.is_set()
        was_full.clear()
        trace = sample(step, 800, cores=1, random_seed=SEED)
        assert was_full.is_set()
    assert_exact(trace, is_cut=True)
    assert ess(trace) >= 0.5 * len(counter)
    assert len(counter) == calls_made(step, trace)


@pytest.mark.slow
def test_the_order_of_completion_changes_no_draw(counter, tmp_path):
    predict, store = fragile(), tmp_path / "run.db"

    @counter.counting
    def erratic(x):
        time.sleep(np.random.default_rng().uniform(0, 0.01))
        return predict(x)

    with ThreadPoolExecutor(WIDTH) as threads:
        step, trace = fit(linear_factorised(erratic), executor=threads, store=store)
    np.testing.assert_array_equal(positions(trace), in_order(linear_factorised))
    assert report(trace, step.surrogate).total.calls == len(counter)


@pytest.mark.slow
@posix
def test_a_lost_local_worker_changes_no_draw(counter):
    step, trace = fit(traced_model(losing_a_worker(counter, 100)), workers=WIDTH)
    np.testing.assert_array_equal(positions(trace), in_order(traced_model))
    assert len(counter) - calls_made(step, trace) in (1, 2)


@pytest.mark.slow
@posix
def test_parallel_chains_share_a_dask_cluster_that_loses_a_worker(counter, tmp_path):
    distributed = pytest.importorskip("distributed")
    size = {"n_workers": WIDTH, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(host="127.0.0.1", dashboard_address=None, **size) as cluster,
        distributed.Client(cluster) as client,
    ):
        cluster.scheduler.allowed_failures = 0  # Dask gives up at once, with KilledWorker.
        model, store = traced_model(losing_a_worker(counter, 100)), tmp_path / "run.db"
        step, trace = fit(model, cores=2, executor=client.get_executor(), store=store)
    np.testing.assert_array_equal(positions(trace), in_order(traced_model))
    assert (tmp_path / "lost").exists()
    assert read_store(store).sizes["call"] <= calls_made(step, trace) < len(counter)
