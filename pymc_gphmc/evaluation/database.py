"""Short SQLite transactions that are safe among threads and across a fork."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

# SQLite's locks belong to a process. They are dropped when any thread closes the file, and a
# child forked during a transaction would believe that it held them.
FILE_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=FILE_LOCK.acquire,
        after_in_parent=FILE_LOCK.release,
        after_in_child=FILE_LOCK.release,
    )


@contextmanager
def transaction(
    path: Path, *, write: bool = False, durable: bool = True, patience: float = 600
) -> Iterator[sqlite3.Connection]:
    """Open an existing file for one transaction, waiting `patience` seconds for other processes.

    A commit always survives the death of the process, and if `durable` that of the machine.
    """
    uri = f"{path.as_uri()}?mode=rw"
    with FILE_LOCK, closing(sqlite3.connect(uri, patience, isolation_level=None, uri=True)) as db:
        if not durable:
            db.execute("PRAGMA synchronous = OFF")
        db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        yield db
        db.commit()
