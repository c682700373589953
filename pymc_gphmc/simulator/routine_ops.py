"""The base of the Ops around a user's function, and the Op for its derivatives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable

from pymc_gphmc._compat import ShapedOp
from pymc_gphmc._types import Array
from pymc_gphmc.simulator.calls import current_call
from pymc_gphmc.simulator.errors import EvaluationError, ResultError
from pymc_gphmc.simulator.python_op import PythonOp
from pymc_gphmc.simulator.routine import Routine, as_result
from pymc_gphmc.simulator.runs import CallFailed, describe


class RoutineOp(PythonOp):
    """An Op around a `Routine`. An occasional failure gives NaN, except in a simulator's call."""

    __props__: tuple[str, ...] = ("token",)

    def __init__(self, routine: Routine, token: str) -> None:
        self.routine = routine
        self.token = token
        self.name = routine.name

    def __str__(self) -> str:
        return f"{type(self).__name__}{{{self.name}}}"

    def forgive(self, error: Exception) -> None:
        """Raise, unless NaN may stand in for the call that ended in `error`."""
        is_strict = current_call() is not None
        if is_strict and not isinstance(error, EvaluationError | CallFailed):
            # PyTensor rebuilds what passes through it, garbling some types and warning of others.
            raise CallFailed(describe(error)) from error
        if is_strict or not self.routine.forgive(error):
            raise error


class JacobianOp(ShapedOp, RoutineOp):
    """A blackbox's derivatives. It takes no cotangent, so one call serves every output.

    Its inputs are the shape of the blackbox's result, and then the blackbox's arguments.
    """

    def make_node(self, shape: Variable, *args: Variable) -> Apply:
        is_known = isinstance(shape, Constant)
        lengths = tuple(shape.data.tolist()) if is_known else (None,) * pt.get_vector_length(shape)
        shapes = [lengths + arg.type.shape for arg in args]
        outputs = [pt.tensor(dtype=pytensor.config.floatX, shape=each) for each in shapes]
        return Apply(self, [shape, *args], outputs)

    def compute(self, args: Sequence[Array], dtype: str) -> list[Array]:
        lengths, *args = args
        shapes = [tuple(lengths.tolist()) + arg.shape for arg in args]
        try:
            parts = self._per_argument(self.routine(args), shapes)
        except Exception as error:
            self.forgive(error)
            parts = [None] * len(args)
        return [
            as_result(np.nan if part is None else part, shape, f"{self.name}, for argument {i},")
            for i, (part, shape) in enumerate(zip(parts, shapes, strict=True), start=1)
        ]

    def output_shapes(self, node: Apply, input_shapes: Any) -> list[tuple[Any, ...]]:
        n_axes = node.outputs[0].ndim - node.inputs[1].ndim
        lengths = [node.inputs[0][axis] for axis in range(n_axes)]
        return [(*lengths, *shape) for shape in input_shapes[1:]]

    def _per_argument(self, value: Any, shapes: list[tuple[int, ...]]) -> list[Any]:
        """Split what the gradient returned into one part per argument."""
        if isinstance(value, float) and not math.isfinite(value):
            return [value] * len(shapes)
        if len(shapes) == 1 and value is not None:
            listed = isinstance(value, list | tuple) and len(value) == 1
            return list(value) if listed and np.ndim(value[0]) == len(shapes[0]) else [value]
        if np.iterable(value) and len(parts := list(value)) == len(shapes):
            return parts
        raise ResultError(
            f"The gradient {self.name} returned {value!r:.80}, but must return one array per "
            f"argument, with shapes {shapes}."
        )
