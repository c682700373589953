"""Exploration by batches, for a simulator that Python never calls."""

import html
import zlib
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gphmc.api.campaign.asked_runs import AskedBatch, AskedRuns, batch_key, batches_in
from pymc_gphmc.api.campaign.exact_batches import check_told, exact_trace, walkers_for
from pymc_gphmc.api.campaign.selection import RecentTables
from pymc_gphmc.api.campaign.status import CampaignStatus
from pymc_gphmc.api.campaign.telling import Teller, told_shapes
from pymc_gphmc.api.explore import check_size
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.arguments import MAX_AUDIT, count, independent_rng
from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array, FilePath, Seed
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.starts import point_or_trace
from pymc_gphmc.posterior.true_density import TrueDensity
from pymc_gphmc.runs.names import Names, fits
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.runs.store.schema import CHANGED
from pymc_gphmc.runs.store.store import Store, stored_names
from pymc_gphmc.runs.tables.asked import asked_frame
from pymc_gphmc.runs.tables.table import NUMBER, SEED
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Role


class Campaign:
    """An exploration in which you run the simulator: ask where to run it, and tell the results.

    All of a campaign's state is in its store, so each step can be made by another process, days
    later. As soon as the runs show that the model cannot fit its data, `ask` and `done` warn of it.

    Parameters
    ----------
    model : pymc.Model, optional
        By default the model of the enclosing ``with`` block.
    store : path
        A SQLite file, which is made if it does not exist.
    initvals : dict or trace, optional
        As for `explore`.
    rng : int or numpy.random.Generator, optional
        The default is a fixed seed.
    """

    def __init__(
        self,
        model: pm.Model | None = None,
        *,
        store: FilePath,
        initvals: Any = None,
        rng: Seed = None,
    ) -> None:
        earlier = stored_names(store) or Names()
        self._point, self._trace = point_or_trace(initvals)
        model = pm.modelcontext(model)
        self._factorisation = Factorisation(model, None, self._point, earlier, as_called=True)
        check_size(self._factorisation, None)
        simulator = self._factorisation.compile().simulator
        self._store = Store(store, simulator.name, simulator.n_inputs, simulator.data_key)
        self._check_simulator(earlier)
        self._store.adopt(simulator.names)
        self._teller = Teller(self._store, self._factorisation)
        self._recent = RecentTables(simulator.names.unused_name(NUMBER))
        self._seed = int(independent_rng(rng).integers(2**62))
        self._last_status: CampaignStatus | None = None
        self._reported_misfits: set[str] = set()

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self._summary())}</p>{self.progress.to_html()}"

    @property
    def pending(self) -> pd.DataFrame:
        """Return the runs that were asked for, and have been neither told nor given up.

        The table has the columns that the last `ask` gave.
        """
        asked = self._asked()
        labels = any(batch.is_labelled for batch in asked.batches[-1:])
        return self._frame(asked.pending, asked.inputs[asked.pending], labels)

    @property
    def progress(self) -> pd.DataFrame:
        """Return a table of the campaign's progress, with a row for each round.

        A round's runs are counted as `asked`, `told`, `failed` (among those told) and `given_up`.
        `best_logp` is the highest log density so far, `error` is the surrogate error on the round's
        runs in nats, and `verdict` gives the campaign's status after the round in one word.
        """
        return self._status().progress(self._asked())

    @property
    def done(self) -> bool:
        """Return whether the draws of `surrogate()` pass their audit, and their report is `ok`.

        A warning says if the fit has stalled, or if it is good but something else speaks against
        the draws.
        """
        status = self._status()
        if status.verdict in ("blocked", "stalled"):
            warn(status.summary)
        self._warn_of_misfits(status)
        return status.verdict == "done"

    def ask(self, n: int, *, exact: bool = False, labels: bool = False) -> pd.DataFrame:
        """Return a table of `n` new runs, with their numbers in "run" and a column for each input.

        A stochastic simulator's runs also get a column "seed", for its random numbers. Runs that
        are `exact` each give a draw to `sample`, and leave the surrogate as it is. With `labels`,
        the columns have the model's coords, as in `k[sand]`, in place of positions, as in `k[0]`.
        """
        n = count("n", n, most=MAX_AUDIT)
        while True:
            asked = self._asked()
            status = self._status(omits_trailing_exact=exact)
            self._warn_of_misfits(status)
            rng = np.random.default_rng([self._seed, len(asked.batches)])
            walkers: Plan = {}
            if exact:
                positions, walkers = walkers_for(status.finalised, asked, n, rng)
                roles = np.full(n, Role.TAIL)
                if status.verdict != "done":
                    warn(status.early_exact_warning)
            else:
                positions, roles = status.next_batch(n, rng)
            inputs = self._factorisation.before(positions)[0]
            outcome = {"error": status.error, "verdict": status.verdict}
            results = status.asked.results_name
            if asked.record(
                AskedBatch(inputs, positions, roles, results, outcome, walkers, labels)
            ):
                return self._frame(len(asked.inputs) + np.arange(len(inputs)), inputs, labels)

    def tell(self, runs: Any) -> None:
        """Store the results of runs, given in any form that `explore` takes as `runs`.

        If any row is refused, none is stored. A row is matched by its run number or by its inputs.
        Empty or NaN outputs are a failure, which a later result replaces.
        """
        table = self._teller.tell(runs)
        unknown = np.full(len(table.outputs), np.nan)
        self._recent.add(runs, unknown if table.numbers is None else table.numbers)

    def give_up(self, runs: Any = None) -> None:
        """Stop waiting for these runs, by default all that are pending. They can still be told.

        Give run numbers, rows of a table, or a mask of a table that was asked for or told. If the
        runs that were given up gather in one part of the posterior, the campaign is not `done`.
        """
        asked = self._asked()
        asked.give_up(
            self._recent.numbers(asked.pending if runs is None else runs, len(asked.inputs))
        )

    def retry(self, runs: Any) -> None:
        """Retract whatever was told of these runs, and make them `pending` again.

        Give the runs as for `give_up`. The store keeps what was retracted.
        """
        asked = self._asked()
        asked.retry(self._recent.numbers(runs, len(asked.inputs)))

    def surrogate(self) -> Surrogate:
        """Return a surrogate that is fitted to the runs so far.

        Its `last_audit` compares the latest runs with what was predicted before they were learnt.
        """
        status = self._status()
        exploration = status.finalised
        factorisation = exploration.factorisation
        true_density = TrueDensity(factorisation, Evaluator(factorisation.simulator))
        surrogate = Surrogate(exploration, true_density, is_verified=False)
        surrogate.last_audit = status.audit
        return surrogate

    def sample(self, *, chains: int = 4, random_seed: Seed = None) -> Any:
        """Return exact draws, one for each run that was asked for with `exact`.

        The result is a trace like that of `pymc.sample`, with the draws shared among `chains`.
        Every such run must have been told.
        """
        chains = count("chains", chains)
        rng = np.random.default_rng(random_seed)
        asked = self._asked()
        check_told(asked)
        return exact_trace(self._factorisation, self._status().finalised, asked, chains, rng)

    @cached_property
    def _prior(self) -> Prior:
        """Return the prior of the model as it is learnt: by its log-likelihood, if stochastic."""
        learnt = self._factorisation
        if learnt.simulator.is_stochastic:
            learnt = Factorisation(learnt.model, initvals=self._point).compile()
        return Prior.of(learnt, np.random.default_rng(self._seed), self._trace)

    def _warn_of_misfits(self, status: CampaignStatus) -> None:
        """Warn of each misfit, once for each series of data."""
        for misfit in status.misfits:
            if misfit.name not in self._reported_misfits:
                self._reported_misfits.add(misfit.name)
                warn(misfit)

    def _summary(self) -> str:
        asked = self._asked()
        text = f"Campaign in {self._store.path.name}. {self._status().summary}"
        if n_exact := sum(len(batch.inputs) for batch in asked.exact_batches):
            text += f" Of {n_exact} exact runs, sample() waits for {len(asked.missing_exact)}."
        return text

    def _status(self, *, omits_trailing_exact: bool = True) -> CampaignStatus:
        """Return the current status, which is reused for as long as the store is unchanged."""
        asked = AskedRuns(
            self._store,
            self._factorisation.simulator.n_inputs,
            omits_trailing_exact=omits_trailing_exact,
        )
        status = CampaignStatus(asked, self._factorisation, self._prior, self._seed)
        if self._last_status is None or self._last_status.name != status.name:
            self._last_status = status
        return self._last_status

    def _check_simulator(self, earlier: Names) -> None:
        """Refuse a store whose names or shapes are another simulator's, since no call can tell."""
        simulator = self._factorisation.simulator
        names = simulator.names
        shapes = simulator.declared_shapes()
        told = told_shapes(self._store)
        is_used = self._store.latest(1) or self._store.journal.plan(batch_key(0))
        coords = self._store.journal.coords()
        coords = coords if told else replace(coords, output_coords={})
        if earlier.inputs and earlier.inputs != names.inputs:
            change = (
                f"the inputs {earlier.input_labels[:20]}, not {names.by_position.input_labels[:20]}"
            )
        elif not earlier.inputs and self._is_reordered():
            change = "its arguments in another order. Open it once as they were first written"
        elif told and earlier.has_named_outputs and earlier.outputs != names.outputs:
            change = f"the results {earlier.outputs}, not {names.outputs}"
        elif told and not (len(told) == len(shapes) and all(map(fits, told, shapes))):
            change = f"results of the shapes {told}, not {shapes}"
        elif is_used and (relabelling := names.relabelling(coords)):
            raise StoreError(
                f"The store {self._store.path} has other coords: {relabelling}. The file was left "
                "as it is. Restore the coords or, if they are only in another order, give store= "
                "a new path and tell that campaign read_store of the old one, which goes by label."
            )
        else:
            return
        raise StoreError(
            f"The store {self._store.path} belongs to another simulator, with {change}. {CHANGED}"
        )

    def _is_reordered(self) -> bool:
        """Return whether the first batch holds the model's inputs in another order, by value."""
        batch = next(batches_in(self._store), None)
        if batch is None or batch.positions.shape[1] != self._factorisation.layout.size:
            return False
        inputs = self._factorisation.before(batch.positions)[0]
        is_permuted = np.allclose(np.sort(inputs), np.sort(batch.inputs), atol=0)
        return is_permuted and not np.allclose(inputs, batch.inputs, atol=0)

    def _asked(self) -> AskedRuns:
        return AskedRuns(self._store, self._factorisation.simulator.n_inputs)

    def _frame(self, numbers: Array, inputs: Array, labels: bool) -> pd.DataFrame:
        """Return the table of these runs for the user, and remember it for later masks."""
        simulator = self._factorisation.simulator
        frame = asked_frame(numbers, inputs, simulator.names, labels=labels)
        if simulator.is_stochastic:
            seeds = [zlib.crc32(row.tobytes()) // 2 for row in inputs]
            frame[simulator.names.unused_name(SEED)] = np.array(seeds, int)
        self._recent.add(frame, numbers)
        return frame
