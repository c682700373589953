"""A store brings a killed run back, and passes its calls on to a changed one."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from pymc_gphmc import GPHMC, read_store
from pymc_gphmc.common.errors import StoreError
from tests.factorised import explored
from tests.linear import linear_factorised, predict, traced_model
from tests.marks import posix, slow
from tests.slanted import assert_exact, fit, positions, solver
from tests.support import ROOT, SEED, Counter, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*calls failed")

SPOT_CHECK = 1


def fragile_model(counter, before_call=lambda: None):
    predict = solver(lambda: 1 / 0)
    return linear_factorised(counter.counting(lambda x: before_call() or predict(x)))


def run_until_signal(signum, counter, n_calls, **options):
    """Run in a process which, with all its chains, gets `signum` during call `n_calls`.

    Returns how many calls were cut off. After Ctrl-C, PyMC goes on to a chain that has not begun.
    """
    in_flight = Counter(counter.path.with_name("in flight"))
    hang = in_flight.counting(time.sleep)

    def wait_for_signal():
        if len(counter) >= n_calls:
            hang(600)

    def script():
        tempfile.tempdir = str(counter.path.parent)  # Nobody will be left to clean up.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        fit(fragile_model(counter, wait_for_signal), **options)

    process = multiprocessing.get_context("fork").Process(target=script)
    process.start()
    while process.is_alive() and not len(in_flight):
        process.join(0.05)
    run = psutil.Process(process.pid)
    family = [run, *run.children(recursive=True)]
    for sent in signum, signal.SIGKILL:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(sent)
        if sent == signum:
            process.join(2)
    process.join()
    return len(in_flight)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The draws of a run that nobody interrupts, its calls, and the phase of each."""
    folder = tmp_path_factory.mktemp("undisturbed")
    counter = Counter(folder / "counter")
    _, trace = fit(fragile_model(counter), store=folder / "run.db")
    return positions(trace), len(counter), read_store(folder / "run.db")["phase"].values


def test_a_store_changes_no_draw_and_holds_every_call(counter, undisturbed):
    draws, n_calls, phases = undisturbed
    np.testing.assert_array_equal(positions(fit(fragile_model(counter))[1]), draws)
    assert len(phases) == n_calls <= len(counter)


@posix
@pytest.mark.parametrize("name", ["SIGKILL", *slow("SIGINT")])
@pytest.mark.parametrize(
    ("cores", "stops"),
    [(1, ["search", "explore", "sample"]), pytest.param(2, ["sample"], marks=pytest.mark.slow)],
    ids=["in turn", "in parallel"],
)
def test_a_stopped_run_resumes_to_the_same_draws(
    counter, tmp_path, undisturbed, name, cores, stops
):
    draws, n_calls, phases = undisturbed
    options, n_lost = {"store": tmp_path / "run.db", "cores": cores}, 0
    for phase in stops:
        stop = np.quantile(np.flatnonzero(phases == phase), 0.3, method="nearest")
        n_lost += run_until_signal(getattr(signal, name), counter, int(stop), **options)
        assert phase in read_store(options["store"])["phase"]
        assert read_store(options["store"]).sizes["call"] < n_calls
    np.testing.assert_array_equal(positions(fit(fragile_model(counter), **options)[1]), draws)
    assert len(counter) <= n_calls + n_lost + len(stops) * SPOT_CHECK


@pytest.mark.slow
@posix
def test_a_script_is_read_while_it_runs_and_resumes_in_another_interpreter(counter, tmp_path):
    store = tmp_path / "run.db"
    source = f"""if True:
        import time
        from pathlib import Path
        from tests.slanted import fit, solver
        from tests.support import Counter
        from tests.linear import traced_model
        from pymc_gphmc import read_store

        predict = solver()

        def slow(x):
            if read_store({str(store)!r})["phase"].isin("sample").sum() >= 20:
                print(flush=True)
                time.sleep(600)
            return predict(x)

        # The wrapper is the one that resumes, or the store would see an edited function.
        counted = Counter(Path({str(tmp_path)!r}, "first")).counting(slow)
        fit(traced_model(counted), store={str(store)!r})
    """
    flags = os.environ.get("PYTENSOR_FLAGS", "") + ",mode=FAST_COMPILE"
    options = {"cwd": ROOT, "env": os.environ | {"PYTENSOR_FLAGS": flags}}
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, **options) as run:
        try:
            assert run.stdout.readline() == b"\n"
            calls = read_store(store)
        finally:
            run.kill()
    np.testing.assert_array_equal(calls["outputs"], list(map(solver(), calls["inputs"].values)))

    model = traced_model(counter.counting(solver()))
    _, resumed = fit(model, store=store)
    n_resumed = len(counter)
    counter.reset()
    np.testing.assert_array_equal(
        positions(resumed), positions(fit(model, store=store.with_stem("new"))[1])
    )
    assert calls.sizes["call"] + n_resumed == len(counter) + SPOT_CHECK


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """The store of a default run."""
    folder = tmp_path_factory.mktemp("filled")
    fit(linear_factorised(), max_calls=None, store=folder / "run.db")
    return folder / "run.db"


@pytest.mark.parametrize(
    ("change", "seed"),
    [
        ({"prior": 1.0}, SEED),
        pytest.param({"noise": 0.7}, SEED, marks=pytest.mark.slow),
        pytest.param({}, SEED + 1, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_changed_run_reuses_the_stored_calls(counter, tmp_path, filled, change, seed):
    store = shutil.copy(filled, tmp_path)
    model = linear_factorised(counter.counting(solver()), **change)
    explored(model, rng=seed)
    afresh = len(counter)
    counter.reset()
    _, trace = fit(model, 150, seed=seed, max_calls=None, store=store)
    share = 0.5 if "noise" in change else 0.8  # Other draws from the prior count for half at most.
    assert len(counter) - trace.sample_stats["total_calls"][:, -1].sum() < share * afresh
    assert_exact(trace, **change)


@pytest.mark.parametrize("cause", ["another simulator", "has changed", "corrupt", "newer format"])
def test_a_store_that_does_not_fit_is_refused_and_left_untouched(counter, tmp_path, filled, cause):
    store, content, predict = tmp_path / "run.db", bytearray(filled.read_bytes()), solver()
    function = counter.counting(lambda x: predict(x) * (1.001 if cause == "has changed" else 1))
    if cause == "corrupt":
        del content[len(content) // 2 :]
    if cause == "newer format":
        content[60:64] = (5).to_bytes(4)
    store.write_bytes(content)
    model = linear_factorised(function)
    if cause == "another simulator":
        model.simulator.name = "another"
    with pytest.raises(StoreError, match=cause):
        fit(model, store=store)
    assert store.read_bytes() == content
    assert len(counter) <= 2


def test_an_edit_that_changes_only_some_answers_is_refused_and_a_harmless_one_is_not(tmp_path):
    path = tmp_path / "run.db"

    def step_on(function):
        with traced_model(function):
            return GPHMC(store=path, rng=SEED, progressbar=False)

    sample(step_on(lambda x: predict(x)), 50)
    step_on(lambda x: 1.0 * predict(x))
    limit = np.abs(read_store(path)["outputs"].values[-1]).max()  # It spares the last call.
    with pytest.raises(StoreError, match="has changed"):
        step_on(lambda x: predict(x).clip(-limit, limit))
