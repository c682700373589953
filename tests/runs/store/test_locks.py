"""A store on other file systems. A lock that does not come is explained, and soon."""

import sqlite3
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from pymc_gphmc import EvaluationError, GPHMCWarning, blackbox, read_store
from pymc_gphmc.blackboxes import memo
from pymc_gphmc.runs.store import database
from pymc_gphmc.runs.store.store import Store
from tests.marks import posix


@pytest.fixture
def holder(path, monkeypatch):
    """Another program, which holds the store's lock."""
    Store(path, "square", 1, "")
    monkeypatch.setattr(database, "QUIET_SECONDS", 0.01)
    with closing(sqlite3.connect(path, check_same_thread=False)) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield db


def test_a_wait_says_what_it_is_for_and_then_goes_on(holder, path, monkeypatch):
    said = []

    def release(message, *args, **options):
        said.append(message)
        threading.Thread(target=holder.rollback).start()

    monkeypatch.setattr(database, "warn", release)
    assert read_store(path).sizes["call"] == 0
    assert f"Waiting for a lock on the store {path}" in said[0]
    assert "local disk" in said[0]


@pytest.mark.usefixtures("holder")
@pytest.mark.filterwarnings("ignore:Waiting for a lock")
def test_a_wait_in_vain_ends_with_the_remedy(path, monkeypatch):
    monkeypatch.setattr(database, "PATIENT_SECONDS", 0.05)
    with pytest.raises(EvaluationError, match=r"is locked.*no working locks.*local disk"):
        read_store(path)


@posix
def test_a_store_on_a_windows_share_opens(path):
    """Here the first folder plays the server, as //tmp/run.db is /tmp/run.db."""
    Store(path, "square", 1, "")
    share = SimpleNamespace(as_uri=lambda: path.as_uri().replace("file:///", "file://"))
    with database.transaction(share) as db:
        assert db.execute("SELECT count(*) FROM calls").fetchone() == (0,)


def test_a_commit_asks_macos_to_flush_the_drive(path):
    path.touch()
    with database.transaction(path, write=True) as db:
        assert db.execute("PRAGMA fullfsync").fetchone() == (1,)


@pytest.fixture
def no_locks(monkeypatch):
    """What SQLite raises on a file system that refuses every lock."""

    def refuse(path, patience):
        error = sqlite3.OperationalError("disk I/O error")
        error.sqlite_errorcode = sqlite3.SQLITE_IOERR_LOCK
        error.sqlite_errorname = "SQLITE_IOERR_LOCK"
        raise error

    monkeypatch.setattr(database, "_connect", refuse)


@pytest.mark.usefixtures("no_locks")
def test_a_file_system_without_locks_is_named(path):
    with pytest.raises(EvaluationError, match=r"cannot be locked.*no working locks"):
        Store(path, "square", 1, "")


@pytest.mark.usefixtures("no_locks")
def test_a_blackbox_works_without_its_memo_on_such_a_file_system(monkeypatch):
    monkeypatch.setattr(memo, "_scratch_file", memo._scratch_file.__wrapped__)  # A new one.
    with pytest.warns(GPHMCWarning, match="TMPDIR.*no working locks") as caught:
        assert blackbox(lambda x: 2 * x)(1.5).eval() == 3
    assert len(caught) == 1
