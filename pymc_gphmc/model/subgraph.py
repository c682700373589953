"""Run the expensive part of a model's graph as a plain function of one vector."""

import math
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.link.c.op import COp
from pytensor.tensor.blockwise import Blockwise

from pymc_gphmc.blackboxes.blackbox_op import BlackBoxOp
from pymc_gphmc.common.compat import compile_function
from pymc_gphmc.common.errors import EvaluationError, StoreError
from pymc_gphmc.common.hashes import code_key
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.invocations import Invocation, StandIn, simulating
from pymc_gphmc.model.digests import data_key
from pymc_gphmc.model.graph import cut_at, is_float
from pymc_gphmc.model.layout import split
from pymc_gphmc.model.opaque import (
    all_nodes,
    blackbox_of,
    core,
    is_opaque,
    is_stochastic,
    op_name,
    opaque_nodes,
)
from pymc_gphmc.model.partition import Cut, is_differentiable
from pymc_gphmc.programs.runs import Program
from pymc_gphmc.runs.names import Names, Shape
from pymc_gphmc.runs.run import Run, flat

_COMPILING = threading.Lock()


class GraphSimulator:
    """The simulator as a callable, which runs the graph between a cut's inputs and outputs.

    It is thread-safe and picklable.

    Attributes
    ----------
    data_key : str
        A hash of the constants and data in that graph, which is empty if there are none.
    programs : list of Program
        The blackboxes' functions that are outside programs.
    waits_outside : bool
        Whether all its work is done by those programs, so that threads can make its calls.
    has_many_invocations : bool
        Whether the graph invokes blackboxes more than once, and holds no other outside code.
    """

    def __init__(self, cut: Cut, names: Names) -> None:
        self.names = names
        self._shapes = cut.input_shapes
        self._inputs = [
            pt.tensor(dtype=tensor.dtype, shape=shape)
            for tensor, shape in zip(cut.inputs, self._shapes, strict=True)
        ]
        stand_ins = list(zip(cut.inputs, self._inputs, strict=True))
        outputs = graph_replace(cut.outputs, stand_ins, strict=False)
        self._outputs = outputs
        ops = [node.op for node in all_nodes(outputs) if is_opaque(node.op)]
        leaves = [core(op) for op in ops if not isinstance(core(op), HasInnerGraph)]
        self.blackboxes = [op.box for op in leaves if isinstance(op, BlackBoxOp)]
        for box in self.blackboxes:
            box.memo.revive()
        # Other outside code would really run, both in a dry run and in a call of the coarse model.
        self._is_known = 0 < len(self.blackboxes) == len(leaves)
        self.has_many_invocations = self._is_known and (len(ops) > 1 or ops[0] is not core(ops[0]))
        self.has_coarse = self._is_known and all(box.coarse for box in self.blackboxes)
        self.is_vectorised = self._is_known and any(box.is_vectorised for box in self.blackboxes)
        functions = [box.routine.function for box in self.blackboxes]
        self.programs = [each for each in functions if isinstance(each, Program)]
        self.waits_outside = self._is_known and len(self.programs) == len(functions)
        self._stand_in: StandIn | None = None
        self._memo_graph = _memo_graph(self._inputs, outputs)
        self._local = threading.local()
        is_integer = [not is_float(tensor) for tensor in self._inputs]
        self.is_integer = np.repeat(is_integer, list(map(math.prod, self._shapes)))
        self.n_inputs = len(self.is_integer)
        op_names = dict.fromkeys(op_name(node.op) for node in opaque_nodes(outputs))
        self.name = ", ".join(op_names) or "a PyTensor graph"
        self.data_key = data_key(outputs, names.arguments)
        self.is_stochastic = is_stochastic(outputs)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    @property
    def code_keys(self) -> list[str]:
        """A hash of each blackbox's function, but not of the functions that it calls."""
        return sorted(code_key(box.routine.function) for box in self.blackboxes)

    @property
    def coarse(self) -> "GraphSimulator":
        """A copy of this simulator in which each blackbox runs its coarse model."""
        return self.answered_by(_coarse_results)

    def answered_by(self, stand_in: StandIn) -> "GraphSimulator":
        """Return a copy of this simulator in which `stand_in` answers for the blackboxes."""
        twin = object.__new__(GraphSimulator)
        twin.__dict__.update(vars(self), _stand_in=stand_in, programs=[], waits_outside=False)
        return twin

    def __call__(self, inputs: Array, jacobian: bool) -> tuple[list[Array], Array | None]:
        """Return the results at `inputs` (d,), and their Jacobian (m, d) if asked for, or None."""
        with simulating(self._stand_in):
            return self._run(inputs, jacobian)

    def _run(self, inputs: Array, jacobian: bool = False) -> tuple[list[Array], Array | None]:
        arguments = self._arguments(inputs)
        if jacobian:  # If this does not compile, the call fails and the gradient is dropped.
            *outputs, derivative = self._compiled(self._jacobian_graph)(*arguments)
            return outputs, derivative
        try:
            function = self._compiled(self._value_graph)
        except Exception as error:
            raise EvaluationError(f"PyTensor could not compile {self.name}: {error}") from error
        return function(*arguments), None

    def dry_run(
        self, inputs: Array, stand_in: StandIn | None = None, *, shares_results: bool = True
    ) -> Array | None:
        """Return the outputs (m,) with `stand_in` answering for the blackboxes, so at no call.

        The default stand-in returns a hash of its arguments. The result is None if the graph
        raises, or if it holds outside code other than blackboxes.
        """
        if self._is_known:
            call = simulating(stand_in or _hashed_results, shares_results=shares_results)
            with suppress(Exception), call:
                return flat(self._run(inputs)[0])
        return None

    def invocations(self, inputs: Array) -> int:
        """Return how many times one call runs outside code, if none of that code fails."""
        if self.has_many_invocations:
            with suppress(Exception), simulating(_hashed_results) as call:
                self._run(inputs)
                return len(call.results)
        return max(1, sum(map(_n_repeats, opaque_nodes(self._outputs))))

    def offers_jacobian(self, n_outputs: int) -> bool:
        """Return whether the graph claims a Jacobian that costs one call, not one per output."""
        if self.is_integer.all() or not is_differentiable(self._outputs, self._inputs):
            return False
        cotangent = pt.dvector()
        nodes = opaque_nodes([self._pullback(cotangent)])
        return n_outputs == 1 or all(cotangent not in ancestors(node.inputs) for node in nodes)

    def declared_shapes(self) -> tuple[Any, ...]:
        """Return the shape of each result, with None for a length that only a call can tell."""
        return tuple(
            v.owner.op.known_lengths(v.owner.inputs)[v.index]
            if v.owner and isinstance(v.owner.op, BlackBoxOp)
            else getattr(v.type, "shape", ())
            for v in self._outputs
        )

    def least_outputs(self) -> int:
        """Return a lower bound on the number of outputs, which counts an unknown length as one."""
        return sum(math.prod(length or 1 for length in shape) for shape in self.declared_shapes())

    def remember_later(self, runs: Callable[[], Iterable[Run]]) -> None:
        """Let the blackboxes answer from `runs`, which are read at the first miss in a memo."""

        @cache
        def fill() -> None:
            with suppress(StoreError):  # The store may be gone by then.
                for run in runs():
                    if run.outputs is not None:
                        self.remember(run.inputs, run.outputs, run.shapes)

        for box in self.blackboxes:
            box.memo.defer(fill)

    def remember(self, inputs: Array, outputs: Any, shapes: Sequence[Shape]) -> None:
        """Add a call made elsewhere to each blackbox's memo, so the trace need not repeat it."""
        nodes, roots, _ = self._memo_graph
        if not nodes:
            return
        parts = zip(split(outputs, shapes), roots[len(self._inputs) :], strict=True)
        results = [part.astype(root.dtype) for part, root in parts]
        values = iter(self._compiled(self._remembered_graph)(*self._arguments(inputs), *results))
        for node in nodes:
            arguments = [next(values) for _ in node.inputs]
            _remember_each(node, arguments, [next(values) for _ in node.outputs])

    def _arguments(self, inputs: Array) -> list[Array]:
        parts = zip(split(inputs, self._shapes), self._inputs, strict=True)
        return [part.astype(tensor.dtype) for part, tensor in parts]

    def _pullback(self, cotangent: Variable) -> Variable:
        """Return the gradient (d,) of cotangent . outputs, which is zero along integer inputs."""
        outputs = pt.concatenate([output.ravel() for output in self._outputs])
        floats = [*filter(is_float, self._inputs)]
        gradients = pt.grad(
            None, floats, known_grads={outputs: cotangent}, disconnected_inputs="ignore"
        )
        gradient_of = dict(zip(floats, gradients, strict=True))
        parts = [gradient_of.get(v, pt.zeros_like(v)).ravel() for v in self._inputs]
        return pt.concatenate([pt.zeros(0), *parts])

    def _value_graph(self) -> tuple[list[Variable], list[Variable]]:
        return self._inputs, self._outputs

    def _jacobian_graph(self) -> tuple[list[Variable], list[Variable]]:
        if [output.ndim for output in self._outputs] == [0]:
            return self._inputs, [*self._outputs, self._pullback(pt.ones(1))[None]]
        cotangent = pt.dvector()
        basis = pt.eye(sum(output.size for output in self._outputs), dtype="float64")
        jacobian = vectorize_graph(self._pullback(cotangent), {cotangent: basis})
        shape = basis.shape[0], self.n_inputs
        return self._inputs, [*self._outputs, pt.broadcast_to(jacobian, shape)]

    def _remembered_graph(self) -> tuple[list[Variable], list[Variable]]:
        return self._memo_graph[1:]

    def _compiled(self, graph: Callable[[], tuple[list[Variable], list[Variable]]]) -> Any:
        """Return this thread's own compiled `graph`, as a function holds its working memory."""
        functions = vars(self._local)
        if graph.__name__ not in functions:
            with _COMPILING:
                functions[graph.__name__] = compile_function(*graph(), self._mode())
        return functions[graph.__name__]

    def _mode(self) -> Mode | None:
        """Return PyTensor's Python mode if the graph is mostly outside code, or else None.

        Such a graph gains nothing from a compiler, which takes seconds.
        """
        ops = [node.op for node in toposort(self._outputs)]
        opaque = [op for op in ops if is_opaque(op)]
        is_mostly_opaque = opaque and len(ops) <= 10 * len(opaque)
        needs_compiler = any(isinstance(core(op), COp) for op in opaque)
        return Mode("py", "fast_compile") if is_mostly_opaque and not needs_compiler else None


def _coarse_results(invocation: Invocation) -> list[Array]:
    op = invocation.op
    return op.invoke_other(op.box.coarse, op.coarse_keywords, invocation)


def _hashed_results(invocation: Invocation) -> list[Array]:
    """Return stand-in results that are filled with a hash of the invocation's arguments."""
    op, args, _ = invocation
    digest = zlib.crc32(b"".join(arg.tobytes() for arg in args))
    return [np.full(shape, (1 + digest) / 2**32) for shape in op.shapes_at(args)]


def _n_mapped_axes(node: Apply) -> int:
    return node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0


def _n_repeats(node: Apply) -> int:
    """Return how many times `node` runs its Op, which is more than once if it is mapped."""
    return math.prod(length or 1 for length in node.outputs[0].type.shape[: _n_mapped_axes(node)])


def _remember_each(node: Apply, args: Sequence[Array], results: Sequence[Array]) -> None:
    """Add each invocation of `node` to its blackbox's memo. A mapped node has many."""
    batch = results[0].shape[: _n_mapped_axes(node)]
    args = [np.broadcast_to(arg, batch + arg.shape[len(batch) :]) for arg in args]
    for index in np.ndindex(batch):
        core(node.op).remember([arg[index] for arg in args], [each[index] for each in results])


def _memo_graph(
    inputs: list[Variable], outputs: list[Variable]
) -> tuple[list[Apply], list[Variable], list[Variable]]:
    """Return the blackbox nodes whose arguments and results can be computed from a run.

    The inputs and the outputs of the graph that computes them are returned as well.
    """
    stand_ins = {output: output.type() for output in outputs}
    nodes = []
    tensors = []
    for node in filter(blackbox_of, opaque_nodes(outputs)):
        record = cut_at([*node.inputs, *node.outputs], stand_ins)
        if not opaque_nodes(record):
            nodes.append(node)
            tensors += record
    return nodes, [*inputs, *stand_ins.values()], tensors
