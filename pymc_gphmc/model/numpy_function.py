"""Run a graph as a list of NumPy calls, which needs no compilation.

A compiler takes up to half a minute over a model's cheap factors. The graph is evaluated on many
rows at a time, so compiled code would never earn that time back.
"""

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import get_mode
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from pymc_gphmc.common.types import Array

_NUMPY_EQUIVALENTS: dict[str, Callable[..., Array]] = {
    "Add": lambda *terms: reduce(np.add, terms),
    "Mul": lambda *factors: reduce(np.multiply, factors),
    "Cast": np.asarray,
    "Clip": np.clip,
    "Identity": np.asarray,
    "Second": lambda *pair: np.broadcast_arrays(*pair)[1],
    "Softplus": partial(np.logaddexp, 0.0),
}
"""NumPy equivalents of the scalar Ops that name none, or name one that takes too few arguments."""


class NumPyFunction:
    """A replacement for `pytensor.function` that evaluates each node with NumPy.

    The constructor raises NotImplementedError if a node would need a loop in Python.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._graph = FunctionGraph(list(inputs), list(outputs), clone=True)
        mode = get_mode("FAST_COMPILE").clone(optimizer="fast_run")
        with pytensor.config.change_flags(cxx=""):
            mode.excluding("fusion", "inplace", "cxx_only", "BlasOpt").optimizer(self._graph)
        nodes = self._graph.toposort()
        self._constants = {v: v.data for v in self._graph.variables if isinstance(v, Constant)}
        last_reader = {v: node for node in nodes for v in node.inputs}
        last_reader |= dict.fromkeys(self._graph.outputs)
        self._steps = [
            (_function_of(node), node, {v for v in node.inputs if last_reader[v] is node})
            for node in nodes
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return NumPyFunction, (self._graph.inputs, self._graph.outputs)

    @np.errstate(all="ignore")
    def __call__(self, *arrays: Array) -> list[Array]:
        values = self._constants | dict(zip(self._graph.inputs, arrays, strict=True))
        for function, node, spent in self._steps:
            results = function(*[values[v] for v in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
            for variable in spent:  # Freed memory is reused while it is still in the cache.
                del values[variable]
        return [np.array(values[v]) for v in self._graph.outputs]


def _function_of(node: Apply) -> Callable[..., list[Any]]:
    """Return a function from the values of a node's inputs to the values of its outputs."""
    op = node.op
    if isinstance(op, Blockwise | HasInnerGraph):
        raise NotImplementedError(op)
    if isinstance(op, Elemwise):
        return _elementwise(op.scalar_op, node.outputs[0].dtype)

    def perform(*inputs: Any) -> list[Any]:
        storage = [[None] for _ in node.outputs]
        op.perform(node, inputs, storage)
        return [cell for [cell] in storage]

    return perform


def _elementwise(scalar_op: Any, dtype: str) -> Callable[..., list[Any]]:
    if not (function := _NUMPY_EQUIVALENTS.get(type(scalar_op).__name__)):
        if not (spec := getattr(scalar_op, "nfunc_spec", None)):
            raise NotImplementedError(scalar_op)
        function = pkgutil.resolve_name(spec[0] if "." in spec[0] else f"numpy.{spec[0]}")
    if isinstance(function, np.ufunc) and dtype.startswith("float"):
        function = partial(function, dtype=dtype)  # A small integer would give half precision.
    return lambda *inputs: [np.asarray(function(*inputs), dtype)]
