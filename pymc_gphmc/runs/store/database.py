"""Short SQLite transactions that are safe among threads and across a fork."""

import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from time import monotonic

from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.common.messages import warn

QUIET_SECONDS = 5.0
PATIENT_SECONDS = 600.0
"""How long to wait for a lock before warning, and before giving up."""

LOCK_ADVICE = (
    "Close any program that holds a transaction on it. If there is none, its file system has no "
    "working locks, as is common on clusters: keep the store on a local disk, and copy it back "
    "after the run."
)

SYNCHRONOUS = "EXTRA"
"""A commit deletes SQLite's rollback journal, and only this level syncs that deletion to disk."""

# SQLite's locks belong to a process. They are dropped when any thread closes the file, and a
# child forked with an open connection would believe that it held them.
FILE_LOCK = threading.Lock()
_KEPT_OPEN: dict[Path, sqlite3.Connection] = {}


@contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """Open an existing file for one transaction, whose commit survives a power cut."""
    began = monotonic()
    with FILE_LOCK, closing(_connect(path, patience=QUIET_SECONDS)) as db, db:
        while True:
            try:
                _begin(db, write)
                break
            except sqlite3.OperationalError as error:
                db.rollback()
                is_busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not is_busy or monotonic() - began > PATIENT_SECONDS:
                    raise
            warn(
                f"Waiting for a lock on the store {path}, for up to {PATIENT_SECONDS / 60:g} "
                f"minutes. {LOCK_ADVICE}"
            )
        yield db


@contextmanager
def sole_use(path: Path) -> Iterator[None]:
    """Lock an empty file beside the store at `path`, until the block or the process ends."""
    lock = f"{path}-lock"
    with closing(sqlite3.connect(lock, timeout=QUIET_SECONDS, isolation_level=None)) as db:
        try:
            db.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            raise StoreError(
                f"Another process is running the campaign in {path}, and two would make every "
                "call twice. Wait for it, or end it."
            ) from None
        yield


def _begin(db: sqlite3.Connection, write: bool) -> None:
    """Take every lock that the transaction will need, so that no later statement waits silently."""
    db.execute(f"PRAGMA synchronous = {SYNCHRONOUS}")
    db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the drive's cache.
    db.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
    db.execute("PRAGMA schema_version")


@contextmanager
def scratch_transaction(path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """Open a cheap transaction on an existing file that only this machine uses.

    The commit survives the death of the process, but not a crash of the machine.
    """
    with FILE_LOCK:
        if path not in _KEPT_OPEN:
            db = _connect(path, patience=10)
            db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL")
            _KEPT_OPEN[path] = db
        with _KEPT_OPEN[path] as db:
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db


def close_scratch_files() -> None:
    """Close the connections that are kept open. The caller holds `FILE_LOCK`."""
    while _KEPT_OPEN:
        _KEPT_OPEN.popitem()[1].close()


def _connect(path: Path, patience: float) -> sqlite3.Connection:
    """Connect to a file, and wait up to `patience` seconds for other processes' locks on it."""
    # SQLite refuses a URI with a host, so the server of a Windows share goes into the path.
    uri = re.sub("^file://(?!/)", "file:////", path.as_uri())
    return sqlite3.connect(
        f"{uri}?mode=rw", timeout=patience, isolation_level=None, check_same_thread=False, uri=True
    )


def _before_fork() -> None:
    FILE_LOCK.acquire()
    close_scratch_files()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=FILE_LOCK.release, after_in_child=FILE_LOCK.release
    )
