"""Commit each call to a SQLite file as it finishes, and look up the calls already made."""

import json
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.common.types import Array, FilePath
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.run import EMULATED, RETRACTED, Run
from pymc_gphmc.runs.store import schema
from pymc_gphmc.runs.store.database import sole_use
from pymc_gphmc.runs.store.journal import Journal
from pymc_gphmc.runs.store.schema import CHANGED, COLUMNS, access, decode, encode, pack

INHERITED = 4000
"""The most calls that an exploration inherits from earlier ones."""

# A failed Jacobian query may be the gradient's fault, so it says nothing about the value.
HAS_VALUE = "(failure IS NULL OR NOT asked_jacobian)"


def stored_names(path: FilePath | None) -> Names | None:
    """Return the simulator's names from the store at `path`, or None if there are none."""
    if path is not None:
        with suppress(OSError):  # The file is new, or else `Store` will say what is wrong.
            schema.check_header(file := _absolute(path))
            with access(file) as db:
                return schema.read_names(db)
    return None


class Store:
    """The runs of one simulator, in a SQLite file.

    The object holds no connection, so any process can use a copy.

    A query is an input, whether a Jacobian was asked for, and `repeat`: 0 for the first answer at
    that input, 1 and up for independent ones. A query's answer never changes once stored, unless
    it is retracted. Calls that were made with other data in the simulator's arguments have another
    `data_key`. They stay in the file, but this object does not see them.
    """

    def __init__(self, path: FilePath, name: str, n_inputs: int, data_key: str) -> None:
        self.path = _absolute(path)
        self.data_key = data_key
        self.journal = Journal(self.path, data_key)
        try:
            if not self.path.exists():
                self.path.touch()
            schema.check_header(self.path)
        except OSError as error:
            raise StoreError(f"The store {self.path} cannot be opened: {error}") from error
        self.n_inputs = n_inputs
        self._create_if_blank(name)
        self._check_contents(name)

    def transaction(self, *, write: bool = False) -> AbstractContextManager[Any]:
        """Return a context in which reads see one state of the file, and writes are atomic."""
        return access(self.path, write=write)

    def driven(self) -> AbstractContextManager[None]:
        """Return a context that refuses any other driver of this store."""
        return sole_use(self.path)

    def columns(self) -> Sequence[str]:
        """Return the column names that the first table gave to outputs with no names."""
        with access(self.path) as db:
            return (schema.read_names(db) or Names()).columns

    def outputs(self) -> list[Array]:
        """Return the outputs of every call that succeeded and has not been retracted."""
        with access(self.path) as db:
            query = (
                "SELECT outputs FROM calls WHERE data_key = ? AND repeat >= 0 AND outputs NOTNULL"
            )
            return [np.frombuffer(blob, "<f8") for (blob,) in db.execute(query, (self.data_key,))]

    def adopt(self, names: Names) -> None:
        """Upgrade the file's format, and record the simulator's `names` and their coords.

        Names that are already stored are kept, once any call has succeeded.
        """
        with access(self.path, write=True) as db:
            schema.upgrade(db, self.data_key)
            earlier = schema.read_names(db)
            has_results = db.execute("SELECT 1 FROM calls WHERE failure IS NULL").fetchone()
            if not (earlier and earlier.inputs and has_results):
                _write_names(db, names.by_position)
            self.journal.keep_coords(names)

    def find(self, inputs: Array, jacobian: bool, repeat: int) -> Run | None:
        """Return the stored answer to a query, with a Jacobian only if asked for, or None."""
        answers = "asked_jacobian" if jacobian else HAS_VALUE
        first = f"inputs = ? AND repeat = ? AND data_key = ? AND {answers} ORDER BY id LIMIT 1"
        for run in self._select(first, pack(inputs), repeat, self.data_key):
            return run if jacobian else replace(run, jacobian=None)
        return None

    def add(self, call: Run, jacobian: bool, repeat: int) -> Run:
        """Commit a call, and return the run that the store now holds for its query.

        If another chain answered the same query first, the earlier answer is returned, since
        resumed work will see that one.
        """
        with access(self.path, write=True) as db:
            if first := self.find(call.inputs, jacobian, repeat):
                return replace(first, phase=call.phase, replayed=False)
            _insert(db, self.data_key, call, jacobian, repeat)
        return call

    def add_all(self, calls: Iterable[Run], columns: Sequence[str] = ()) -> None:
        """Commit `calls`, and the names of the `columns` that they came from, in one transaction.

        Each call replaces any earlier answer at its inputs, which is kept as retracted.
        """
        with access(self.path, write=True) as db:
            if columns and (names := schema.read_names(db)) and not names.columns:
                _write_names(db, replace(names, columns=columns))
            for call in calls:
                self.retract([call.inputs])
                _insert(db, self.data_key, call, False, 0)

    def retract(self, inputs: Iterable[Array]) -> None:
        """Retract the first answer at each row of `inputs`, which stays in the file.

        Its `repeat` becomes minus its id. A negative `repeat` answers no query, and the id keeps
        the row unique.
        """
        with access(self.path, write=True) as db:
            for row in inputs:
                db.execute(
                    "UPDATE calls SET phase = ?, repeat = -id "
                    "WHERE inputs = ? AND data_key = ? AND repeat = 0",
                    (RETRACTED, pack(row), self.data_key),
                )

    def add_emulated(self, run: Run) -> None:
        """Keep the emulator's outputs for a draw that the simulator did not check."""
        *_, shapes, checksum, inputs, outputs, _ = encode(run)
        with access(self.path, write=True) as db:
            row = inputs, self.data_key, outputs, shapes, checksum
            db.execute("INSERT OR IGNORE INTO emulated VALUES (?, ?, ?, ?, ?)", row)

    def emulated(self) -> list[Run]:
        """Return the runs that `add_emulated` kept."""
        columns = "?, 0.0, NULL, shapes, checksum, inputs, outputs, NULL"
        with access(self.path) as db:
            query = f"SELECT {columns} FROM emulated WHERE data_key = ?"
            return list(map(decode, db.execute(query, (EMULATED, self.data_key))))

    def all(self) -> list[Run]:
        """Return the first answer at each input, oldest first."""
        return self._select(
            f"data_key = ? AND repeat = 0 AND {HAS_VALUE} ORDER BY id", self.data_key
        )

    def inherit(self, key: str) -> list[Run]:
        """Register an exploration, and return the runs stored before `key` was first registered.

        A resumed script therefore sees what it saw the first time, and a changed script sees every
        run. Each input comes once, oldest first, with its Jacobian if one is stored. A mode's
        optimum comes a second time, with the phase "check". At most `INHERITED` runs are returned:
        those from outside the chains have priority, and then the newest.
        """
        with access(self.path, write=True) as db:
            db.execute(
                "INSERT OR IGNORE INTO runs SELECT ?, coalesce(max(id), 0) FROM calls", (key,)
            )
        calls = self._select(
            f"""id IN (
                SELECT id FROM calls
                WHERE id <= (SELECT last_call FROM runs WHERE key = ?) AND data_key = ?
                    AND (repeat = 0 OR phase = 'check') AND {HAS_VALUE}
                ORDER BY phase IN ('tune', 'sample'), id DESC LIMIT ?
            ) ORDER BY id""",
            key,
            self.data_key,
            INHERITED,
        )
        # Except for a check, a later row at the same input can only be one that adds a Jacobian.
        return list({(c.inputs.tobytes(), c.phase == "check"): c for c in calls}.values())

    def latest(self, n: int) -> list[Run]:
        """Return the newest `n` successful calls, oldest first, or failed ones if none succeeded.

        This also works on a file in an older format.
        """
        with access(self.path) as db:
            is_ours = "? NOTNULL" if schema.version(db) == 1 else "data_key = ?"
        for condition in ("failure IS NULL", HAS_VALUE):
            newest = f"{is_ours} AND repeat >= 0 AND {condition} ORDER BY id DESC LIMIT ?"
            if calls := self._select(newest, self.data_key, n):
                return calls[::-1]
        return []

    def _select(self, condition: str, *parameters: Any) -> list[Run]:
        with access(self.path) as db:
            rows = db.execute(f"SELECT {COLUMNS} FROM calls WHERE {condition}", parameters)
            return [decode(row) for row in rows]

    def _create_if_blank(self, name: str) -> None:
        with access(self.path, write=True) as db:
            if not schema.version(db):
                for statement in schema.SCHEMA:
                    db.execute(statement)
                db.execute("INSERT INTO simulator VALUES (?, ?, NULL)", (name, int(self.n_inputs)))

    def _check_contents(self, name: str) -> None:
        """Raise if the file is damaged, or belongs to another simulator."""
        with access(self.path) as db:
            (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(verdict.splitlines()[-1])
            for row in db.execute(f"SELECT {COLUMNS} FROM calls"):
                decode(row)
            stored = db.execute("SELECT name, n_inputs FROM simulator").fetchone() or (None, 0)
        if stored != (name, self.n_inputs):
            raise StoreError(
                f"{self.path} belongs to another simulator: {stored[0]!r} with {stored[1]} "
                f"inputs, not {name!r} with {self.n_inputs}. {CHANGED}"
            )


def _absolute(path: FilePath) -> Path:
    if not isinstance(path, str | PathLike):
        raise TypeError(f"store must be a path such as 'run.db', not {path!r}.")
    return Path(path).expanduser().absolute()


def _write_names(db: sqlite3.Connection, names: Names) -> None:
    db.execute("UPDATE simulator SET names = ?", (json.dumps(names.document()),))


def _insert(db: sqlite3.Connection, data_key: str, call: Run, jacobian: bool, repeat: int) -> None:
    row = data_key, repeat, jacobian, *encode(call)
    columns = f"data_key, repeat, asked_jacobian, {COLUMNS}"
    db.execute(f"INSERT INTO calls ({columns}) VALUES ({', '.join('?' * len(row))})", row)
