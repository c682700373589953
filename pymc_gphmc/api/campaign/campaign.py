"""Exploration by batches, whose runs are made by the campaign itself or by its user."""

import html
import math
import zlib
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gphmc.api.campaign.asked_runs import AskedRuns, batch_key, batches_in
from pymc_gphmc.api.campaign.chain_status import ChainStatus
from pymc_gphmc.api.campaign.exact_batches import check_told, exact_trace
from pymc_gphmc.api.campaign.members import approximate_trace, members_of
from pymc_gphmc.api.campaign.rounds import Rounds
from pymc_gphmc.api.campaign.running import CampaignRun
from pymc_gphmc.api.campaign.selection import RecentTables
from pymc_gphmc.api.campaign.set_up import checked_evaluator
from pymc_gphmc.api.campaign.status import NEXT_STEPS, CampaignStatus
from pymc_gphmc.api.campaign.telling import Teller, told_shapes
from pymc_gphmc.api.driver import drive
from pymc_gphmc.api.explore import check_size
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.arguments import MAX_AUDIT, MAX_STARTS, count, independent_rng
from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array, FilePath, Seed
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.starts import point_or_trace
from pymc_gphmc.posterior.true_density import TrueDensity
from pymc_gphmc.queues.scheduler import Scheduler
from pymc_gphmc.runs.names import Names, fits
from pymc_gphmc.runs.store.schema import CHANGED
from pymc_gphmc.runs.store.store import Store, stored_names
from pymc_gphmc.runs.tables.asked import asked_frame
from pymc_gphmc.runs.tables.table import NUMBER, SEED

_LEAST_BATCH = 50  # runs in a round on workers, by default
_QUEUE_BATCH = 100  # and on a queue


class Campaign:
    """An exploration in a few wide rounds: `run` it, or `ask` for runs and `tell` their results.

    All of a campaign's state is in its store, so each step can be made by another process, days
    later. As soon as the runs show that the model cannot fit its data, `ask` and `done` warn of it.

    Parameters
    ----------
    model : pymc.Model, optional
        By default the model of the enclosing ``with`` block.
    store : path
        A SQLite file, which is made if it does not exist.
    initvals, starts : optional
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
        starts: int | None = None,
        rng: Seed = None,
    ) -> None:
        starts = count("starts", starts, most=MAX_STARTS)
        seed = int(independent_rng(rng).integers(2**62))
        self._options = pm.modelcontext(model), initvals, starts, seed
        self._open(store)

    def _open(self, store: FilePath) -> None:
        """Open the `store` for the model as it is now."""
        model, initvals, starts, seed = self._options
        earlier = stored_names(store) or Names()
        point, trace = point_or_trace(initvals)
        self._factorisation = Factorisation(model, None, point, earlier, as_called=True)
        check_size(self._factorisation, None)
        simulator = self._factorisation.compile().simulator
        self._store = Store(store, simulator.name, simulator.n_inputs, simulator.data_key)
        self._check_simulator(earlier)
        self._store.adopt(simulator.names)
        self._teller = Teller(self._store, self._factorisation)
        self._recent = RecentTables(simulator.names.unused_name(NUMBER))
        self._opened = Rounds(self._store, self._factorisation, seed, starts, point, trace)

    @property
    def _rounds(self) -> Rounds:
        """Return the campaign's rounds, after opening it again if its model has changed."""
        if self._factorisation.is_stale():
            warn(
                "pm.set_data or a new variable has changed the model, so the campaign goes on for "
                "the changed one. Its runs are kept, and it is as before if you change it back."
            )
            self._open(self._store.path)
        return self._opened

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self._summary())}</p>{self.progress.to_html()}"

    @property
    def pending(self) -> pd.DataFrame:
        """Return the runs that were asked for, and have been neither told nor given up.

        The table has the columns that the last `ask` gave.
        """
        asked = self._rounds.asked()
        return self._table(asked, asked.pending)

    @property
    def failed(self) -> pd.DataFrame:
        """Return the runs that failed, with the columns of `pending`. `retry` takes this table."""
        asked = self._rounds.asked()
        return self._table(asked, np.flatnonzero(asked.is_failed))

    @property
    def progress(self) -> pd.DataFrame:
        """Return a table of the campaign's progress, with a row for each round.

        A round's runs are counted as `asked`, `told`, `failed` (among those told) and `given_up`.
        `best_logp` is the highest log density so far, `error` is the surrogate error on the round's
        runs in nats, and `verdict` gives the campaign's status after the round in one word. Once
        the members have chains, `r_hat` is their nested R-hat, and `rounds_left` is about how many
        more rounds they need.
        """
        asked = self._rounds.asked()
        status = self._rounds.status(asked)
        if isinstance(status, CampaignStatus) and status.is_waiting:  # A verdict can take an audit.
            return asked.progress(status.logp, {"error": status.error, "verdict": "waiting"})
        return asked.progress(status.logp, status.outcome)

    @property
    def done(self) -> bool:
        """Return whether the campaign has draws whose report is `ok`.

        They are those of `surrogate()` if that passes its audit, and else those of `sample()`, once
        the members' chains have converged. A warning says if the fit has stalled, or if it is good
        but something else speaks against the draws.
        """
        status = self._rounds.status()
        if status.verdict in ("blocked", "stalled"):
            warn(status.summary)
        self._rounds.warn_of_misfits(status)
        return status.verdict == "done"

    def run(
        self,
        *,
        batch: int | None = None,
        max_runs: int | None = None,
        exact: int = 0,
        workers: int | None = None,
        executor: Executor | None = None,
        queue: Scheduler | None = None,
        progressbar: bool = True,
    ) -> Self:
        """Make the runs, round by round, until the campaign is done, is blocked or has spent them.

        Each run is stored as it ends. If this is killed at any moment, the same call goes on from
        there, and takes up any jobs that are still on the queue. Returns the campaign.

        Parameters
        ----------
        batch : int, optional
            The runs in a round. By default 100 on a queue, and otherwise 50 or the next multiple
            of the workers.
        max_runs : int, optional
            The most runs to make, counting those of earlier calls but no `exact` ones. Without it,
            a campaign stops when it has stalled, or after 10,000 to learn from or 50,000 in all.
        exact : int
            How many exact runs the campaign should have in all, for `sample`. Those that it lacks
            are made once it is done. If its members have chains, those go on to this many draws.
        workers, executor : optional
            As for `explore`. By default one run is made at a time.
        queue : Slurm, optional
            Makes each run as a job on a cluster.
        progressbar : bool
            Whether to show the rounds and the runs as they are made.
        """
        batch = count("batch", batch, most=MAX_AUDIT)
        max_runs = count("max_runs", max_runs)
        exact = count("exact", exact or 0, least=0, most=MAX_AUDIT)
        simulator = self._rounds.called.simulator
        with (
            self._store.driven(),
            checked_evaluator(simulator, self._store, workers, executor, queue) as evaluator,
        ):
            width = evaluator.n_parallel
            usual = _QUEUE_BATCH if queue else width * math.ceil(_LEAST_BATCH / width)
            study = CampaignRun(self._rounds, evaluator, batch or usual, max_runs, exact)
            with closing(study):
                drive(study, progressbar=progressbar)
        status = self._rounds.status()
        self._rounds.warn_of_misfits(status)
        if status.verdict != "done":
            consequence = ", and so made no exact runs" * bool(exact)
            warn(f"The campaign stopped before it was done{consequence}. {status.summary}")
        return self

    def ask(self, n: int, *, exact: bool = False, labels: bool = False) -> pd.DataFrame:
        """Return a table of `n` new runs, with their numbers in "run" and a column for each input.

        A stochastic simulator's runs also get a column "seed", for its random numbers. Runs that
        are `exact` each give a draw to `sample`, and leave the surrogate as it is. With `labels`,
        the columns have the model's coords, as in `k[sand]`, in place of positions, as in `k[0]`.
        """
        numbers, inputs = self._rounds.ask(
            count("n", n, most=MAX_AUDIT), exact=exact, labels=labels
        )
        return self._frame(numbers, inputs, labels)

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
        asked = self._rounds.asked()
        asked.give_up(
            self._recent.numbers(asked.pending if runs is None else runs, len(asked.inputs))
        )

    def retry(self, runs: Any) -> None:
        """Retract whatever was told of these runs, and make them `pending` again.

        Give the runs as for `give_up`. The store keeps what was retracted.
        """
        asked = self._rounds.asked()
        asked.retry(self._recent.numbers(runs, len(asked.inputs)))

    def surrogate(self) -> Surrogate:
        """Return a surrogate that is fitted to the runs so far.

        Its `last_audit` compares the latest runs with what was predicted before they were learnt.
        """
        status = self._rounds.status()
        exploration = status.finalised
        factorisation = exploration.factorisation
        true_density = TrueDensity(factorisation, Evaluator(factorisation.simulator))
        surrogate = Surrogate(exploration, true_density, is_verified=False)
        surrogate.last_audit = status.audit
        if isinstance(status, ChainStatus) and status.check.has_passed:
            surrogate.real_draws = status.draws(status.kept).positions
        return surrogate

    def sample(self, *, chains: int = 4, random_seed: Seed = None) -> Any:
        """Return draws that are real runs: the members', or one for each that was asked as `exact`.

        The result is a trace like that of `pymc.sample`, with the draws shared among `chains`.
        Every exact run must have been told. The members' draws are approximate, and a warning says
        so, until the campaign is `done`.
        """
        chains = count("chains", chains)
        rng = np.random.default_rng(random_seed)
        asked = self._rounds.asked()
        status = self._rounds.status(asked)
        if isinstance(status, ChainStatus):
            trace = status.trace(chains, rng)
        elif not asked.exact_batches and (status.state.is_field or status.verdict == "sampling"):
            members = members_of(status.state, asked, rng)
            why = "Go on with run() or ask(), until the campaign is done."
            if status.verdict not in ("searching", "learning", "sampling"):
                why = NEXT_STEPS[status.verdict]
            trace = approximate_trace(self._factorisation, members, chains, why)
        else:
            check_told(asked)
            return exact_trace(self._factorisation, status.finalised, asked, chains, rng)
        if verdict := trace.posterior.attrs["members_verdict"]:
            warn(verdict)
        return trace

    def _summary(self) -> str:
        asked = self._rounds.asked()
        text = f"Campaign in {self._store.path.name}. {self._rounds.status().summary}"
        if n_exact := sum(len(batch.inputs) for batch in asked.exact_batches):
            text += f" Of {n_exact} exact runs, sample() waits for {len(asked.missing_exact)}."
        return text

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

    def _table(self, asked: AskedRuns, numbers: Array) -> pd.DataFrame:
        labels = any(batch.is_labelled for batch in asked.batches[-1:])
        return self._frame(numbers, asked.inputs_of(numbers), labels)

    def _frame(self, numbers: Array, inputs: Array, labels: bool) -> pd.DataFrame:
        """Return the table of these runs for the user, and remember it for later masks."""
        simulator = self._factorisation.simulator
        frame = asked_frame(numbers, inputs, simulator.names, labels=labels)
        if simulator.is_stochastic:
            seeds = [zlib.crc32(row.tobytes()) // 2 for row in inputs]
            frame[simulator.names.unused_name(SEED)] = np.array(seeds, int)
        self._recent.add(frame, numbers)
        return frame
