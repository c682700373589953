"""What a store keeps beside its runs, so that work resumes without repeating its computations."""

import base64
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
"""The reasons for a batch's calls, in numbers and text. Small arrays come back as lists."""

_MAX_LISTED = 4096  # numbers in an array, beyond which their digits would be slow to read
_MAX_BLOB = 999_000_000  # bytes, just under SQLite's limit on a row


@dataclass(frozen=True)
class Journal:
    """The plans, finished surrogates and seeds that a store holds for one `data_key`.

    A second write under the same key does not overwrite the first.
    """

    path: Path
    data_key: str

    def plan(self, key: str) -> Plan | None:
        """Return the plan under `key`, or None."""
        entry = self._entry(key)
        return entry and json.loads(entry[0], object_hook=_from_json)

    def inputs(self, key: str) -> Array | None:
        """Return the flattened inputs of the plan under `key`, or None."""
        entry = self._entry(key)
        return entry and np.frombuffer(entry[1], "<f8")

    def coords(self) -> Names:
        """Return `Names` that hold only the coords that the model last recorded in the store."""
        return Names.of(self.plan("coords") or Names().document())

    def keep_coords(self, names: Names) -> None:
        """Add the coords of `names` to the stored ones.

        Coords are kept for each `data_key`, since other data may come with other labels.
        """
        old = self.coords()
        inputs = {**old.input_coords, **names.input_coords}
        outputs = {**old.output_coords, **names.output_coords}
        if inputs or outputs:
            self.replace_plan(
                "coords", Names(input_coords=inputs, output_coords=outputs).document()
            )

    def replace_plan(self, key: str, plan: Plan) -> None:
        """Commit a plan that has no inputs, in place of any under the same `key`."""
        with access(self.path, write=True):
            self.delete_plan(key)
            self.record_plan(key, plan, np.zeros(0))

    def record_plan(self, key: str, plan: Plan, inputs: Array) -> Array:
        """Commit a plan and its inputs unless `key` has one, and return the stored inputs, flat."""
        with access(self.path, write=True) as db:
            if (stored := self.inputs(key)) is not None:
                return stored
            text = json.dumps(plan, separators=(",", ":"), default=_to_json)
            blob = pack(inputs) or b""
            row = self._name(key), text, blob, zlib.crc32(text.encode() + blob)
            db.execute("INSERT INTO plans VALUES (?, ?, ?, ?)", row)
        return inputs.ravel()

    def delete_plan(self, key: str) -> None:
        """Delete the plan under `key`, if there is one."""
        with access(self.path, write=True) as db:
            db.execute("DELETE FROM plans WHERE key = ?", (self._name(key),))

    def surrogate(self, key: str) -> bytes | None:
        """Return the contents of the surrogate file under `key`, or None."""
        with access(self.path) as db:
            query = "SELECT file FROM surrogates WHERE key = ?"
            row = db.execute(query, (self._name(key),)).fetchone()
        return row and row[0]

    def keep_surrogate(self, key: str, file: bytes) -> None:
        """Store a surrogate's file under `key`, unless it is too large for SQLite.

        Without the file, a resumed exploration replays its plans instead.
        """
        if len(file) < _MAX_BLOB:
            with access(self.path, write=True) as db:
                row = self._name(key), file
                db.execute("INSERT OR IGNORE INTO surrogates VALUES (?, ?)", row)

    def adopt_seed(self, key: str, step: str, entropy: int) -> int:
        """Return the entropy to use in place of the `entropy` of an unseeded `pm.sample`.

        The n-th unseeded sampling with any `step` gets the entropy of the first step that sampled
        an n-th time. A script without a seed can therefore resume.
        """
        name = self._name(key)
        drawn = str(entropy)
        with access(self.path, write=True) as db:
            rows = db.execute("SELECT step, turn, drawn, used FROM seeds WHERE key = ?", (name,))
            seeds = rows.fetchall()
            # Another chain of the same `pm.sample` may have recorded this entropy already.
            if used := {row[2]: row[3] for row in seeds}.get(drawn):
                return int(used)
            turn = sum(row[0] == step for row in seeds)
            used = {row[1]: row[3] for row in seeds}.get(turn, drawn)
            db.execute("INSERT INTO seeds VALUES (?, ?, ?, ?, ?)", (name, step, turn, drawn, used))
        return int(used)

    def _entry(self, key: str) -> tuple[str, bytes] | None:
        """Return a stored plan's JSON text and packed inputs, or None. Damage raises an error."""
        with access(self.path) as db:
            query = "SELECT plan, inputs, checksum FROM plans WHERE key = ?"
            row = db.execute(query, (self._name(key),)).fetchone() if version(db) > 1 else None
            if row and zlib.crc32(row[0].encode() + row[1]) != row[2]:
                raise sqlite3.DatabaseError("a plan is damaged: its checksum is wrong")
        return row and row[:2]

    def _name(self, key: str) -> str:
        """Return the key in the file, which is a hash of `key` and the data key."""
        return hashlib.sha256(f"{self.data_key} {key}".encode()).hexdigest()[:32]


def _to_json(array: Array) -> Any:
    if array.size <= _MAX_LISTED or array.dtype != float:
        return array.tolist()
    return {"shape": array.shape, "float64": base64.b64encode(pack(array) or b"").decode()}


def _from_json(entry: Plan) -> Any:
    if entry.keys() != {"shape", "float64"} or not isinstance(entry["float64"], str):
        return entry
    return np.frombuffer(base64.b64decode(entry["float64"]), "<f8").reshape(entry["shape"])
