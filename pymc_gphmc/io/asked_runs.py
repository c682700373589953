"""A campaign's runs in its store: those asked for, those told, and those given up."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.io.digits import rounding
from pymc_gphmc.io.store import Store
from pymc_gphmc.io.tables import Table
from pymc_gphmc.simulator.evaluator import Plan
from pymc_gphmc.simulator.runs import Run


class Asked(NamedTuple):
    """One batch. `n_known` runs had been told when it was asked for; see `audit.Plan`."""

    inputs: Array
    positions: Array
    is_typical: Array
    n_known: int

    @classmethod
    def of(cls, plan: Plan) -> "Asked":
        return cls._make([*(np.array(plan[key]) for key in cls._fields[:3]), plan["n_known"]])


class AskedRuns:
    """Runs are numbered from 0, in the order in which they were asked for."""

    def __init__(self, store: Store, n_inputs: int) -> None:
        self.store, self.batches = store, list[Asked]()
        for number in count():
            if not (plan := store.journal.plan(f"campaign {number}")):
                break
            self.batches.append(Asked.of(plan))
        self.inputs = np.concatenate([np.zeros((0, n_inputs)), *(b.inputs for b in self.batches)])
        self.told = {run.inputs.tobytes(): run for run in store.all()}

    @property
    def pending(self) -> list[int]:
        untold = [i for i, row in enumerate(self.inputs) if row.tobytes() not in self.told]
        return [i for i in untold if not self.store.journal.plan(f"campaign gave up {i}")]

    def note(self, batch: Asked) -> bool:
        """False if another process has just noted a batch, and so taken these numbers."""
        key = f"campaign {len(self.batches)}"
        noted = self.store.journal.note(key, batch._asdict(), batch.inputs)
        return np.array_equal(noted, batch.inputs.ravel())

    def give_up(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.store.journal.note(f"campaign gave up {number}", {"given_up": True}, np.zeros(0))

    def matched(self, table: Table) -> Array:
        """The inputs of each row with all their digits, if it is a run that was asked for."""
        inputs, slack = (
            table.inputs,
            None if table.inputs is None else 1.01 * rounding(table.inputs),
        )
        rows = []
        for row, label in enumerate(table.rows):
            fits = np.arange(len(self.inputs))
            if table.numbers is not None and not len(fits := fits[fits == table.numbers[row]]):
                raise ValueError(f"In {label}: run {table.numbers[row]:g} was never asked for.")
            if inputs is not None and slack is not None:
                misses = np.abs(self.inputs[fits] - inputs[row])
                fits = fits[np.all(misses <= slack[row] + 1e-12 * np.abs(inputs[row]), axis=1)]
                if table.numbers is None and not len(fits):
                    rows.append(inputs[row])  # a run of the user's own choosing
                    continue
            if len(fits) != 1:
                cause = (
                    "too few digits to tell which run it is"
                    if len(fits)
                    else "other inputs than its run"
                )
                raise ValueError(f"In {label}: this row has {cause}.")
            rows.append(self.inputs[fits[0]])
        return np.reshape(rows, (-1, self.inputs.shape[1]))

    def check(self, runs: list[Run], table: Table) -> None:
        """Refuse a run that was told before, or earlier in the table, with other outputs."""
        told, slack = dict(self.told), 1.01 * rounding(table.outputs)
        for run, label, allowed in zip(runs, table.rows, slack, strict=True):
            old = told.setdefault(run.inputs.tobytes(), run)
            if old.outputs is None or run.outputs is None:
                is_same = old.outputs is run.outputs
            else:
                is_same = np.allclose(
                    old.outputs, run.outputs, rtol=1e-12, atol=allowed, equal_nan=True
                )
            if not is_same:
                raise ValueError(f"In {label}: this run was told before, with another result.")
