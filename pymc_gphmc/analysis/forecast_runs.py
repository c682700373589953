"""Choose the draws at which a forecast calls the simulator, and match results with them."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.space_filling import Levels, nearest, space_filling
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.model.digests import LEAST_RUN_NUMBER, run_numbers
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.runs.tables.asked import is_within, match_asked_inputs
from pymc_gphmc.runs.tables.table import read_table, runs_in

_EXTREME_EVERY = 4  # One call in this many goes to the draw that is furthest from all earlier runs.


class AskedDraws:
    """The distinct `inputs` (n, d) of a trace's draws, from which a forecast's calls are chosen.

    The inputs are sorted by their run `numbers`, which are hashes of them. The calls therefore
    follow one fixed sequence, whatever the seed and the order of the trace, and a later process can
    tell which were asked for. With too many inputs to emulate, the sequence `is_random` instead,
    so that any first part of it is a fair sample of the draws.
    """

    def __init__(self, simulator: GraphSimulator, draws: Array, levels: Levels) -> None:
        numbers = run_numbers(draws, simulator.data_key)
        self.numbers, rows, self._rows_of_draws = np.unique(numbers, True, True)
        self.is_random = simulator.n_inputs > MAX_DENSE
        self._shuffled = np.random.default_rng(0).permutation(len(draws))
        self.simulator = simulator
        self.inputs = draws[rows]
        self.levels = levels

    def next(self, n: int, known: Runs) -> Array:
        """Return the first `n` rows of the sequence that are not among the `known` runs."""
        done = self._rows(known)
        rows = self._sequence(n + len(done))
        return rows[~np.isin(rows, done)][:n]

    def missing(self, known: Runs) -> Array:
        """Return the run numbers of the gaps that the `known` runs leave in the sequence.

        None are returned if the runs match the sequence no better than they would by chance.
        """
        done = self._rows(known)
        rows = self._sequence(len(done))
        has_run = np.isin(rows, done)
        is_chance = has_run.sum() <= max(2, len(done) * np.sqrt(len(done) / len(self.inputs)))
        return self.numbers[rows[~has_run & (self.is_random or not is_chance)]]

    def answered(self, runs: Runs) -> tuple[Array, Array]:
        """Return the random sequence's draws as far as `runs` reach, and each one's row in those.

        A point at which a chain stayed counts as often as the sequence has met it by then.
        """
        rows, is_match = self._nearest(runs)
        run_at = pd.Series(np.flatnonzero(is_match), rows[is_match]).groupby(level=0).first()
        met = pd.Series(self._rows_of_draws[self._shuffled])
        is_new = ~met.duplicated()
        last = np.flatnonzero(is_new & met.isin(run_at.index)).max(initial=-1)
        end = np.flatnonzero(is_new & (met.index > last)).min(initial=len(met))
        draws = np.sort(self._shuffled[:end][met[:end].isin(run_at.index)])
        return draws, run_at[self._rows_of_draws[draws]].to_numpy()

    def read(self, source: Any) -> Runs:
        """Return the runs in a table. A run whose number matches no draw must have its inputs."""
        simulator = self.simulator
        table = read_table(source, simulator.names, simulator.declared_shapes(), may_number=True)
        if table.numbers is None:
            return runs_in(table, table.inputs)
        is_known = np.isin(table.numbers, self.numbers)
        for place in compress(table.places, ~is_known & (table.inputs is None)):
            raise ValueError(
                f"In {place}: this run was not asked of this trace under these conditions. If "
                "only the trace differs, give the results with the columns of their inputs."
            )
        foreign = np.flatnonzero(~is_known & (table.numbers >= LEAST_RUN_NUMBER))
        if len(foreign) and len(self._rows(runs_in(table, table.inputs).take(foreign))):
            warn(
                "These runs are at draws of this trace, but their numbers were asked for under "
                "other conditions, so the forecast may be of those. If the runs are of the present "
                "conditions, leave out their numbers."
            )
        rows = np.where(is_known, self.numbers.searchsorted(table.numbers), np.nan)
        return runs_in(table, match_asked_inputs(table._replace(numbers=rows), self.inputs))

    def _sequence(self, n: int) -> Array:
        """Return the rows of `inputs` for the first `n` calls, in their fixed order."""
        if self.is_random:
            return pd.unique(self._rows_of_draws[self._shuffled])[:n]
        draws = self.inputs
        return space_filling(draws, draws[:0], n, self.levels, extreme_every=_EXTREME_EVERY)

    def _rows(self, runs: Runs) -> Array:
        """Return the rows of `inputs` at which `runs` were made, allowing for rounded digits."""
        if not runs:
            return np.zeros(0, int)
        rows, is_match = self._nearest(runs)
        return np.unique(rows[is_match])

    def _nearest(self, runs: Runs) -> tuple[Array, Array]:
        """Return the row of `inputs` that is nearest to each run, and whether the run is there."""
        rows = nearest(runs.inputs, self.inputs, self.levels)
        return rows, is_within(self.inputs[rows], runs.inputs, 1.01 * rounding(runs.inputs))
