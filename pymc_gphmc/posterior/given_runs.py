"""A user's table as the runs of a model's simulator."""

from typing import Any

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.true_density import reviewed
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.run import GIVEN, Run, Runs
from pymc_gphmc.runs.tables.table import Table


def names_in(source: Any) -> Names:
    """What a table tells of its simulator's results: only a store's dataset knows their number."""
    return Names(outputs=[""] * getattr(source, "attrs", {}).get("results", 0))


def runs_in(table: Table, inputs: Any) -> Runs:
    pairs = zip(inputs, table.outputs, strict=True)
    return Runs(Run(x, z, table.shapes, None, None, 0.0, GIVEN, replayed=True) for x, z in pairs)


def given_runs(factorisation: Factorisation, table: Table, inputs: Array) -> Runs:
    """Runs whose outputs leave the log-likelihood undefined have failed, as calls would have."""
    runs = runs_in(table, inputs)
    return Runs(reviewed(factorisation, factorisation.initial, run) for run in runs)


def distinct_runs(factorisation: Factorisation, table: Table) -> Runs:
    """One run for each input, with the most central last: that is the one to check."""
    assert table.inputs is not None
    runs = given_runs(factorisation, table, table.inputs)
    rows = np.unique(table.inputs, axis=0, return_index=True)[1]
    ranks = np.argsort(np.argsort(table.inputs[rows], axis=0), axis=0) - len(rows) / 2
    return runs.take(rows[np.argsort(-np.sum(ranks**2, axis=1), kind="stable")])
