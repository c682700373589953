"""Find where to cut a model's graph.

position --cheap--> inputs --EXPENSIVE--> outputs --cheap--> log density
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, toposort

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.coords import Labelled
from pymc_gphmc.model.graph import ModelGraph, cut_at, is_float
from pymc_gphmc.model.opaque import blackbox_of, core, is_stochastic, op_name, opaque_nodes
from pymc_gphmc.runs.names import Shape

_MAX_INNER = 10_000  # the most numbers passed between blackboxes that are kept with every run


@dataclass(frozen=True)
class Cut:
    """The input and output tensors that bound the expensive part of a graph."""

    inputs: list[Variable]
    input_shapes: list[Shape]
    outputs: list[Variable]
    n_inner: int  # how many of the last `outputs` are read only by other blackboxes
    labelled: Labelled = field(default_factory=dict, kw_only=True)

    @property
    def read(self) -> list[Variable]:
        """The outputs other than those that only blackboxes read."""
        return self.outputs[: len(self.outputs) - self.n_inner]


@dataclass(frozen=True)
class Partition(Cut):
    """A cut that splits the log density into `before + after`. Only `after` reads the outputs."""

    before: Variable
    after: Variable
    subject: str  # what is emulated, in words


class _CannotCut(Exception):
    """The graph has no usable cut at its opaque Ops. The message completes "as ..."."""


def partition_graph(
    graph: ModelGraph, start: Sequence[Array], *, at_loglik: bool, as_called: bool
) -> Partition:
    """Return the log density split at the simulator's outputs, or else at the log-likelihood.

    The simulator consists of the opaque Ops and of any tensors that the user has chosen to emulate.
    """
    if at_loglik:
        return _partition_at_loglik(graph, "the log-likelihood")
    # The posterior depends on the mean of the likelihood, which the mean outputs do not give.
    if is_stochastic(graph.factors) and not as_called:
        return _partition_at_loglik(graph, "the log-likelihood, as the simulator is stochastic")
    try:
        return _partition_at_outputs(graph, start)
    except _CannotCut as reason:
        return _partition_at_loglik(graph, f"the log-likelihood, as {reason}")


def cut_around(
    values: list[Variable], tensors: list[Variable], chosen: list[Variable], start: Sequence[Array]
) -> Cut:
    """Return the cut around the opaque Ops and `chosen` tensors between `values` and `tensors`."""
    nodes = _simulator_nodes(values, tensors)
    seeds = [output for node in nodes for output in node.outputs] + chosen
    inside = descendants(seeds, tensors).intersection(ancestors(seeds))
    outputs = _read_from_outside(inside, tensors)
    if chosen:
        return Cut(*values_behind(values, outputs), outputs, 0)
    inner = _inner_results(nodes, outputs)
    return Cut(*_choose_inputs(values, outputs, inside, start), outputs + inner, len(inner))


def descendants(sources: Iterable[Variable], outputs: Sequence[Variable]) -> set[Variable]:
    """Return the `sources`, and whatever is computed from them on the way to `outputs`."""
    found = set(sources)
    for node in toposort(outputs):
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def is_differentiable(tensors: Sequence[Variable], roots: Sequence[Variable]) -> bool:
    """Return whether PyTensor can build the gradient, which does not show that it is right."""
    cost = _total([tensor.sum() for tensor in tensors if is_float(tensor)])
    try:
        pt.grad(cost, [*filter(is_float, roots)], disconnected_inputs="ignore")
    except (NotImplementedError, NullTypeGradError):
        return False
    return True


def _total(terms: Iterable[Variable]) -> Variable:
    return sum(terms, start=pt.constant(0.0, dtype="float64"))


def _simulator_nodes(values: list[Variable], tensors: list[Variable]) -> list[Apply]:
    """Return the opaque nodes that lie between `values` and `tensors`."""
    varying = descendants(values, tensors)
    return [node for node in opaque_nodes(tensors) if node.outputs[0] in varying]


def values_behind(
    values: list[Variable], tensors: Sequence[Variable]
) -> tuple[list[Variable], list[Shape]]:
    """Return the `values` that `tensors` depend on, and their shapes."""
    behind = set(ancestors(tensors))
    read = [value for value in values if value in behind]
    return read, [value.type.shape for value in read]


def _partition_at_loglik(graph: ModelGraph, subject: str) -> Partition:
    """Return a partition whose one output is the sum of all the expensive factors.

    A factor is expensive if it reads an opaque Op or has no gradient. In a model with no opaque Op,
    every likelihood term is expensive.
    """
    nodes = _simulator_nodes(graph.values, graph.factors)
    simulated = [output for node in nodes for output in node.outputs]
    downstream = descendants(simulated or graph.likelihoods, graph.factors)
    cheap = [
        f for f in graph.factors if f not in downstream and is_differentiable([f], graph.values)
    ]
    loglik = _total(factor for factor in graph.factors if factor not in cheap)
    inputs, shapes = values_behind(graph.values, [loglik])
    return Partition(
        inputs, shapes, [loglik], 0, _total(cheap), loglik, subject, labelled=graph.labelled
    )


def _partition_at_outputs(graph: ModelGraph, start: Sequence[Array]) -> Partition:
    """Return a partition at the simulator's outputs, or raise `_CannotCut`."""
    nodes = _simulator_nodes(graph.values, graph.factors)
    if not (nodes or graph.chosen):
        raise _CannotCut("the model holds no opaque Op")
    if not graph.chosen and any(isinstance(core(node.op), HasInnerGraph) for node in nodes):
        raise _CannotCut("an opaque Op runs inside a scan or another inner graph")

    cut = cut_around(graph.values, graph.factors, graph.chosen, start)
    downstream = descendants(cut.read, graph.factors)
    before = _total(factor for factor in graph.factors if factor not in downstream)
    after = _total(factor for factor in graph.factors if factor in downstream)

    stand_ins = {output: output.type() for output in cut.read}
    [rest] = cut_at([after], stand_ins)
    if not is_differentiable([before, rest, *cut.inputs], [*graph.values, *stand_ins.values()]):
        raise _CannotCut("the rest of the model has no gradient")
    names = " and ".join(dict.fromkeys(op_name(node.op) for node in nodes))
    subject = "the chosen tensor" if graph.chosen else f"the outputs of {names}"
    cut = replace(cut, labelled=graph.labelled)
    return Partition(**vars(cut), before=before, after=after, subject=subject)


def _read_from_outside(inside: Collection[Variable], factors: list[Variable]) -> list[Variable]:
    """Return the tensors `inside` that the rest of the model reads.

    If one result of a blackbox is read, all its results are included.
    """
    order = list(toposort(factors))
    read = {v for node in order if node.outputs[0] not in inside for v in node.inputs}
    read.update(factors)
    for node in filter(blackbox_of, order):
        if not read.isdisjoint(node.outputs):
            read.update(node.outputs)
    return [v for node in order for v in node.outputs if v in inside and v in read]


def _inner_results(nodes: list[Apply], outputs: list[Variable]) -> list[Variable]:
    """Return the results that blackboxes pass only to each other, unless they are too large.

    A run that keeps these results can answer for each blackbox separately.
    """
    inner = [v for node in nodes if blackbox_of(node) for v in node.outputs if v not in outputs]
    size = sum(math.prod(length or 1 for length in tensor.type.shape) for tensor in inner)
    return inner if size <= _MAX_INNER else []


def _choose_inputs(
    values: list[Variable],
    outputs: list[Variable],
    inside: Collection[Variable],
    start: Sequence[Array],
) -> tuple[list[Variable], list[Shape]]:
    """Return the tensors that serve as the simulator's inputs, and their shapes.

    These are the opaque Ops' varying arguments. The value variables that the arguments depend on
    are used instead if they are far fewer, or if an argument is not a dense tensor.
    """
    upstream = values_behind(values, outputs)
    nodes = [node for node in toposort(outputs) if not set(node.outputs).isdisjoint(inside)]
    varying = descendants(values, outputs).difference(inside)
    arguments = list(dict.fromkeys(v for node in nodes for v in node.inputs if v in varying))
    if not all(isinstance(v, pt.TensorVariable) for v in arguments):
        return upstream
    evaluate = pytensor.function(
        values, [v.shape for v in arguments], mode="FAST_COMPILE", on_unused_input="ignore"
    )
    shapes = [tuple(map(int, shape)) for shape in evaluate(*start)]
    # A field of a thousand cells built from ten coefficients is best learnt from the ten, unless
    # a user has to be handed the field.
    is_wide = sum(map(math.prod, shapes)) > 2 * sum(map(math.prod, upstream[1]))
    is_declared = any(op.box.is_absent for op in map(blackbox_of, nodes) if op)
    return upstream if is_wide and not is_declared else (arguments, shapes)
