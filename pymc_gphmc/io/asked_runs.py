"""A campaign's runs in its store: those asked for, those told, and those given up."""

from collections.abc import Iterable, Iterator
from itertools import compress, count
from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.io.store import Store
from pymc_gphmc.io.tables import NUMBER, Table
from pymc_gphmc.simulator.digits import rounding
from pymc_gphmc.simulator.evaluator import Plan
from pymc_gphmc.simulator.runs import Run

_CHANCE = 0.01  # that a run of the user's own is taken for one that was asked for


class Asked(NamedTuple):
    """One batch. `n_known` runs had been told when it was asked for; see `audit.Plan`."""

    inputs: Array
    positions: Array
    is_typical: Array
    n_known: int

    @classmethod
    def of(cls, plan: Plan) -> "Asked":
        return cls._make([*(np.array(plan[key]) for key in cls._fields[:3]), plan["n_known"]])


def batches_in(store: Store) -> Iterator[Asked]:
    """The batches that were asked for, oldest first."""
    for number in count():
        if not (plan := store.journal.plan(f"campaign {number}")):
            return
        yield Asked.of(plan)


class AskedRuns:
    """Runs are numbered from 0, in the order in which they were asked for."""

    def __init__(self, store: Store, n_inputs: int) -> None:
        self.store = store
        self.batches = list(batches_in(store))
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
        if table.numbers is None:
            assert table.inputs is not None
            rows = map(self._like, table.inputs, 1.01 * rounding(table.inputs), table.places)
            return np.reshape(list(rows), table.inputs.shape)
        is_own = np.isnan(table.numbers) & (table.inputs is not None)
        is_unknown = ~is_own & ~np.isin(table.numbers, range(len(self.inputs)))
        for number, place in compress(zip(table.numbers, table.places, strict=True), is_unknown):
            raise ValueError(f"In {place}, column {NUMBER!r}: run {number:g} was never asked for.")
        asked = self.inputs[table.numbers[~is_own].astype(int)]
        if table.inputs is None:
            return asked
        inputs = table.inputs.copy()
        inputs[~is_own] = asked
        is_same = _is_within(inputs, table.inputs, 1.01 * rounding(table.inputs))
        for place in compress(table.places, ~is_same):
            raise ValueError(f"In {place}: this row has other inputs than its run.")
        return inputs

    def _like(self, inputs: Array, slack: Array, place: str) -> Array:
        """The run that `inputs` were rounded from, or else they themselves: the user chose them."""
        fits = self.inputs[_is_within(self.inputs, inputs, slack)]
        if not len(fits) or (fits == inputs).all(axis=1).any():
            return inputs
        coincidences = len(self.inputs) * np.prod(2 * slack / np.maximum(np.abs(inputs), 2 * slack))
        if len(fits) > 1 or coincidences > _CHANCE:
            raise ValueError(
                f"In {place}: this row has too few digits to tell which run it is. Add the column "
                f"{NUMBER!r}, and leave it empty for a run of your own choosing."
            )
        return fits[0]

    def check(self, runs: list[Run], table: Table) -> None:
        """Refuse a run that was told before, or earlier in the table, with other outputs."""
        told, slack = dict(self.told), 1.01 * rounding(table.outputs)
        for run, label, allowed in zip(runs, table.places, slack, strict=True):
            old = told.setdefault(run.inputs.tobytes(), run)
            if old.outputs is None or run.outputs is None:
                is_same = old.outputs is run.outputs
            else:
                is_same = np.allclose(
                    old.outputs, run.outputs, rtol=1e-12, atol=allowed, equal_nan=True
                )
            if not is_same:
                raise ValueError(f"In {label}: this run was told before, with another result.")


def _is_within(asked: Array, written: Array, slack: Array) -> Array:
    """Whether each row of inputs that was `asked` for rounds to those that were `written`."""
    return np.all(np.abs(asked - written) <= slack + 1e-12 * np.abs(written), axis=-1)
