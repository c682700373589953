"""A campaign's runs in its store: those asked for, those told, and those given up."""

import uuid
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.hashes import digest
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.runs.run import GIVEN, Run, Runs
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.runs.store.store import Store
from pymc_gphmc.runs.tables.asked import is_within
from pymc_gphmc.state.request import Role


class AskedBatch(NamedTuple):
    """The runs that were asked for in one round.

    Attributes
    ----------
    inputs, positions : ndarray of shape (B, d) and (B, D)
    roles : ndarray of shape (B,)
    results : str
        A hash of the results that were known at the time, which names the state that chose it.
    outcome : dict
        The "error" and the "verdict" of the round before, as they then stood.
    walkers : dict
        For exact runs, the moves that chose them. Otherwise it is empty.
    is_labelled : bool
        Whether its columns were asked for with the model's labels.
    """

    inputs: Array
    positions: Array
    roles: Array
    results: str
    outcome: dict[str, Any]
    walkers: Plan
    is_labelled: bool = False

    @classmethod
    def of(cls, plan: Plan) -> "AskedBatch":
        """Return the batch that a store's `plan` records."""
        if "is_typical" in plan:  # as in a store of version 2
            roles = np.where(plan["is_typical"], Role.TYPICAL, Role.TAIL)
            plan = plan | {"roles": roles, "results": str(plan["n_known"]), "outcome": {}}
        arrays = (np.array(plan[key]) for key in ("inputs", "positions", "roles"))
        optional = plan.get("walkers", {}), plan.get("is_labelled", False)
        return cls._make([*arrays, plan["results"], plan["outcome"], *optional])

    def is_of(self, factorisation: Factorisation) -> Array:
        """Return a mask of the runs whose positions give their inputs in this model too."""
        if self.positions.shape[1] != factorisation.layout.size:
            return np.zeros(len(self.inputs), bool)
        inputs = factorisation.before(self.positions)[0]
        return is_within(inputs, self.inputs, 1e-5 * np.abs(self.inputs))


def batch_key(number: int) -> str:
    return f"campaign {number}"


def batches_in(store: Store) -> Iterator[AskedBatch]:
    """Yield the batches that were asked for, oldest first."""
    for number in count():
        if not (plan := store.journal.plan(batch_key(number))):
            return
        yield AskedBatch.of(plan)


class AskedRuns:
    """A snapshot of the runs that a campaign has asked for, and of the results that were told.

    Runs are numbered from 0, in the order in which they were asked for. With
    `omits_trailing_exact`, the exact batches that came last are left out with their results, so
    that the surrogate does not learn from them.
    """

    def __init__(self, store: Store, n_inputs: int, *, omits_trailing_exact: bool = False) -> None:
        self.store = store
        with store.transaction():
            self.batches = list(batches_in(store))
            self.told = {run.inputs.tobytes(): run for run in store.all()}
        while omits_trailing_exact and self.batches and self.batches[-1].walkers:
            for row in self.batches.pop().inputs:
                self.told.pop(row.tobytes(), None)
        self.inputs = np.concatenate([np.zeros((0, n_inputs)), *(b.inputs for b in self.batches)])
        self.rounds = np.repeat(np.arange(len(self.batches)), [len(b.inputs) for b in self.batches])
        self.is_told = np.array([row.tobytes() in self.told for row in self.inputs], bool)
        self.is_exact = np.array([bool(b.walkers) for b in self.batches], bool)[self.rounds]

    @cached_property
    def is_given_up(self) -> Array:
        """Return a mask of the runs that are no longer waited for."""
        is_given_up = np.zeros_like(self.is_told)
        with self.store.transaction():
            for number in np.flatnonzero(~self.is_told).tolist():
                is_given_up[number] = bool(self.store.journal.plan(_given_up_key(number)))
        return is_given_up

    @property
    def is_failed(self) -> Array:
        """Return a mask of the runs that were told, and had failed."""
        runs = [self.told.get(row.tobytes()) for row in self.inputs]
        return np.array([bool(run and run.failure) for run in runs], bool)

    @property
    def pending(self) -> Array:
        """Return the numbers of the runs that are neither told nor given up."""
        return np.flatnonzero(~self.is_told & ~self.is_given_up)

    @property
    def exact_batches(self) -> list[AskedBatch]:
        return [batch for batch in self.batches if batch.walkers]

    @property
    def missing_exact(self) -> Array:
        """Return the numbers of untold exact runs, except in rounds that were given up whole."""
        is_wanted = np.isin(self.rounds, self.rounds[~self.is_given_up])
        return np.flatnonzero(self.is_exact & is_wanted & ~self.is_told)

    @cached_property
    def results(self) -> Runs:
        """Return the runs that were told, and a failed run for each that was given up.

        A round from which nothing came back is left out, as its inputs are not to blame.
        """
        is_lost = self.is_given_up & np.isin(self.rounds, self.rounds[self.is_told])
        lost = (Run(x, None, (), None, "given up", 0.0, GIVEN, True) for x in self.inputs[is_lost])
        return Runs([*self.told.values(), *lost])

    @cached_property
    def results_name(self) -> str:
        """Return a hash that changes whenever the `results` do."""
        runs = self.results
        return digest(*(run.inputs for run in runs), *(run.failure or run.outputs for run in runs))

    def record(self, batch: AskedBatch) -> bool:
        """Record `batch` in the store, and return whether that succeeded.

        It fails if another process has just recorded a batch, and so taken these run numbers.
        """
        key = batch_key(len(self.batches))
        plan = batch._asdict() | {"asker": uuid.uuid4().hex}
        self.store.journal.record_plan(key, plan, batch.inputs)
        return (self.store.journal.plan(key) or {}).get("asker") == plan["asker"]

    def give_up(self, numbers: Iterable[int]) -> None:
        with self.store.transaction(write=True):
            for number in numbers:
                self.store.journal.record_plan(
                    _given_up_key(number), {"given_up": True}, np.zeros(0)
                )

    def retry(self, numbers: list[int]) -> None:
        """Make these runs pending again."""
        with self.store.transaction(write=True):
            for number in numbers:
                self.store.journal.delete_plan(_given_up_key(number))
            self.store.retract(self.inputs[numbers])


def _given_up_key(number: int) -> str:
    return f"campaign gave up {number}"
