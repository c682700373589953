"""Find the opaque Ops, which run outside code and not PyTensor's or PyMC's own arithmetic."""

from collections.abc import Iterable, Iterator

from pymc.ode import DifferentialEquation
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.op import RandomVariable

from pymc_gphmc.blackboxes.blackbox_op import BlackBoxOp

_TRANSPARENT_PACKAGES = {"pytensor", "pymc", "pymc_extras"}


def core(op: Op) -> Op:
    """Return the Op that a vectorised Op repeats, or any other Op as it is."""
    return op.core_op if isinstance(op, Blockwise) else op


def blackbox_of(node: Apply) -> BlackBoxOp | None:
    """Return the blackbox Op that `node` runs, once or mapped over some axes, or else None."""
    return op if isinstance(op := core(node.op), BlackBoxOp) else None


def is_opaque(op: Op) -> bool:
    """Return whether `op` runs outside code, itself or somewhere in its inner graph."""
    op = core(op)
    if isinstance(op, FromFunctionOp | DifferentialEquation) or _wraps_jax(op):
        return True
    if isinstance(op, HasInnerGraph):
        return bool(opaque_nodes(op.inner_outputs))
    if isinstance(op, RandomVariable):
        return False
    return type(op).__module__.partition(".")[0] not in _TRANSPARENT_PACKAGES


def opaque_nodes(outputs: Iterable[Variable], given: Iterable[Variable] = ()) -> list[Apply]:
    """Return the opaque nodes that must run, in order, to compute `outputs` from `given`."""
    return [node for node in toposort(list(outputs), list(given)) if is_opaque(node.op)]


def all_nodes(outputs: Iterable[Variable]) -> Iterator[Apply]:
    """Yield the nodes that `outputs` depend on, including those of inner graphs."""
    for node in toposort(list(outputs)):
        yield node
        if isinstance(op := core(node.op), HasInnerGraph):
            yield from all_nodes(op.inner_outputs)


def is_stochastic(outputs: Iterable[Variable]) -> bool:
    """Return whether `outputs` depend on a blackbox that is declared stochastic."""
    return any(getattr(core(node.op), "is_stochastic", False) for node in all_nodes(outputs))


def op_name(op: Op) -> str:
    """Return a name for `op` in messages and stores, which is the same in every process."""
    op = core(op)
    name = str(op) if isinstance(op, FromFunctionOp) else getattr(op, "name", None)
    return name if isinstance(name, str) else type(op).__name__


def _wraps_jax(op: Op) -> bool:
    """Return whether `pytensor.wrap_jax` made `op`, judged by name to avoid importing JAX."""
    return any(base.__name__ == "JAXOp" for base in type(op).__mro__)
