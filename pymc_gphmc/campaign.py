"""Exploration by batches, for a simulator that Python never calls."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gphmc._arguments import MAX_AUDIT, count, own_stream
from pymc_gphmc._types import Array, FilePath, GPHMCWarning, Seed
from pymc_gphmc.checks.audit import MIN_AUDIT, Audit, Plan, audit_batch, judge
from pymc_gphmc.design.exploration import Exploration, Search
from pymc_gphmc.design.history import History
from pymc_gphmc.design.offline import annealed, completed, located
from pymc_gphmc.design.rounds import Round
from pymc_gphmc.design.starts import N_DRAWS
from pymc_gphmc.design.tempering import Annealing
from pymc_gphmc.driver import frozen, thawed
from pymc_gphmc.exploration import check_size
from pymc_gphmc.io.asked_runs import Asked, AskedRuns, batches_in
from pymc_gphmc.io.given import given_runs
from pymc_gphmc.io.store import Store, stored_names
from pymc_gphmc.io.store_format import UNTOUCHED
from pymc_gphmc.io.tables import NUMBER, read_table
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Batch, Evaluations, ExactDensity, assumed, nudged
from pymc_gphmc.simulator.errors import StoreError
from pymc_gphmc.simulator.evaluator import Evaluator
from pymc_gphmc.simulator.names import Names, fits
from pymc_gphmc.surrogate import Surrogate


class Campaign:
    """Ask where to run a simulator, run it however you like, and tell the results.

    All its state is in the store, so each step can be made by another process, days later.

    Parameters
    ----------
    model : pymc.Model, optional
        By default the model of the enclosing ``with`` block.
    store : path
        A SQLite file, which is made if it does not exist.
    rng : int or numpy.random.Generator, optional
        The default is a fixed seed.
    """

    def __init__(self, model: pm.Model | None = None, *, store: FilePath, rng: Seed = None) -> None:
        earlier = stored_names(store) or Names()
        self._factorisation = Factorisation(pm.modelcontext(model), like=earlier)
        check_size(self._factorisation, None)
        simulator = self._factorisation.compile().simulator
        if simulator.is_stochastic:
            raise ValueError("A campaign's simulator must be deterministic.")
        self._store = Store(store, simulator.name, simulator.n_inputs, simulator.data_key)
        self._check_simulator(earlier)
        self._store.adopt(simulator.names)
        self._seed = int(own_stream(rng).integers(2**62))

    @property
    def pending(self) -> pd.DataFrame:
        """The runs that were asked for, and have been neither told nor given up."""
        asked = self._asked()
        return self._frame(asked.pending, asked.inputs[asked.pending])

    @property
    def done(self) -> bool:
        """Whether the draws of `surrogate()` pass: their `audit_passed`, and their report's `ok`.

        If the fit is good and something else speaks against them, a warning says what.
        """
        asked = self._asked()
        if (audit := self._audit(asked)) is None or not audit.is_accurate:
            return False
        exploration = self._exploration(asked)
        audit = audit.of(exploration)
        if not (audit.passed or exploration.search.is_cut_short):
            message = f"The campaign is not done, and more runs may not help. {audit.verdict}"
            warnings.warn(message, GPHMCWarning, stacklevel=2)
        return audit.passed

    def ask(self, n: int) -> pd.DataFrame:
        """`n` new runs: a column "run" with their numbers, and one for each input."""
        n = count("n", n, most=MAX_AUDIT)
        while True:
            asked = self._asked()
            rng = np.random.default_rng([self._seed, len(asked.batches)])
            positions, is_typical = self._propose(asked, n, rng)
            positions = self._factorisation.layout.rounded(nudged(positions, rng))
            inputs = self._factorisation.before(positions)[0]
            if asked.note(Asked(inputs, positions, is_typical, len(asked.told))):
                return self._frame(len(asked.inputs) + np.arange(n), inputs)

    def tell(self, runs: Any) -> None:
        """Keep results, in any form that `explore` takes as `runs`: all of them, or else none.

        A row is known by its run number or by its inputs. Empty or NaN outputs are a failure.
        """
        simulator = self._factorisation.simulator
        stored = stored_names(self._store.path) or Names()  # Another process may have told first.
        names = replace(simulator.names, columns=stored.columns)
        shapes = self._told_shapes() or simulator.declared_shapes()
        table = read_table(runs, names, shapes, may_number=True)
        asked = self._asked()
        told = list(given_runs(self._factorisation, table, asked.matched(table)))
        asked.check(told, table)
        self._store.add_all(told, table.columns)

    def give_up(self, runs: int | Iterable[int] | None = None) -> None:
        """Stop waiting for these run numbers, by default all. They can still be told later."""
        asked = self._asked()
        chosen = asked.pending if runs is None else runs
        numbers = [*chosen] if isinstance(chosen, Iterable) else [chosen]
        if unknown := [number for number in numbers if number not in range(len(asked.inputs))]:
            raise ValueError(f"Run {unknown[0]!r} was never asked for.")
        asked.give_up(map(int, numbers))

    def surrogate(self) -> Surrogate:
        """A fit to every run so far. Its `last_audit` is the last batch, as it was predicted."""
        asked = self._asked()
        exploration = self._exploration(asked)
        if audit := self._audit(asked):
            last = Round(
                len(asked.told) - len(audit.actual), audit.predicted, audit.actual, audit.is_typical
            )
            exploration = replace(exploration, rounds=[last])
        exact = ExactDensity(self._factorisation, Evaluator(self._factorisation.simulator))
        surrogate = Surrogate(exploration, exact, is_verified=False, may_call=False)
        surrogate.last_audit = audit and audit.of(exploration)
        return surrogate

    def _check_simulator(self, earlier: Names) -> None:
        """No call can tell whether the runs are this simulator's, so its names and shapes must."""
        simulator = self._factorisation.simulator
        names = simulator.names
        shapes = simulator.declared_shapes()
        told = self._told_shapes()
        if earlier.inputs and earlier.inputs != names.inputs:
            change = f"the inputs {earlier.input_labels[:20]}, not {names.input_labels[:20]}"
        elif not earlier.inputs and self._is_reordered():
            change = "its arguments in another order. Open it once as they were first written"
        elif told and earlier.has_named_outputs and earlier.outputs != names.outputs:
            change = f"the results {earlier.outputs}, not {names.outputs}"
        elif told and not (len(told) == len(shapes) and all(map(fits, told, shapes))):
            change = f"results of the shapes {told}, not {shapes}"
        else:
            return
        raise StoreError(
            f"The store {self._store.path} belongs to another simulator, with {change}. {UNTOUCHED}"
        )

    def _is_reordered(self) -> bool:
        """Whether the first batch holds the model's inputs in other columns. It needs no names."""
        batch = next(batches_in(self._store), None)
        if batch is None or batch.positions.shape[1] != self._factorisation.layout.size:
            return False
        inputs = self._factorisation.before(batch.positions)[0]
        is_permuted = np.allclose(np.sort(inputs), np.sort(batch.inputs), atol=0)
        return is_permuted and not np.allclose(inputs, batch.inputs, atol=0)

    def _told_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Those of the results so far; empty if there are none."""
        return next((run.shapes for run in self._store.latest(1)), ())

    def _exploration(self, asked: AskedRuns) -> Exploration:
        """A fit to every run so far."""
        if stored := self._stored(len(asked.told)):
            return stored
        if (history := self._history(asked)) is None:
            raise ValueError("Too few good runs have been told to fit a surrogate. Ask for more.")
        rng = np.random.default_rng([self._seed, len(asked.told)])
        annealing = annealed(history, self._factorisation.prior_draws(N_DRAWS, rng), rng)
        return self._fitted(annealing, rng)

    def _propose(self, asked: AskedRuns, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draws from the prior, from tempered walkers, or once those are cold for an audit."""
        if (history := self._history(asked)) is None:
            return self._factorisation.prior_draws(n, rng), np.zeros(n, bool)
        if (exploration := self._stored(len(asked.told))) is None:
            annealing = annealed(history, self._factorisation.prior_draws(N_DRAWS, rng), rng)
            if annealing.beta < 1:
                return annealing.hedged(n, rng), np.zeros(n, bool)
            exploration = self._fitted(annealing, rng)
        plan = audit_batch(exploration.q, n, rng)
        return plan.batch.positions, plan.is_typical

    def _fitted(self, annealing: Annealing, rng: np.random.Generator) -> Exploration:
        """It is kept if the runs were sure of it, to judge the batch that it goes on to choose."""
        history, search = annealing.history, Search(0, bool(annealing.beta < 1), False)
        q = completed(annealing, rng, is_final=False).polished(rng)
        exploration = Exploration(q, history.evaluations, [], search, history.n_calls, 0.0, False)
        if not search.is_cut_short:
            self._store.journal.keep_surrogate(self._key(history.n_calls), frozen(exploration))
        return exploration

    def _audit(self, asked: AskedRuns) -> Audit | None:
        """By the last batch of which most is told."""
        for batch in asked.batches[::-1]:
            runs = [asked.told.get(row.tobytes()) for row in batch.inputs]
            rows = np.flatnonzero([run is not None for run in runs])
            if len(rows) < max(MIN_AUDIT, len(runs) / 2):
                continue
            is_typical = batch.is_typical[rows]
            if not (is_typical.any() and (exploration := self._stored(batch.n_known))):
                return None
            answers = Evaluations(
                assumed(self._factorisation, batch.positions[i], runs[i]) for i in rows
            )
            plan = audit_batch(exploration.q, len(rows), np.random.default_rng(self._seed))
            batch_plan = Plan(Batch(answers.positions, "audit"), is_typical, *plan[2:])
            return judge(exploration, batch_plan, answers)
        return None

    def _history(self, asked: AskedRuns) -> History | None:
        """None until there are enough good runs for a linear fit."""
        factorisation, left = self._factorisation, dict(asked.told)
        history = History(factorisation, None, 1)
        for batch in asked.batches:
            is_same = np.isclose(factorisation.before(batch.positions)[0], batch.inputs).all(axis=1)
            for position, row in zip(batch.positions[is_same], batch.inputs[is_same], strict=True):
                history.add([assumed(factorisation, position, left.pop(row.tobytes(), None))])
        history.add(located(factorisation, [*left.values()], factorisation.initial))
        history.n_calls = len(asked.told)
        n_inputs = min(factorisation.simulator.n_inputs, factorisation.layout.size)
        return history if np.sum(history.evaluations.logp > -np.inf) > n_inputs + 2 else None

    def _stored(self, n_told: int) -> Exploration | None:
        file, name = self._store.journal.surrogate(self._key(n_told)), self._store.path
        return thawed(file, self._factorisation, f"A surrogate in {name}") if file else None

    def _key(self, n_told: int) -> str:
        return f"campaign {self._factorisation.key} {n_told}"

    def _asked(self) -> AskedRuns:
        return AskedRuns(self._store, self._factorisation.simulator.n_inputs)

    def _frame(self, numbers: Any, inputs: Array) -> pd.DataFrame:
        frame = pd.DataFrame(inputs, columns=self._factorisation.simulator.names.input_labels)
        frame.insert(0, NUMBER, np.array(numbers, int))
        return frame
