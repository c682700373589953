"""A user's table as the runs of a model's simulator."""

import math
from typing import Any

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.io.tables import Table, read_table
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.sites import input_names
from pymc_gphmc.posterior.exact import reviewed
from pymc_gphmc.simulator.runs import GIVEN, Run, Runs


def table_for(factorisation: Factorisation, source: Any, *, may_number: bool = False) -> Table:
    shapes = factorisation.output_shapes or factorisation.simulator.declared_shapes()
    n_outputs = None if any(None in shape for shape in shapes) else sum(map(math.prod, shapes))
    return read_table(source, input_names(factorisation), n_outputs, may_number=may_number)


def given_runs(factorisation: Factorisation, inputs: Array, outputs: Array) -> Runs:
    """Runs whose outputs leave the log-likelihood undefined have failed, as calls would have."""
    shapes: Any = factorisation.output_shapes or factorisation.simulator.declared_shapes()
    if any(None in shape for shape in shapes):
        if [*map(len, shapes)] != [1]:
            raise ValueError(
                "To take runs from a table, declare the shape of the simulator's result."
            )
        shapes = (outputs.shape[1:],)
    runs = (
        Run(x, z, shapes, None, None, 0.0, GIVEN, replayed=True)
        for x, z in zip(inputs, outputs, strict=True)
    )
    return Runs(reviewed(factorisation, factorisation.initial[None], 0, run) for run in runs)


def read_runs(factorisation: Factorisation, source: Any) -> Runs:
    """One run for each input, with the most central last: that is the one to check."""
    inputs, outputs, _, _ = table_for(factorisation, source)
    assert inputs is not None
    rows = np.unique(inputs, axis=0, return_index=True)[1]
    if len(rows):
        ranks = np.argsort(np.argsort(inputs[rows], axis=0), axis=0) - len(rows) / 2
        rows = rows[np.argsort(-np.sum(ranks**2, axis=1), kind="stable")]
    return given_runs(factorisation, inputs[rows], outputs[rows])
