"""A campaign's runs in its store: those asked for, those told, and those given up."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_gphmc.common.hashes import digest
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluations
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
    chains : dict
        For a round of the members' chains, what each run is for. Otherwise it is empty.
    """

    inputs: Array
    positions: Array
    roles: Array
    results: str
    outcome: dict[str, Any]
    walkers: Plan
    is_labelled: bool
    chains: Plan

    @classmethod
    def of(cls, plan: Plan, inputs: Array) -> "AskedBatch":
        """Return the batch that a store's `plan` records, with its flattened `inputs`."""
        if "is_typical" in plan:  # as in a store of version 2
            roles = np.where(plan["is_typical"], Role.TYPICAL, Role.TAIL)
            plan = plan | {"roles": roles, "results": str(plan["n_known"]), "outcome": {}}
        positions, roles = np.asarray(plan["positions"]), np.array(plan["roles"])
        optional = plan.get("walkers", {}), plan.get("is_labelled", False), plan.get("chains", {})
        inputs = inputs.reshape(len(roles), -1)
        return cls(inputs, positions, roles, plan["results"], plan["outcome"], *optional)

    @property
    def is_sampling(self) -> bool:
        """Return whether the runs are for draws, and not to learn from."""
        return bool(self.walkers or self.chains)

    def is_of(self, factorisation: Factorisation) -> Array:
        """Return a mask of the runs whose positions give their inputs in this model too."""
        if self.positions.shape[1] != factorisation.layout.size:
            return np.zeros(len(self.inputs), bool)
        inputs = factorisation.before(self.positions)[0]
        return is_within(inputs, self.inputs, 1e-5 * np.abs(self.inputs))


def batch_key(number: int) -> str:
    return f"campaign {number}"


def batches_in(store: Store, first: int = 0) -> Iterator[AskedBatch]:
    """Yield the batches that were asked for, oldest first, from the one with the index `first`."""
    for key in map(batch_key, count(first)):
        if not (plan := store.journal.plan(key)) or (inputs := store.journal.inputs(key)) is None:
            return
        yield AskedBatch.of(plan, inputs)


class AskedRuns:
    """A snapshot of the runs that a campaign has asked for, and of the results that were told.

    Runs are numbered from 0, in the order in which they were asked for.
    """

    def __init__(self, store: Store, batches: list[AskedBatch], told: dict[bytes, Run]) -> None:
        self.store = store
        self.batches = batches
        self.told = told
        self.inputs = [row for batch in batches for row in batch.inputs]
        self.rounds = np.repeat(np.arange(len(batches)), [len(b.inputs) for b in batches])
        self.is_told = np.array([row.tobytes() in told for row in self.inputs], bool)
        self.is_exact = np.array([bool(b.walkers) for b in batches], bool)[self.rounds]

    @classmethod
    def read(cls, store: Store, known: Sequence[AskedBatch] = ()) -> "AskedRuns":
        """Return the store's runs as they are now. Batches never change, so some may be `known`."""
        with store.transaction():
            batches = [*known, *batches_in(store, len(known))]
            return cls(store, batches, {run.inputs.tobytes(): run for run in store.all()})

    def without_trailing_exact(self) -> "AskedRuns":
        """Return a snapshot without the exact batches that came last, which are not learnt."""
        if not self.is_exact[-1:].any():
            return self
        batches, told = self.batches.copy(), self.told.copy()
        while batches and batches[-1].walkers:
            for row in batches.pop().inputs:
                told.pop(row.tobytes(), None)
        return AskedRuns(self.store, batches, told)

    def inputs_of(self, numbers: Iterable[int]) -> Array:
        """Return the inputs (B, d) of the runs with these `numbers`."""
        return np.array([self.inputs[n] for n in numbers]).reshape(-1, self.store.n_inputs)

    def numbers_of(self, index: int) -> range:
        """Return the numbers of the runs in the batch with this `index`."""
        return range(*self.rounds.searchsorted([index, index + 1]))

    @property
    def summary(self) -> str:
        n_pending = len(self.pending)
        return f"Round {len(self.batches)}: {len(self.told)} runs told, {n_pending} pending."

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

    def logp(self, evaluations: Evaluations) -> dict[int, float]:
        """Return the log density of each run that is among the `evaluations`, by its number."""
        known = {each.position.tobytes(): each.logp for each in evaluations}
        keys = (row.tobytes() for batch in self.batches for row in batch.positions)
        return {number: known[key] for number, key in enumerate(keys) if key in known}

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
        lost = (
            Run(x, None, (), None, "given up", 0.0, GIVEN, True)
            for x in compress(self.inputs, is_lost)
        )
        return Runs([*self.told.values(), *lost])

    @cached_property
    def results_name(self) -> str:
        """Return a hash that changes whenever the `results` do."""
        runs = self.results
        return digest(*(run.inputs for run in runs), *(run.failure or run.outputs for run in runs))

    def progress(self, logp: Mapping[int, float], now: Mapping[str, Any]) -> pd.DataFrame:
        """Return a row for each round, given the runs' `logp` and the last round's outcome."""
        runs = pd.DataFrame(
            {
                "asked": np.ones(len(self.inputs), int),
                "told": self.is_told,
                "failed": self.is_failed,
                "given_up": self.is_given_up,
                "best_logp": [logp.get(number, -np.inf) for number in range(len(self.inputs))],
            },
            index=pd.Index(self.rounds + 1, name="round"),
        )
        rounds = runs.groupby("round").agg(dict.fromkeys(runs, "sum") | {"best_logp": "max"})
        rows = [*(batch.outcome for batch in self.batches), now][1:]
        columns = dict.fromkeys(["error", "verdict", *(name for row in rows for name in row)])
        outcomes = pd.DataFrame(rows, rounds.index, [*columns])
        is_exact = [bool(batch.walkers) for batch in self.batches]
        outcomes.loc[is_exact, ["error", "verdict"]] = np.nan, "exact"
        return rounds.assign(best_logp=rounds["best_logp"].cummax()).join(outcomes)

    def record(self, batch: AskedBatch) -> bool:
        """Record `batch` in the store, and return whether that succeeded.

        It fails if another process has just recorded a batch, and so taken these run numbers.
        """
        key = batch_key(len(self.batches))
        plan = batch._asdict() | {"asker": uuid.uuid4().hex}
        del plan["inputs"]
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
            self.store.retract(self.inputs_of(numbers))


def _given_up_key(number: int) -> str:
    return f"campaign gave up {number}"
