"""The PyTensor Op that stands for one use of a blackbox in a graph."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph import Apply, Variable
from pytensor.tensor.exceptions import ShapeError

from pymc_gphmc.blackboxes.arguments import Arguments, Function, refusal
from pymc_gphmc.blackboxes.jacobian_op import JacobianOp
from pymc_gphmc.blackboxes.python_op import PythonOp
from pymc_gphmc.blackboxes.results import as_result, entry, rows_of, source_of
from pymc_gphmc.blackboxes.shapes import Rule, result_shapes
from pymc_gphmc.blackboxes.streams import generator, stream_number
from pymc_gphmc.blackboxes.user_function import UserFunction, doubles
from pymc_gphmc.common.compat import Differentiable, ShapedOp
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.invocations import Invocation, current_call, note_call
from pymc_gphmc.runs.names import Lengths


class BlackBoxOp(Differentiable, ShapedOp, PythonOp):
    """The Op of a `BlackBox`, with an output for each of its results.

    Attributes
    ----------
    identity : str
        A key that is equal for all Ops that give the same results for the same arguments.
    """

    __props__ = ("identity", "shapes", "_draw")

    def __init__(self, box: Any, arguments: Arguments, inputs: Sequence[Variable]) -> None:
        self.box = box
        self.name = box.name
        self.arguments = arguments
        self.is_stochastic = box.is_stochastic
        self.stream = stream_number(box.name, box.memo.token) if box.is_stochastic else 0
        self.identity = repr((box.memo.token, arguments.names, self.stream))
        self.shapes = result_shapes(box.shapes, inputs, self._as_rule)
        self.keys = [shape.key for shape in self.shapes]
        # PyTensor merges equal Ops, and two random draws are not one.
        self._draw = uuid.uuid4() if box.is_stochastic else None
        self.coarse_keywords = box.coarse and self.keywords_for(box.coarse.function)
        self._jacobian = box.derivative and JacobianOp(self)

    def __str__(self) -> str:
        return f"BlackBoxOp{{{self.name}}}"

    def keywords_for(self, function: Function) -> tuple[str, ...]:
        """Return the keywords with which to call a gradient, a coarse model or a shape's rule.

        There are none if `function` names its parameters differently, and so takes them by
        position.
        """
        names, keywords, is_ordered = self.arguments
        if not (cause := refusal(function, self.arguments.n_positional, keywords)):
            return keywords
        if not is_ordered or refusal(function, len(names), ()):
            raise TypeError(f"A function that goes with {self.name}, {cause}.")
        return ()

    def make_node(self, *args: Variable) -> Apply:
        inputs = list(map(pt.as_tensor_variable, args))
        lengths = self.known_lengths(inputs)
        outputs = [Result(pt.TensorType(pytensor.config.floatX, each), None) for each in lengths]
        return Apply(self, inputs, outputs)

    def compute(self, args: Sequence[Array], dtype: str) -> list[Array]:
        """Return the results from the memo, a store, an emulator or the function, in that order.

        Within a simulator's call, the current `Call` answers instead.
        """
        if call := current_call():
            return call.answer(self, args)
        memo = self.box.memo
        if (known := memo.get(self.identity, args, dtype)) is None and memo.fill():
            known = memo.get(self.identity, args, dtype)
        if known is None:
            if emulated := self.box.emulations(Invocation(self, args)):
                return emulated
            note_call()
            return self.invoke(Invocation(self, args))
        if not any(np.isnan(result).any() for result in known):
            self.box.routine.note_success()
            self._note_shapes(args, known)
        return known

    def remember(self, args: Sequence[Array], results: Sequence[Array]) -> None:
        """Keep results that were computed elsewhere, as on a cluster or by an earlier script."""
        self.box.routine.note_success()
        self._note_shapes(args, results)
        self.box.memo.put(self.identity, args, results)

    def invoke(self, invocation: Invocation) -> list[Array]:
        """Return the function's results, or arrays of NaN if it fails and that is tolerated."""
        try:
            return self.invoke_rows([invocation])[0]
        except Exception as error:
            self.box.routine.raise_unless_tolerated(error)
            if (shapes := self.shapes_at(invocation.args)) is None:
                raise  # Nothing says how many NaNs should stand in.
        results = [np.full(shape, np.nan) for shape in shapes]
        self.box.memo.put(self.identity, invocation.args, results)
        return results

    def invoke_rows(self, rows: Sequence[Invocation]) -> list[list[Array]]:
        """Run the function once, and return each row's results. Several rows need `vectorized`."""
        table = self._results(self.box.routine, self.arguments.keywords, rows)
        for row, results in zip(rows, table, strict=True):
            self._note_shapes(row.args, results)
            if not row.occurrence:
                self.box.memo.put(self.identity, row.args, results)
        return table

    def invoke_other(
        self, routine: UserFunction, keywords: Sequence[str], invocation: Invocation
    ) -> list[Array]:
        """Return the results of another `routine`, such as the coarse model. No memo keeps them."""
        try:
            return self._results(routine, keywords, [invocation])[0]
        except Exception as error:
            routine.raise_unless_tolerated(error)
            raise

    def shapes_at(self, args: Sequence[Array]) -> Any:
        """Return the results' shapes, as declared or as seen for such arguments, or else None."""
        shapes = [shape.expected(args) for shape in self.shapes]
        if any(None in shape for shape in shapes):
            return self.box.shapes_seen.get((self.identity, *map(np.shape, args)))
        return shapes

    def known_lengths(self, inputs: Sequence[Variable]) -> list[Lengths]:
        """Return each result's shape for these `inputs`, with None for a length that may vary.

        Making the data constant can fix lengths that their types left open.
        """
        return [shape.given([arg.type.shape for arg in inputs]) for shape in self.shapes]

    def output_shapes(self, node: Apply, input_shapes: Any) -> list[tuple[Any, ...]]:
        shapes = self.known_lengths(node.inputs)
        if any(None in shape for shape in shapes):
            raise ShapeError(f"Only a call tells the shape of {self.name}.")
        return shapes

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Any
    ) -> list[Variable]:
        if self._jacobian is None:
            hint = "Pass gradient= to blackbox."
            return [grad_not_implemented(self, i, arg, hint) for i, arg in enumerate(inputs)]
        return self._jacobian.products(inputs, outputs, cotangents)

    def _as_rule(self, function: Function) -> Rule:
        return partial(UserFunction(function, None), keywords=self.keywords_for(function))

    def _note_shapes(self, args: Sequence[Array], results: Sequence[Array]) -> None:
        self.box.shapes_seen[self.identity, *map(np.shape, args)] = list(map(np.shape, results))

    def _results(
        self, routine: UserFunction, keywords: Sequence[str], rows: Sequence[Invocation]
    ) -> list[list[Array]]:
        """Run `routine` once on the `rows`, and return each row's results as checked arrays."""
        args = rows[0].args
        if self.box.is_vectorised:
            args = list(map(np.stack, zip(*(row.args for row in rows), strict=True)))
        others = {}
        if self.is_stochastic:
            numbers = [self.stream, *(row.occurrence for row in rows)]
            others["rng"] = generator(self.name, doubles(args), numbers)
        value = routine(args, keywords, **others)
        table: list[list[Array]] = [[] for _ in rows]
        for shape in self.shapes:
            source = source_of(routine.name, shape.key)
            whole = entry(value, shape.key, routine.name)
            parts = rows_of(whole, len(rows), source) if self.box.is_vectorised else [whole]
            for results, row, part in zip(table, rows, parts, strict=True):
                results.append(as_result(part, shape.expected(row.args, part), source))
        return table


class Result(pt.TensorVariable):
    """A blackbox's output variable, which can be unpacked by its declared length.

    The variable's type leaves the length open if some `pm.Data` argument has the same length.
    """

    def __iter__(self) -> Iterator[Variable]:
        op = self.owner and self.owner.op
        lengths = op.shapes[self.index].lengths if isinstance(op, BlackBoxOp) else ()
        if len(lengths) != 1 or lengths[0] is None:
            return super().__iter__()
        return (self[place] for place in range(lengths[0]))
