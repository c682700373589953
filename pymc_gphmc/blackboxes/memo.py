"""A cache of results that processes share, and that matches arguments up to rounding."""

import atexit
import os
import pickle
import platform
import shutil
import sqlite3
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from loky.backend import resource_tracker

from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.run import flat
from pymc_gphmc.runs.store.database import FILE_LOCK, close_scratch_files, scratch_transaction

CAPACITY = 2**29
"""Bytes of arguments and results kept, for all the functions of one process and its children."""

ROW_OVERHEAD = 128  # bytes counted for each row, beside its arguments and results

# `id` is the count of bytes written so far, which makes the table a ring buffer.
_SCHEMA = """CREATE TABLE memo (
    id INTEGER PRIMARY KEY, family TEXT, key REAL, point BLOB, result BLOB, UNIQUE (family, key)
)"""
NEIGHBOURS = """
    SELECT * FROM (
        SELECT id, point FROM memo WHERE family = :family AND key >= :key ORDER BY key LIMIT 12
    ) UNION ALL SELECT * FROM (
        SELECT id, point FROM memo WHERE family = :family AND key < :key ORDER BY key DESC LIMIT 12
    )"""
RECENT = "SELECT point FROM (SELECT * FROM memo ORDER BY id DESC LIMIT 32) WHERE family = ?"

# Deferred loaders are kept here, by the memo's token, so that no pickle of a memo carries them.
_DEFERRED: dict[str, Callable[[], None]] = {}


class Memo:
    """A cache of one function's results, in a temporary file that every copy of it shares.

    Rows are sorted by a projection of their arguments onto one number. Arguments that differ by
    rounding are then neighbours, with no bin edges to fall between. On another machine, or once
    the file is gone, nothing is kept and nothing is found.
    """

    def __init__(self) -> None:
        self.token = uuid.uuid4().hex
        self.path = _scratch_file(os.getpid())
        self._host = platform.node()

    def revive(self) -> None:
        """Switch to this process's file, if the old file is gone or is on another machine."""
        if not (self._is_local() and self.path.exists()):
            self.path = _scratch_file(os.getpid())
            self._host = platform.node()

    def defer(self, fill: Callable[[], None]) -> None:
        """Register a function that loads many results, as from a store, at a cache miss."""
        _DEFERRED[self.token] = fill

    def fill(self) -> bool:
        """Run the function that `defer` registered, once only, and return whether there was one."""
        if fill := _DEFERRED.pop(self.token, None):
            fill()
        return fill is not None

    def put(self, identity: str, args: Sequence[Array], results: Sequence[Array]) -> None:
        """Keep the results of the Ops with this `identity`, and drop the oldest past `CAPACITY`."""
        if not self._is_local():
            return
        point = flat(args)
        blobs = point.tobytes(), pickle.dumps([np.asarray(result) for result in results])
        size = sum(map(len, blobs)) + ROW_OVERHEAD
        try:
            with scratch_transaction(self.path, write=True) as db:
                (end,) = db.execute("SELECT coalesce(max(id), 0) + ? FROM memo", (size,)).fetchone()
                db.execute("DELETE FROM memo WHERE id <= ?", (end - CAPACITY,))
                row = end, _family(identity, args), _key(point), *blobs
                db.execute("INSERT OR REPLACE INTO memo VALUES (?, ?, ?, ?, ?)", row)
        except sqlite3.Error as error:
            if self.path.exists():
                _warn_of(error, self.path)

    def get(self, identity: str, args: Sequence[Array], precision: str) -> list[Array] | None:
        """Return a copy of the results at `args`, or None if there are none.

        `precision` is the dtype in which the arguments were computed, and sets the rounding
        allowed.
        """
        if not self._is_local():
            return None
        point = flat(args)
        family = _family(identity, args)
        with suppress(sqlite3.Error), scratch_transaction(self.path) as db:
            rows = db.execute(NEIGHBOURS, {"family": family, "key": _key(point)}).fetchall()
            if not rows:
                return None
            ids, blobs = zip(*rows, strict=True)
            if (exact := point.tobytes()) in blobs:
                return _result(db, ids[blobs.index(exact)])
            recent = [blob for (blob,) in db.execute(RECENT, (family,))]
            tolerance = _tolerance(args, precision, _stack([exact, *recent]))
            if (match := _closest(_stack(blobs), point, tolerance)) is not None:
                return _result(db, ids[match])
        return None

    def _is_local(self) -> bool:
        """Return whether this is the machine on which the file was made.

        A cluster's nodes may share TMPDIR, but SQLite's write-ahead log needs shared memory.
        """
        return platform.node() == self._host


def _family(identity: str, args: Sequence[Array]) -> str:
    """Return a key for the rows that have this `identity` and arguments of these shapes."""
    return f"{identity}{[np.shape(arg) for arg in args]}"


def _result(db: sqlite3.Connection, row: int) -> list[Array]:
    (blob,) = db.execute("SELECT result FROM memo WHERE id = ?", (row,)).fetchone()
    return pickle.loads(blob)  # Only this user can reach the file's folder.


def _closest(candidates: Array, point: Array, tolerance: Array) -> int | None:
    """Return the row nearest to `point`, of those within `tolerance` in every component."""
    same = candidates.view(np.int64) == point.view(np.int64)  # Bits match for NaN and inf too.
    with np.errstate(all="ignore"):
        gaps = np.where(same, 0, np.abs(candidates - point) / tolerance)
    worst = np.nan_to_num(gaps, nan=np.inf).max(axis=1, initial=0)
    return int(worst.argmin()) if worst.min() <= 1 else None


def _tolerance(args: Sequence[Array], precision: str, recent: Array) -> Array:
    """Return how far rounding can move each component of the arguments.

    A component that has changed sign in the `recent` arguments is taken to be a difference. Near
    zero, its error is set by the size of its terms, which is estimated from its recent range on
    both sides of zero. Any other component may matter however tiny it is.
    """
    relative = [np.full(arg.size, _rounding(arg.dtype, precision)) for arg in args]
    amplitude = np.maximum(np.minimum(recent.max(axis=0), -recent.min(axis=0)), 0)
    size = np.nan_to_num(np.maximum(np.abs(flat(args)), amplitude), posinf=0)
    return flat(relative) * size


def _rounding(dtype: np.dtype, precision: str) -> float:
    """Return the relative tolerance: 16 ulps in single precision, 256 in double, 0 for integers."""
    if dtype.kind != "f":
        return 0.0
    return 2.0**-44 if dtype == precision == "float64" else 2.0**-19


def _key(point: Array) -> float:
    """Return a projection of `point` onto one number, by which the rows are sorted.

    The cube root keeps huge components from hiding tiny ones.
    """
    return float(_weights(point.size) @ np.cbrt(np.where(np.isfinite(point), point, 0)))


@lru_cache(maxsize=16)
def _weights(size: int) -> Array:
    return np.random.default_rng(0).uniform(1, 2, size)


def _stack(blobs: Sequence[bytes]) -> Array:
    return np.frombuffer(b"".join(blobs)).reshape(len(blobs), -1)


@cache
def _scratch_file(owner: int) -> Path:
    """Create and return the memo file of process `owner`, which lasts until that process ends."""
    folder = tempfile.mkdtemp(prefix="pymc_gphmc-")
    resource_tracker.register(folder, "folder")

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            with FILE_LOCK:
                close_scratch_files()
            shutil.rmtree(folder, ignore_errors=True)
            resource_tracker.unregister(folder, "folder")

    path = Path(folder, "memo.db").absolute()
    path.touch()
    try:
        with scratch_transaction(path, write=True) as db:
            db.execute(_SCHEMA)
    except sqlite3.Error as error:
        _warn_of(error, path)
        path.unlink()  # Otherwise each call would wait for a lock that never comes.
    return path


def _warn_of(error: sqlite3.Error, path: Path) -> None:
    warn(
        f"Results cannot be kept in {path} ({error}), so Deterministics will call the simulator "
        "again. Point TMPDIR at a local disk with free space: a cluster's shared file system may "
        "have no working locks."
    )
