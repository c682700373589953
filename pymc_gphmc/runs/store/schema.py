"""The layout of a store on disk, as documented in docs/store-format.md."""

import json
import re
import sqlite3
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store.database import FILE_LOCK, LOCK_ADVICE, transaction

APPLICATION_ID = int.from_bytes(b"GPHM")
VERSION = 4
_CALLS = """CREATE TABLE calls (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    repeat INTEGER NOT NULL,
    asked_jacobian INTEGER NOT NULL,
    phase TEXT NOT NULL,
    seconds REAL NOT NULL,
    failure TEXT,
    shapes TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    inputs BLOB NOT NULL,
    outputs BLOB,
    jacobian BLOB,
    data_key TEXT NOT NULL,
    UNIQUE (inputs, repeat, asked_jacobian, data_key)
)"""
_SINCE_VERSION_2 = (
    _CALLS,
    """CREATE TABLE plans (
        key TEXT PRIMARY KEY, plan TEXT NOT NULL, inputs BLOB NOT NULL, checksum INTEGER NOT NULL
    )""",
    "CREATE TABLE surrogates (key TEXT PRIMARY KEY, file BLOB NOT NULL)",
    """CREATE TABLE seeds (
        key TEXT NOT NULL, step TEXT NOT NULL, turn INTEGER NOT NULL,
        drawn TEXT NOT NULL, used TEXT NOT NULL
    )""",
)
_SINCE_VERSION_3 = (
    "ALTER TABLE simulator ADD COLUMN names TEXT",
    """CREATE TABLE emulated (
        inputs BLOB NOT NULL, data_key TEXT NOT NULL, outputs BLOB NOT NULL, shapes TEXT NOT NULL,
        checksum INTEGER NOT NULL, UNIQUE (inputs, data_key)
    )""",
)
_MARK_VERSION = f"PRAGMA user_version = {VERSION}"  # Version 4 differs only in what plans may hold.
SCHEMA = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    "CREATE TABLE simulator (name TEXT NOT NULL, n_inputs INTEGER NOT NULL)",
    "CREATE TABLE runs (key TEXT PRIMARY KEY, last_call INTEGER NOT NULL)",
    *_SINCE_VERSION_2,
    *_SINCE_VERSION_3,
    _MARK_VERSION,
)
COLUMNS = "phase, seconds, failure, shapes, checksum, inputs, outputs, jacobian"
UNTOUCHED = "The file was left as it is: restore it, or give store= a new path."
CHANGED = (
    "The file was left as it is: restore the simulator and its data, or give store= a new path. "
    "A changed study can start from the old posterior, with initvals=trace."
)
_OPEN = threading.local()  # each thread's open transactions, by path


def pack(array: Array | None) -> bytes | None:
    """Return an array as little-endian float64 in C order."""
    return None if array is None else array.astype("<f8").tobytes()


def encode(call: Run) -> tuple[Any, ...]:
    """Return the values of `COLUMNS` for a call."""
    blobs = pack(call.inputs), pack(call.outputs), pack(call.jacobian)
    return call.phase, call.seconds, call.failure, json.dumps(call.shapes), _crc(blobs), *blobs


def decode(row: tuple[Any, ...]) -> Run:
    """Return the run that `encode` made into `row`, after verifying its checksum.

    SQLite itself would not notice damage inside a value.
    """
    phase, seconds, failure, shapes, checksum, *blobs = row
    try:
        if _crc(blobs) != checksum:
            raise ValueError("its checksum is wrong")
        inputs, outputs, jacobian = map(_unpack, blobs)
        shapes = tuple(map(tuple, json.loads(shapes)))
        jacobian = None if jacobian is None else jacobian.reshape(-1, inputs.size)
    except (TypeError, ValueError) as error:
        raise sqlite3.DatabaseError(f"a call is damaged: {error}") from error
    return Run(inputs, outputs, shapes, jacobian, failure, seconds, phase, replayed=True)


def check_header(path: Path) -> None:
    """Raise if the file is not a store that this release can read. An empty file passes.

    The header is read directly, because SQLite could change the file on opening it, by replaying
    its rollback journal or by a checkpoint.
    """
    with FILE_LOCK, path.open("rb") as file:
        header = file.read(100)
    if not header:
        return
    if len(header) < 100 or not header.startswith(b"SQLite format 3\0"):
        raise StoreError(f"{path} is corrupt or is not a SQLite database. {UNTOUCHED}")
    version, application = struct.unpack_from(">i4xi", header, 60)
    if application != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database. {UNTOUCHED}")
    if version > VERSION:
        raise StoreError(
            f"{path} has the newer format {version}, and this pymc_gphmc reads up to {VERSION}. "
            "The file was left as it is: upgrade pymc_gphmc."
        )


def is_store(path: Path) -> bool:
    """Return whether the file at `path` begins as a store does."""
    with suppress(OSError), FILE_LOCK, path.open("rb") as file:
        return file.read(72)[68:] == APPLICATION_ID.to_bytes(4)
    return False


def version(db: sqlite3.Connection) -> int:
    """Return the version of the file's format, which is 0 if the file has no tables yet."""
    return db.execute("PRAGMA user_version").fetchone()[0]


def upgrade(db: sqlite3.Connection, data_key: str) -> None:
    """Bring the file up to the present format. Calls of version 1 get this `data_key`."""
    if version(db) == 1:  # The calls are copied, as SQLite cannot alter a UNIQUE constraint.
        db.execute("ALTER TABLE calls RENAME TO old")
        for statement in _SINCE_VERSION_2:
            db.execute(statement)
        # The ids of deleted calls must not come back, as the table `runs` refers to them.
        db.execute("UPDATE sqlite_sequence SET name = 'calls' WHERE name = 'old'")
        db.execute("INSERT INTO calls SELECT *, ? FROM old", (data_key,))
        db.execute("DROP TABLE old")
    if version(db) < 3:
        for statement in _SINCE_VERSION_3:
            db.execute(statement)
    if version(db) < VERSION:
        db.execute(_MARK_VERSION)


def read_names(db: sqlite3.Connection) -> Names | None:
    """Return the simulator's names, or None if the file tells nothing about them.

    A file from before version 3 has no names, and only its calls tell how many results there are.
    """
    if version(db) >= 3 and (text := db.execute("SELECT names FROM simulator").fetchone()[0]):
        try:
            return Names.of(json.loads(text))
        except (LookupError, TypeError, ValueError) as error:
            raise sqlite3.DatabaseError(f"its names are damaged: {error}") from error
    query = f"SELECT {COLUMNS} FROM calls WHERE failure IS NULL LIMIT 1"
    row = version(db) and db.execute(query).fetchone()
    return Names(outputs=[""] * len(decode(row).shapes)) if row else None


@contextmanager
def access(path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """Open one transaction on a store, and turn SQLite's errors into a `StoreError`.

    A nested block in the same thread joins the transaction that is already open.
    """
    opened = vars(_OPEN)
    if str(path) in opened:
        yield opened[str(path)]
        return
    try:
        with transaction(path, write=write) as opened[str(path)]:
            yield opened[str(path)]
    except sqlite3.DatabaseError as error:
        raise StoreError(f"The store {path} {_explain(error)}") from error
    finally:
        opened.pop(str(path), None)


def _explain(error: sqlite3.DatabaseError) -> str:
    """Return the cause of a SQLite error and its remedy, as the end of a sentence on the store."""
    resume = "Every call committed so far is safe, and the same script resumes from there."
    if re.search("BUSY|LOCK|PROTOCOL", getattr(error, "sqlite_errorname", "")):
        return f"is locked, or cannot be locked ({error}). {LOCK_ADVICE} {resume}"
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
            return f"failed ({error}): the disk is full, over quota or unreachable. {resume}"
        case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
            return (
                f"cannot be used ({error}). It must exist, and both it and its folder must be "
                "writable, on a disk that is not full."
            )
        case _:
            return f"is corrupt ({error}). {UNTOUCHED}"


def _unpack(blob: bytes | None) -> Any:
    return None if blob is None else np.frombuffer(blob, "<f8").astype(np.float64)


def _crc(blobs: Any) -> int:
    return zlib.crc32(b"".join(filter(None, blobs)))
