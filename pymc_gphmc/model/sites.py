"""Match a simulator's inputs and outputs with the arguments and results of its blackboxes.

The match is found by a dry run in which every number that a blackbox returns is a distinct marker.
Unlike a reading of the graph, this works through loops and maps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_gphmc.blackboxes.blackbox_op import BlackBoxOp
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.invocations import Invocation
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.runs.names import Shape
from pymc_gphmc.runs.run import flat

NOWHERE = -1  # the column of a blackbox's number that is not among the simulator's outputs


@dataclass(frozen=True)
class Site:
    """One invocation of a blackbox within a call, and the outputs that its results fill."""

    op: BlackBoxOp
    shapes: list[Shape]  # of the arguments
    columns: list[Array]  # for each result and in its shape: the output that each number goes to

    @property
    def is_emulated(self) -> bool:
        """Whether every number that the invocation returns is among the simulator's outputs."""
        return all(np.all(columns != NOWHERE) for columns in self.columns)

    def results_in(self, outputs: Array) -> list[Array]:
        """Return this invocation's results, picked from the `outputs` (m,) of a whole call."""
        return [np.asarray(outputs[columns]) for columns in self.columns]


def find_sites(simulator: GraphSimulator, inputs: Array) -> list[Site]:
    """Return a site for each invocation in a call at `inputs`.

    The list is empty if the dry run fails, or if the simulator has outside code besides blackboxes.
    """
    seen: list[tuple[Invocation, list[Array]]] = []
    n_marks = 0

    def answer_with_markers(invocation: Invocation) -> list[Array]:
        nonlocal n_marks
        marks = []
        for shape in invocation.op.shapes_at(invocation.args):
            marks.append((n_marks + 0.25 + np.arange(math.prod(shape))).reshape(shape))
            n_marks += math.prod(shape)
        seen.append((invocation, marks))
        return marks

    if (outputs := simulator.dry_run(inputs, answer_with_markers, shares_results=False)) is None:
        return []
    column_of = {mark: column for column, mark in enumerate(outputs)}
    column_at = np.vectorize(lambda mark: column_of.get(mark, NOWHERE), otypes=[int])
    return [
        Site(op, [arg.shape for arg in args], list(map(column_at, marks)))
        for (op, args, _), marks in seen
    ]


def site_arguments(
    simulator: GraphSimulator, sites: Sequence[Site], outputs_at: Callable[[Array], Array]
) -> Callable[[Array], list[Array]]:
    """Return a function from inputs (d,) to each site's arguments, flattened and joined.

    Where one blackbox feeds another, `outputs_at` gives the first one's results.
    """

    def arguments_at(inputs: Array) -> list[Array]:
        [outputs] = outputs_at(inputs[None])
        seen: list[Array] = []

        def answer_from_outputs(invocation: Invocation) -> list[Array]:
            seen.append(flat(invocation.args))
            return sites[len(seen) - 1].results_in(outputs)

        simulator.dry_run(inputs, answer_from_outputs, shares_results=False)
        return seen

    return arguments_at
