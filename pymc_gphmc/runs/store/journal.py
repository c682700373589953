"""What a store keeps beside its calls, so that a run resumes without redoing its arithmetic."""

import hashlib
import json
import sqlite3
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.store.schema import access, pack, version

Plan = dict[str, Any]
"""Why a batch was called, in numbers and text. Its arrays come back from a store as lists."""

_MAX_BLOB = 999_000_000  # SQLite's limit on a row


@dataclass(frozen=True)
class Journal:
    """Plans, finished surrogates and seeds, for one `data_key`. No entry is overwritten."""

    path: Path
    data_key: str

    def plan(self, key: str) -> Plan | None:
        with access(self.path) as db:
            entry = _entry(db, self._name(key)) if version(db) > 1 else None
        return entry and json.loads(entry[0])

    def inputs(self, key: str) -> Array | None:
        """Those of a plan, flat."""
        with access(self.path) as db:
            entry = _entry(db, self._name(key))
        return entry and np.frombuffer(entry[1], "<f8")

    def coords(self) -> Names:
        """The names with the coords that the model had when it last opened the store."""
        return Names.of(self.plan("coords") or Names().document())

    def keep_coords(self, names: Names) -> None:
        """Add those of `names`. They are kept by `data_key`, as other data may have other sites."""
        old = self.coords()
        inputs = {**old.input_coords, **names.input_coords}
        outputs = {**old.output_coords, **names.output_coords}
        if inputs or outputs:
            self.forget("coords")
            plan = Names(input_coords=inputs, output_coords=outputs).document()
            self.note("coords", plan, np.zeros(0))

    def note(self, key: str, plan: Plan, inputs: Array) -> Array:
        """Commit a plan and its inputs, unless `key` has one. Return the inputs on record, flat."""
        with access(self.path, write=True) as db:
            if entry := _entry(db, self._name(key)):
                return np.frombuffer(entry[1], "<f8")
            text = json.dumps(plan, separators=(",", ":"), default=lambda array: array.tolist())
            blob = pack(inputs) or b""
            row = self._name(key), text, blob, zlib.crc32(text.encode() + blob)
            db.execute("INSERT INTO plans VALUES (?, ?, ?, ?)", row)
        return inputs.ravel()

    def forget(self, key: str) -> None:
        """Delete the plan under `key`, if there is one."""
        with access(self.path, write=True) as db:
            db.execute("DELETE FROM plans WHERE key = ?", (self._name(key),))

    def surrogate(self, key: str) -> bytes | None:
        with access(self.path) as db:
            query = "SELECT file FROM surrogates WHERE key = ?"
            row = db.execute(query, (self._name(key),)).fetchone()
        return row and row[0]

    def keep_surrogate(self, key: str, file: bytes) -> None:
        """One that is too large is left out: its plans are then replayed instead."""
        if len(file) < _MAX_BLOB:
            with access(self.path, write=True) as db:
                row = self._name(key), file
                db.execute("INSERT OR IGNORE INTO surrogates VALUES (?, ?)", row)

    def adopt_seed(self, key: str, step: str, entropy: int) -> int:
        """The entropy for a step's n-th unseeded run: that of the first step to make an n-th."""
        name, drawn = self._name(key), str(entropy)
        with access(self.path, write=True) as db:
            rows = db.execute("SELECT step, turn, drawn, used FROM seeds WHERE key = ?", (name,))
            seeds = rows.fetchall()
            if used := {row[2]: row[3] for row in seeds}.get(drawn):  # by another of its chains
                return int(used)
            turn = sum(row[0] == step for row in seeds)
            used = {row[1]: row[3] for row in seeds}.get(turn, drawn)
            db.execute("INSERT INTO seeds VALUES (?, ?, ?, ?, ?)", (name, step, turn, drawn, used))
        return int(used)

    def _name(self, key: str) -> str:
        return hashlib.sha256(f"{self.data_key} {key}".encode()).hexdigest()[:32]


def _entry(db: sqlite3.Connection, name: str) -> tuple[str, bytes] | None:
    row = db.execute("SELECT plan, inputs, checksum FROM plans WHERE key = ?", (name,)).fetchone()
    if row and zlib.crc32(row[0].encode() + row[1]) != row[2]:
        raise sqlite3.DatabaseError("a plan is damaged: its checksum is wrong")
    return row and row[:2]
