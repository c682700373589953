"""The PyTensor Op that gives the derivatives of a blackbox's results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Constant, Variable

from pymc_gphmc.blackboxes.arguments import Arguments, parameters_of
from pymc_gphmc.blackboxes.python_op import PythonOp
from pymc_gphmc.blackboxes.results import as_result, entry, is_failure, rows_of, source_of
from pymc_gphmc.common.compat import ShapedOp
from pymc_gphmc.common.errors import ResultError
from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import Lengths


class JacobianOp(ShapedOp, PythonOp):
    """The Op that computes the Jacobians of a `BlackBoxOp` with the user's gradient.

    The Op takes no cotangent, so one invocation serves every output. Its inputs are the shape of
    each result, and then the arguments. Its outputs are the first result's derivative with respect
    to each argument, then the second result's, and so on.
    """

    __props__ = ("identity",)

    def __init__(self, op: Any) -> None:
        self.identity = op.identity
        self.routine = op.box.derivative
        self.name = self.routine.name
        self._keys = op.keys
        self._names = op.arguments.names
        self._is_vectorised = op.box.is_vectorised
        self._keywords = op.keywords_for(self.routine.function)
        parameters = parameters_of(self.routine.function, self._keywords)
        own = Arguments.of(parameters, len(self._names) - len(self._keywords), self._keywords)
        # A sequence of derivatives follows the gradient's own parameters, if it declares them.
        self._order = [*self._names[: own.n_positional], *own.keywords] if own.is_ordered else []

    def __str__(self) -> str:
        return f"JacobianOp{{{self.name}}}"

    def products(
        self, args: Sequence[Variable], results: Sequence[Variable], cotangents: Sequence[Variable]
    ) -> list[Variable]:
        """Return the vector-Jacobian product for each argument, summed over the results."""
        shapes = [
            each.shape if None in each.type.shape else pt.constant(np.int64(each.type.shape))
            for each in results
        ]
        jacobians = self(*shapes, *args, return_list=True)
        return [
            sum(
                (pt.shape_padright(weight, arg.ndim) * jacobian).sum(tuple(range(weight.ndim)))
                for weight, jacobian in zip(cotangents, jacobians[place :: len(args)], strict=True)
                if not isinstance(weight.type, DisconnectedType)
            )
            for place, arg in enumerate(args)
        ]

    def make_node(self, *inputs: Variable) -> Apply:
        outputs = [
            pt.tensor(dtype=pytensor.config.floatX, shape=_static_shape(shape) + arg.type.shape)
            for shape in inputs[: len(self._keys)]
            for arg in inputs[len(self._keys) :]
        ]
        return Apply(self, list(inputs), outputs)

    def output_shapes(self, node: Apply, input_shapes: Any) -> list[tuple[Any, ...]]:
        return [
            (*shape, *of_argument)
            for shape in node.inputs[: len(self._keys)]
            for of_argument in input_shapes[len(self._keys) :]
        ]

    def compute(self, inputs: Sequence[Array], dtype: str) -> list[Array]:
        args = inputs[len(self._keys) :]
        try:
            value = self.routine(
                [a[None] if self._is_vectorised else a for a in args], self._keywords
            )
        except Exception as error:
            self.routine.raise_unless_tolerated(error)
            value = np.nan
        jacobians = []
        for key, lengths in zip(self._keys, inputs, strict=False):
            for name, arg in zip(self._names, args, strict=True):
                shape = (*lengths.tolist(), *arg.shape)
                source = f"{source_of(self.name, key).rstrip(',')}, by {name},"
                part = self._part(value, key, name, len(shape) + self._is_vectorised)
                if part is None:
                    part = np.nan
                elif self._is_vectorised and not is_failure(part):
                    [part] = rows_of(part, 1, source)
                jacobians.append(as_result(part, shape, source))
        return jacobians

    def _part(self, value: Any, key: str, name: str, n_axes: int) -> Any:
        """Return the derivative of result `key` by argument `name`, however `value` is nested."""
        if not key or (isinstance(value, Mapping) and key in value):
            return self._for_argument(entry(value, key, self.name), name, n_axes)
        by_argument = self._for_argument(value, name, n_axes=0)
        return None if by_argument is None else entry(by_argument, key, self.name)

    def _for_argument(self, value: Any, name: str, n_axes: int) -> Any:
        """Return the part of the gradient's `value` that belongs to the argument `name`."""
        if is_failure(value):
            return value
        if isinstance(value, Mapping):
            if value.keys().isdisjoint(self._names):  # Then the keys must name the results.
                return value
            return value.get(name)
        if len(self._names) == 1 and value is not None:
            is_listed = isinstance(value, list | tuple) and len(value) == 1
            return value[0] if is_listed and np.ndim(value[0]) == n_axes else value
        if np.iterable(value) and len(parts := list(value)) == len(self._order):
            return parts[self._order.index(name)]
        form = "in order or in a dict" if self._order else "in a dict"
        raise ResultError(
            f"The gradient {self.name} returned {value!r:.80}, but must return a derivative by "
            f"each of {', '.join(self._order or self._names)}, {form}."
        )


def _static_shape(shape: Variable) -> Lengths:
    """Return the known lengths of a symbolic `shape`, with None for those that are unknown."""
    if isinstance(shape, Constant):
        return tuple(shape.data.tolist())
    return (None,) * pt.get_vector_length(shape)
