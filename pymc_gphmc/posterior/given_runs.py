"""Turn a user's table into runs of a model's simulator."""

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.true_density import mark_if_failed
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.runs.tables.table import RunTable, runs_in


def given_runs(factorisation: Factorisation, table: RunTable, inputs: Array) -> Runs:
    """Return the table's runs at these `inputs`.

    A run whose outputs leave the log-likelihood undefined is marked as failed, as a call would be.
    """
    runs = runs_in(table, inputs)
    return Runs(mark_if_failed(factorisation, factorisation.initial, run) for run in runs)


def distinct_runs(factorisation: Factorisation, table: RunTable) -> Runs:
    """Return one run for each distinct row of inputs, ending with the most central.

    The last run is the one that is checked against the simulator.
    """
    assert table.inputs is not None
    runs = given_runs(factorisation, table, table.inputs)
    rows = np.unique(table.inputs, axis=0, return_index=True)[1]
    ranks = np.argsort(np.argsort(table.inputs[rows], axis=0), axis=0) - len(rows) / 2
    return runs.take(rows[np.argsort(-np.sum(ranks**2, axis=1), kind="stable")])
