"""Where a simulator's inputs and outputs meet the arguments and results of its blackboxes.

They are traced by rehearsing a call with marked numbers, which sees through loops and maps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.simulator.blackbox import BlackBoxOp

_NOWHERE = -1


@dataclass(frozen=True)
class Site:
    """One invocation of a blackbox within a call. Arguments are flattened and joined."""

    op: BlackBoxOp
    args: Sequence[Array]  # at the inputs that were traced
    is_fixed: Array  # for each number in the arguments
    inputs: Array  # the column that each is a copy of, if any
    outputs: Array  # the column that each number of the result goes to, if any; in its shape

    @property
    def is_direct(self) -> bool:
        """Whether each argument is either data or a copy of inputs."""
        return bool(np.all(self.is_fixed | (self.inputs != _NOWHERE)))

    @property
    def is_emulated(self) -> bool:
        return bool(np.all(self.outputs != _NOWHERE))


def flat(args: Sequence[Array]) -> Array:
    return np.concatenate(args, axis=None, dtype=np.float64)


def invocations(simulator: GraphSimulator, inputs: Array) -> tuple[list, Array | None]:
    """Each (blackbox, arguments, marks) of a rehearsal, and the outputs that those marks give."""
    seen: list[tuple[BlackBoxOp, Sequence[Array], Array]] = []

    def marking(op: BlackBoxOp, args: Sequence[Array]) -> Array:
        shape, first = op.shape_at(args), sum(each[2].size for each in seen)
        marks = (first + 0.25 + np.arange(math.prod(shape))).reshape(shape)
        seen.append((op, [arg.copy() for arg in args], marks))
        return marks

    return seen, simulator.rehearse(inputs, marking)


def find_sites(factorisation: Factorisation, near: Array) -> list[Site]:
    """None at all if the simulator holds outside code other than blackboxes."""
    simulator, rng = factorisation.simulator, np.random.default_rng(0)
    is_real = np.concatenate(
        [
            np.full(math.prod(shape), tensor.dtype.startswith("float"))
            for tensor, shape in zip(
                factorisation.partition.inputs, factorisation.partition.input_shapes, strict=True
            )
        ]
    )
    steps = np.where(
        is_real,
        (np.abs(near) + 1e-3) * rng.uniform(1e-3, 1e-2, len(near)),
        np.arange(len(near)) + 1,
    )
    points = [(near + k * steps).astype(np.float32).astype(float) for k in (1, 2)]
    (first, outputs), (second, _) = (invocations(simulator, point) for point in points)
    if outputs is None or len(first) != len(second):
        return []
    input_at = {pair: column for column, pair in enumerate(zip(*points, strict=True))}
    output_at = {mark: column for column, mark in enumerate(outputs)}
    sites = []
    for (op, args, marks), (_, others, _) in zip(first, second, strict=True):
        columns = [
            input_at.get(pair, _NOWHERE) for pair in zip(flat(args), flat(others), strict=True)
        ]
        places = np.reshape([output_at.get(mark, _NOWHERE) for mark in marks.flat], marks.shape)
        is_fixed = np.isclose(flat(args), flat(others), rtol=0, atol=0, equal_nan=True)
        sites.append(Site(op, args, is_fixed, np.array(columns), places))
    return sites


def input_names(factorisation: Factorisation) -> list[str]:
    """One for each input: that of its argument, as in `x[0]`, or else of the model's variable."""
    partition = factorisation.partition
    labels = [tensor.name or "input" for tensor in partition.inputs]
    nodes = [output.owner for output in partition.outputs]
    if len(nodes) == 1 and isinstance(nodes[0].op, BlackBoxOp):
        names = nodes[0].op.routine.argument_names(len(nodes[0].inputs))
        by_tensor = dict(zip(nodes[0].inputs[::-1], names[::-1], strict=True))
        labels = [
            by_tensor.get(tensor, label)
            for tensor, label in zip(partition.inputs, labels, strict=True)
        ]
    if len(set(labels)) < len(labels):
        return [f"input[{column}]" for column in range(factorisation.simulator.n_inputs)]
    return [
        label + f"[{','.join(map(str, index))}]" * bool(index)
        for label, shape in zip(labels, partition.input_shapes, strict=True)
        for index in np.ndindex(shape)
    ]
