import multiprocessing
import os
import pickle
import signal
import sqlite3
from contextlib import closing

import cloudpickle
import numpy as np
import pytest

from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.execution.stored_evaluator import open_evaluator
from pymc_gphmc.runs.store import store
from pymc_gphmc.runs.store.dataset import read_store
from tests.marks import posix

POINTS = np.arange(1.0, 11.0).reshape(5, 2)


def noisy(inputs):
    return inputs**2 + np.random.default_rng().normal(0, 0.01, 2)


def outputs(calls):
    return [call.outputs.tolist() for call in calls]


def execute(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        for statement in statements:
            db.execute(statement)


def assert_refused(simulator, path, cause):
    def snapshot():
        return {file: file.read_bytes() for file in path.parent.glob(f"{path.name}*")}

    before = snapshot()
    with pytest.raises(StoreError, match=cause):
        open_evaluator(simulator, store=path)
    assert snapshot() == before


@pytest.fixture
def filled(simulator, path):
    open_evaluator(simulator(), store=path).evaluate(POINTS, "explore")
    return path


def test_a_second_run_pays_only_for_one_spot_check(simulator, path):
    fragile = simulator(lambda x: [x**2, np.float64(1 / int(x[0] - 3))])
    first = open_evaluator(fragile, store=path).evaluate(POINTS, "explore")
    second = open_evaluator(fragile, store=str(path)).evaluate(POINTS, "explore")
    assert len(fragile.calls) == len(POINTS) + 1
    assert second[1].failure.startswith("ZeroDivisionError")
    for paid, replayed in zip(first, second, strict=True):
        assert not paid.replayed
        np.testing.assert_equal(vars(replayed), vars(paid) | {"replayed": True})


def test_an_input_is_paid_for_once_but_each_repeat_is_independent(simulator, path):
    evaluator, twice = open_evaluator(simulator(noisy), store=path), POINTS[[0, 0]]
    first = evaluator.evaluate(twice, "search")
    repeats = evaluator.evaluate(twice, "check", repeat=True)
    assert [call.replayed for call in first] == [False, True]
    assert len({call.outputs[0] for call in first + repeats}) == 3
    assert outputs(evaluator.evaluate(twice, "check", repeat=True)) == outputs(repeats)
    assert len(evaluator.simulator.calls) == 3


def test_a_value_does_not_answer_a_request_for_a_jacobian(simulator, path):
    evaluator = open_evaluator(simulator(), store=path)
    evaluator.evaluate(POINTS[:1], "search")
    calls = evaluator.evaluate(POINTS[:2], "search", jacobian=True)
    assert [call.replayed for call in calls] == [False, False]
    (value,) = evaluator.evaluate(POINTS[1:2], "search")
    assert (value.replayed, value.jacobian) == (True, None)
    assert [call.jacobian.tolist() for call in evaluator.inherit("run")] == [
        [[2, 0], [0, 4]],
        [[6, 0], [0, 8]],
    ]


def test_a_failed_jacobian_says_nothing_about_the_value(simulator, path):
    evaluator = open_evaluator(simulator(derivative=lambda x: 1 / 0), store=path)
    assert evaluator.evaluate(POINTS[:1], "search", jacobian=True)[0].failure
    assert evaluator.inherit("run") == []
    assert outputs(evaluator.evaluate(POINTS[:1], "search")) == [[1, 4]]
    assert evaluator.evaluate(POINTS[:1], "search", jacobian=True)[0].replayed


def test_a_run_inherits_what_was_there_when_it_first_began(simulator, filled):
    evaluator = open_evaluator(simulator(), store=filled)
    assert outputs(evaluator.inherit("first")) == (POINTS**2).tolist()
    evaluator.evaluate(-POINTS, "sample")
    evaluator.evaluate(POINTS, "check", repeat=True)
    resumed = open_evaluator(simulator(), store=filled)
    assert len(resumed.inherit("first")) == 5
    assert [call.phase for call in resumed.inherit("second")[5:]] == ["sample"] * 5 + ["check"] * 5


def test_inheritance_is_bounded_and_prefers_exploration(simulator, filled, monkeypatch):
    monkeypatch.setattr(store, "INHERITED", 7)
    evaluator = open_evaluator(simulator(), store=filled)
    evaluator.evaluate(-POINTS, "sample")
    assert [call.inputs[0] for call in evaluator.inherit("run")] == [1, 3, 5, 7, 9, -7, -9]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "cube"}, "another simulator: 'square'"),
        ({"n_inputs": 3}, "another simulator.* 2 inputs"),
        ({"function": lambda x: x**2 * (1 + 1e-4)}, "has changed.*output 0 is 81.0081, not 81"),
        ({"function": lambda x: x[:1] ** 2}, "has changed.*shapes"),
        ({"function": lambda x: x * np.nan}, "has changed.*output 0 is nan"),
        ({"function": lambda x: 1 / 0}, "has changed.*fails with ZeroDivisionError"),
    ],
)
def test_another_simulator_is_refused(simulator, filled, options, cause):
    assert_refused(simulator(**options), filled, cause)


def test_rounding_is_not_a_change(simulator, filled):
    open_evaluator(simulator(lambda x: x**2 * (1 + 1e-12)), store=filled)


def test_noise_is_not_a_change_and_hides_none(simulator, path):
    rng = np.random.default_rng(0)
    evaluator = open_evaluator(simulator(lambda x: x + rng.normal(0, 0.01, 2)), store=path)
    evaluator.evaluate(POINTS, "search")
    for _ in range(20):
        open_evaluator(evaluator.simulator, store=path)
    assert_refused(simulator(lambda x: x + rng.normal(0.5, 0.01, 2)), path, "has changed")


def test_one_unlucky_failure_is_not_a_change(simulator, filled):
    factors = iter([np.nan, 1])
    open_evaluator(simulator(lambda x: x**2 * next(factors)), store=filled)
    assert next(factors, None) is None


def test_the_first_format_is_upgraded_only_for_its_own_simulator(simulator, first_format):
    content, calls = first_format.read_bytes(), read_store(first_format)
    assert_refused(simulator(np.negative), first_format, "has changed")
    assert first_format.read_bytes() == content
    dosed = simulator()
    dosed.data_key = "dose"
    assert open_evaluator(dosed, store=first_format).evaluate(POINTS[:1], "search")[0].replayed
    assert first_format.read_bytes()[60:64] == (4).to_bytes(4)
    calls = calls.assign(data_key=calls["data_key"] + "dose").assign_coords(input=["x[0]", "x[1]"])
    assert read_store(first_format).identical(calls)
    assert open_evaluator(simulator(np.negative), store=first_format).inherit("new") == []


def test_an_upgrade_gives_no_id_twice(simulator, first_format):
    execute(first_format, "DELETE FROM calls WHERE id > 2")
    open_evaluator(simulator(), store=first_format).evaluate(-POINTS[:1], "search")
    assert read_store(first_format)["call"].values.tolist() == [1, 2, 5]


def test_a_store_of_the_first_format_opens_whole(simulator, path, first_format):
    calls = read_store(path)
    assert calls["inputs"].values.tolist() == [[1, 2], [3, 4], [-1, 0], [1, 2]]
    np.testing.assert_equal(calls["outputs"].values, [[1, 4], [9, 16], [np.nan] * 2, [1, 4]])
    assert calls["failure"].values.tolist() == ["", "", "timeout after 60 s", ""]
    assert calls["phase"].values.tolist() == ["search", "explore", "sample", "check"]
    assert calls["seconds"].values.tolist() == [0.5, 1.5, 60, 0.25]
    assert calls["repeat"].values.tolist() == [False, False, False, True]

    evaluator = open_evaluator(simulator(), store=path)
    assert (len(evaluator.inherit("earlier")), len(evaluator.inherit("new"))) == (1, 4)
    (call,) = evaluator.evaluate(POINTS[1:2], "explore", jacobian=True)
    assert (call.replayed, call.shapes) == (True, ((2,),))
    assert call.jacobian.tolist() == [[6, 0], [0, 8]]


def test_the_failures_of_a_function_since_repaired_are_not_replayed(simulator, path):
    open_evaluator(simulator(lambda x: 1 / 0), store=path).evaluate(POINTS, "search")
    assert_refused(simulator(), path, "every stored call failed")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"x,y\n1,2\n",
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + bytes(len(data) - 4096),
        lambda data: data.replace(np.float64(49).tobytes(), np.float64(50).tobytes()),
    ],
    ids=["text", "truncated", "zeroed", "one value"],
)
def test_a_corrupt_file_is_refused(simulator, filled, damage):
    filled.write_bytes(damage(filled.read_bytes()))
    assert_refused(simulator(), filled, "corrupt")


def test_a_newer_format_is_refused(simulator, filled):
    execute(filled, "PRAGMA user_version = 5")
    assert_refused(simulator(), filled, "newer format 5")


def test_another_programs_database_is_refused(simulator, path):
    execute(path, "PRAGMA journal_mode = WAL", "CREATE TABLE calls (phone)")
    assert_refused(simulator(), path, "another program")


def test_a_missing_folder_or_file_is_named(simulator, path):
    with pytest.raises(StoreError, match="cannot be opened"):
        open_evaluator(simulator(), store=path / "run.db")
    with pytest.raises(FileNotFoundError):
        read_store(path)
    assert not path.exists()


def test_read_store(simulator, tmp_path):
    path = tmp_path / "odd name?#%20.db"
    evaluator = open_evaluator(simulator(lambda x: 1 / 0 if x[0] == 3 else x), store=path)
    assert read_store(path).sizes["call"] == 0
    evaluator.evaluate(POINTS[:2], "explore")
    calls = read_store(path)
    np.testing.assert_equal(calls["inputs"].values, POINTS[:2])
    np.testing.assert_equal(calls["outputs"].values, [[1, 2], [np.nan, np.nan]])
    assert [text.partition(":")[0] for text in calls["failure"].values] == ["", "ZeroDivisionError"]
    assert calls["phase"].values.tolist() == ["explore"] * 2


def test_a_pickled_copy_finds_the_file_from_another_folder(simulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    payload = cloudpickle.dumps(open_evaluator(simulator(), store="run.db"))
    monkeypatch.chdir(tmp_path.parent)
    pickle.loads(payload).evaluate(POINTS, "sample")
    assert read_store(tmp_path / "run.db").sizes["call"] == len(POINTS)


@posix
def test_chains_that_race_for_an_input_all_see_the_stored_answer(simulator, path):
    evaluator, points = open_evaluator(simulator(noisy), store=path), np.arange(60.0).reshape(30, 2)
    context = multiprocessing.get_context("fork")
    seen = context.SimpleQueue()

    def chain():
        seen.put(outputs(evaluator.evaluate(points, "sample")))

    chains = [context.Process(target=chain, daemon=True) for _ in range(3)]
    for process in chains:
        process.start()
    for process in chains:
        process.join()
    assert [process.exitcode for process in chains] == [0, 0, 0]
    assert seen.get() == seen.get() == seen.get() == read_store(path)["outputs"].values.tolist()


@posix
def test_a_kill_at_any_moment_repeats_only_the_call_in_flight(simulator, path, eventually):
    square, points, kills = simulator(), np.arange(600.0).reshape(300, 2), 8

    def run():
        open_evaluator(square, store=path).evaluate(points, "sample")

    for kill in range(kills):
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        eventually(lambda calls=5 * kill: len(square.calls) > calls)
        assert read_store(path).sizes["call"] <= len(square.calls)
        process.kill()
        process.join()
    calls = open_evaluator(square, store=path).evaluate(points, "sample")
    assert outputs(calls) == (points**2).tolist()
    assert len(square.calls) <= len(points) + 2 * kills  # One in flight and one spot check each.


@posix
def test_a_kill_in_mid_commit_is_rolled_back(simulator, filled):
    def run():
        db = sqlite3.connect(filled)
        db.execute("PRAGMA cache_size = 1")
        db.execute("UPDATE calls SET outputs = zeroblob(100000)")
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert filled.with_name("run.db-journal").exists()
    assert outputs(open_evaluator(simulator(), store=filled).inherit("run")) == (POINTS**2).tolist()


@posix
def test_a_full_disk_stops_the_run_and_loses_nothing_committed(simulator, path):
    import resource

    wide = simulator(lambda x: np.full(1000, x[0]))
    evaluator, points = open_evaluator(wide, store=path), np.arange(100.0).reshape(50, 2)

    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(StoreError, match="disk is full"):
            evaluator.evaluate(points, "sample")

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0
    committed = len(wide.calls) - 1
    calls = open_evaluator(wide, store=path).evaluate(points, "sample")
    assert sum(call.replayed for call in calls) == committed > 0
