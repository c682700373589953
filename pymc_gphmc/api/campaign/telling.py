"""Add a table's runs to a campaign's store, in a time that does not grow with the store."""

from dataclasses import replace
from typing import Any

import numpy as np

from pymc_gphmc.api.campaign.asked_runs import batch_key
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.given_runs import given_runs
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.names import Shape
from pymc_gphmc.runs.run import GIVEN, Run, Runs
from pymc_gphmc.runs.store.schema import pack
from pymc_gphmc.runs.store.store import Store
from pymc_gphmc.runs.tables.asked import match_asked_inputs
from pymc_gphmc.runs.tables.numbers import without_fills
from pymc_gphmc.runs.tables.table import SEED, RunTable, read_table

_N_RECENT = 100  # results that show how many digits are written


def told_shapes(store: Store) -> tuple[Shape, ...]:
    """Return the shapes of the results that were told so far, or () if there are none."""
    return next((run.shapes for run in store.latest(1)), ())


class Teller:
    """A writer of told runs to a store. It caches the inputs asked for, which never change."""

    def __init__(self, store: Store, factorisation: Factorisation) -> None:
        self._store = store
        self._factorisation = factorisation
        self._read = 0, np.zeros((0, factorisation.simulator.n_inputs))  # batches, their inputs
        self._asked_inputs()

    def tell(self, source: Any) -> RunTable:
        """Store the runs in `source` in one transaction, and return the table that was read."""
        store = self._store
        simulator = self._factorisation.simulator
        while True:
            columns, shapes = layout = store.columns(), told_shapes(store)
            table = read_table(
                source,
                replace(simulator.names, columns=columns),
                shapes or simulator.declared_shapes(),
                may_number=True,
                ignored=[simulator.names.unused_name(SEED)] * simulator.is_stochastic,
                earlier=store.outputs,
            )
            if not len(table.outputs):
                return table
            runs = given_runs(
                self._factorisation, table, match_asked_inputs(table, self._asked_inputs())
            )
            recent = Runs(run for run in store.latest(_N_RECENT) if run.shapes == table.shapes)
            revisions = self._revised_for_fills(recent, table)
            with store.transaction(write=True):
                # Another process may have told first, and so changed how the table is read.
                if layout == (store.columns(), told_shapes(store)):
                    store.add_all(new for old, new in revisions if self._is_stored(old))
                    store.add_all(self._runs_to_add(runs, table, recent), table.columns)
                    return table

    def _asked_inputs(self) -> Array:
        """Return the inputs of every run that was asked for, reading only the new batches."""
        n_batches, inputs = self._read
        parts = [inputs]
        with self._store.transaction():
            while (part := self._store.journal.inputs(batch_key(n_batches))) is not None:
                parts.append(part.reshape(-1, inputs.shape[1]))
                n_batches += 1
        self._read = n_batches, np.vstack(parts) if parts[1:] else inputs
        return self._read[1]

    def _revised_for_fills(self, recent: Runs, table: RunTable) -> list[tuple[Run, Run]]:
        """Return (old, revised) pairs of early runs in which `table` reveals a fill value.

        A fill value is a code for a missing output, such as -9999.
        """
        if not 0 < len(recent) < _N_RECENT:
            return []
        outputs = without_fills(recent.outputs, lambda: table.outputs)
        is_given = [run.phase == GIVEN for run in recent]
        rows = np.flatnonzero(
            (np.isnan(outputs) != np.isnan(recent.outputs)).any(axis=1) & is_given
        )
        table = table._replace(outputs=outputs[rows])
        revised = given_runs(self._factorisation, table, recent.inputs[rows])
        return list(zip(recent.take(rows), revised, strict=True))

    def _is_stored(self, run: Run) -> bool:
        stored = self._store.find(run.inputs, False, 0)
        return stored is not None and pack(stored.outputs) == pack(run.outputs)

    def _runs_to_add(self, runs: Runs, table: RunTable, recent: Runs) -> list[Run]:
        """Return the `runs` that add to what was told: new ones, reruns of failures, more digits.

        A run that was told with other outputs, before or earlier in the table, is refused.
        """
        additions: dict[bytes, Run] = {}
        stored = [self._store.find(run.inputs, False, 0) for run in runs]
        good = Runs(run for run in stored if run and run.outputs is not None)
        margins = rounding(Runs([*good, *recent]).outputs) if good else ()
        old_margin = dict(zip(map(id, good), margins, strict=False))
        rows = zip(runs, stored, table.places, rounding(table.outputs), strict=True)
        for run, told, place, margin in rows:
            key = run.inputs.tobytes()
            old = additions.get(key) or told
            if old is None or (old.outputs is None and run.outputs is not None):
                additions[key] = run
            if old is None or old.outputs is None or run.outputs is None:
                continue  # A result outweighs a failure, whichever came first.
            own = np.maximum(old_margin.get(id(old), 0), rounding(old.outputs[None], fewest=3)[0])
            allowed = 1.01 * (margin + own) + 1e-12 * np.abs(run.outputs)
            if np.any(np.abs(old.outputs - run.outputs) > allowed):
                raise self._conflict(run, place)
            if np.any(margin < own) and not np.array_equal(
                old.outputs, run.outputs, equal_nan=True
            ):
                additions[key] = run
        return list(additions.values())

    def _conflict(self, run: Run, place: str) -> ValueError:
        for number in np.flatnonzero((self._asked_inputs() == run.inputs).all(axis=1)):
            return ValueError(
                f"In {place}: run {number} was told before, with another result. To replace that, "
                f"call campaign.retry({number}), and tell only the new one."
            )
        return ValueError(f"In {place}: this run of your own was told before, with another result.")
