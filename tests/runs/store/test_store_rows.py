"""What each of the store's methods reads and writes, with no evaluator in between."""

import sqlite3
from contextlib import closing, contextmanager
from threading import Timer

import numpy as np
import pytest

from pymc_gphmc import read_store
from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store import database
from pymc_gphmc.runs.store.store import Store


def run(x, y=0.0):
    return Run(np.array([x], float), np.array([y], float), ((1,),), None, None, 0.0, "explore")


def table(runs):
    return [(*each.inputs, *each.outputs) for each in runs]


def opened(path, data_key=""):
    return Store(path, "square", 1, data_key)


@pytest.fixture
def store(path):
    return opened(path)


def test_the_first_answer_stands_and_the_second_was_still_paid_for(store):
    store.add(run(1, 10), jacobian=False, repeat=0)
    second = store.add(run(1, 20), jacobian=False, repeat=0)
    assert table([second]) == table(store.all()) == [(1, 10)]
    assert not second.replayed


def test_a_tables_rows_take_the_place_of_earlier_ones_which_stay_in_the_file(store):
    store.add(run(1, 10), jacobian=False, repeat=0)
    store.add_all([run(1, 20), run(2, 30), run(2, 40)])
    assert table(store.all()) == [(1, 20), (2, 40)]
    assert read_store(store.path)["phase"].isin("retracted").values.tolist() == [1, 0, 1, 0]
    assert store.find(np.array([2.0]), jacobian=True, repeat=0) is None


def test_a_table_is_added_whole_or_not_at_all(store):
    with pytest.raises(ZeroDivisionError):
        store.add_all(run(1 / x) for x in (1, 0))
    assert store.all() == []


def test_repeats_and_the_calls_of_other_data_are_not_listed(store):
    store.add(run(1, 10), jacobian=False, repeat=0)
    store.add(run(1, 20), jacobian=False, repeat=1)
    opened(store.path, "another dose").add_all([run(1, 30), run(2, 40)])
    assert table(store.all()) == table(store.inherit("run")) == [(1, 10)]
    assert store.find(np.array([2.0]), jacobian=False, repeat=0) is None


def test_the_latest_calls_come_oldest_first(store):
    store.add_all(map(run, range(5)))
    assert table(store.latest(3)) == [(2, 0), (3, 0), (4, 0)]


def test_damage_is_found_on_opening_and_not_when_the_call_is_needed(store):
    store.add_all([run(1, 49)])
    sound, damaged = np.float64(49).tobytes(), np.float64(50).tobytes()
    store.path.write_bytes(store.path.read_bytes().replace(sound, damaged))
    with pytest.raises(StoreError, match="a call is damaged"):
        opened(store.path)


@contextmanager
def another_writer(path):
    """Hold the file's write lock for a moment. SQLite would refuse a reader that turns writer."""
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as db:
        db.execute("BEGIN IMMEDIATE")
        release = Timer(0.1, db.rollback)
        release.start()
        try:
            yield
        finally:
            release.join()


def test_every_write_waits_for_another_writer(path):
    with another_writer(path):
        store = opened(path)
    with another_writer(path):
        store.add(run(1), jacobian=False, repeat=0)
    with another_writer(path):
        store.add_all([run(2)])
    assert table(store.all()) == [(1, 0), (2, 0)]


def test_an_upgrade_waits_for_another_writer(first_format):
    store = Store(first_format, "square", 2, "")
    with another_writer(first_format):
        store.adopt(Names())
    assert len(store.all()) == 3


def test_a_users_commit_waits_for_the_disk(store, users_synchronous, monkeypatch):
    monkeypatch.setattr(database, "SYNCHRONOUS", users_synchronous)
    with database.transaction(store.path, write=True) as db:
        assert db.execute("PRAGMA synchronous").fetchone() == (3,)  # EXTRA
