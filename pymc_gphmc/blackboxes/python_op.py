"""An Op that runs Python under every backend, Numba included, without a warning."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numba
import numpy as np
from pymc.logprob.rewriting import logprob_rewrites_db
from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph, Op
from pytensor.graph.features import Feature
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.traversal import toposort
from pytensor.link.numba.dispatch.basic import get_numba_type, numba_funcify
from pytensor.tensor.blockwise import Blockwise

from pymc_gphmc.common.types import Array


class PythonOp(Op):
    """Base of the Ops whose outputs share one dtype and come from an expensive Python call."""

    def compute(self, args: Sequence[Array], dtype: str) -> list[Array]:
        """Return new arrays for the outputs, which will be cast to `dtype`."""
        raise NotImplementedError

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        results = _outputs(self, inputs, node.outputs[0].dtype)
        for cell, result in zip(output_storage, results, strict=True):
            cell[0] = result

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False  # Compiling must not cost a call.


def _runs_python(op: Op) -> bool:
    """Return whether `op` is a `PythonOp`, or contains one."""
    if isinstance(op, Blockwise):
        return _runs_python(op.core_op)
    if isinstance(op, HasInnerGraph):
        return any(_runs_python(node.op) for node in toposort(op.inner_outputs))
    return isinstance(op, PythonOp)


def _never(fgraph: Any, node: Apply) -> bool:
    return False


class _KeepUnfolded(GraphRewriter, Feature):
    """A rewrite that turns off constant folding for the maps and scans around a `PythonOp`.

    Such Ops do not ask the Ops inside them whether they may be run while compiling. The rewrite
    also covers maps and scans that later rewrites make.
    """

    def apply(self, fgraph: FunctionGraph) -> None:
        if any(_runs_python(node.op) for node in fgraph.apply_nodes):
            fgraph.attach_feature(self)
            for node in fgraph.apply_nodes:
                self.on_import(fgraph, node, "attached")

    def on_import(self, fgraph: FunctionGraph, node: Apply, reason: str) -> None:
        if _runs_python(node.op):
            node.op.do_constant_folding = _never


# The rewrite comes first in each sequence: for compiling, a log density and a canonical form.
optdb.register("gphmc_unfolded", _KeepUnfolded(), "fast_run", "fast_compile", position=-1)
logprob_rewrites_db.register("gphmc_unfolded", _KeepUnfolded(), "basic", position=-1)
optdb["canonicalize"].register("gphmc_still_unfolded", _KeepUnfolded(), "fast_run")


def _outputs(op: PythonOp, inputs: Sequence[Any], dtype: str) -> list[Array]:
    """Return the results of `op` at `inputs`, as C-ordered arrays of `dtype`."""
    results = op.compute([np.asarray(value) for value in inputs], dtype)
    with np.errstate(over="ignore"):  # A sentinel may become -inf in float32.
        return [np.asarray(result, dtype=dtype, order="C") for result in results]


# Numba pickles whatever object mode refers to, and may then call the copy. The compiled code
# therefore holds only an integer handle, and looks its Op up here.
_COMPILED: WeakValueDictionary[int, PythonOp] = WeakValueDictionary()


def _call_back(handle: int, dtype: str, inputs: Sequence[Any]) -> Any:
    results = _outputs(_COMPILED[handle], inputs, dtype)
    return results[0] if len(results) == 1 else tuple(results)


@numba_funcify.register(PythonOp)
def _funcify(op: PythonOp, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    """Return a Numba function that calls back into Python for the results of `op`.

    The function has no cache key, so Numba's disk cache cannot mix up two blackboxes.
    """
    handle = id(op)
    dtype = node.outputs[0].dtype
    _COMPILED[handle] = op
    types = [get_numba_type(output.type) for output in node.outputs]
    result_type = types[0] if len(types) == 1 else numba.types.Tuple(types)

    @numba.njit
    def python_op(*inputs: Any) -> Any:
        with numba.objmode(result=result_type):
            result = _call_back(handle, dtype, inputs)
        return result

    return python_op
