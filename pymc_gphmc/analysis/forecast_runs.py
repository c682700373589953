"""The draws at which a forecast runs the simulator. They are known by their inputs alone."""

from itertools import compress
from typing import Any

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.space_filling import Levels, nearest, space_filling
from pymc_gphmc.model.digests import run_numbers
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.runs.tables.asked import matched
from pymc_gphmc.runs.tables.table import read_table, runs_in

_EXTREME_EVERY = 4


class AskedDraws:
    """The distinct `inputs` (n, d) of a trace's draws, in the order of their `numbers`.

    The draws to run form one sequence, whatever the seed and the order of the trace. So a later
    process can tell which were asked for.
    """

    def __init__(self, simulator: GraphSimulator, draws: Array, levels: Levels) -> None:
        self.numbers, rows = np.unique(run_numbers(draws, simulator.data_key), return_index=True)
        self.simulator, self.inputs, self.levels = simulator, draws[rows], levels

    def next(self, n: int, known: Runs) -> Array:
        """The first `n` rows of the sequence that are not among the `known` runs."""
        told = self._rows(known)
        rows = self._sequence(n + len(told))
        return rows[~np.isin(rows, told)][:n]

    def missing(self, known: Runs) -> Array:
        """The numbers of the gaps in the sequence, if the `known` runs follow it at all."""
        told = self._rows(known)
        rows = self._sequence(len(told))
        is_told = np.isin(rows, told)
        is_chance = is_told.sum() <= max(2, len(told) * np.sqrt(len(told) / len(self.inputs)))
        return self.numbers[rows[~is_told & ~is_chance]]

    def read(self, source: Any) -> Runs:
        """A table's runs. One with the number of no draw must come with its inputs."""
        simulator = self.simulator
        table = read_table(source, simulator.names, simulator.declared_shapes(), may_number=True)
        if table.numbers is None:
            return runs_in(table, table.inputs)
        is_known = np.isin(table.numbers, self.numbers)
        for place in compress(table.places, ~is_known & (table.inputs is None)):
            raise ValueError(
                f"In {place}: this run was not asked of this trace under these conditions. Give "
                "the results with the columns of their inputs, and they serve for any trace."
            )
        rows = np.where(is_known, self.numbers.searchsorted(table.numbers), np.nan)
        return runs_in(table, matched(table._replace(numbers=rows), self.inputs))

    def _sequence(self, n: int) -> Array:
        draws = self.inputs
        return space_filling(draws, draws[:0], n, self.levels, extreme_every=_EXTREME_EVERY)

    def _rows(self, runs: Runs) -> Array:
        """Those of the draws at which some `runs` were made, up to the digits that were written."""
        if not runs:
            return np.zeros(0, int)
        rows = nearest(runs.inputs, self.inputs, self.levels)
        margin = 1.01 * rounding(runs.inputs) + 1e-12 * np.abs(runs.inputs)
        return np.unique(rows[np.all(np.abs(self.inputs[rows] - runs.inputs) <= margin, axis=1)])
