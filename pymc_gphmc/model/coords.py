"""Read a model's coords, and carry them from its variables to related tensors."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import xarray as xr
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.compile.ops import ViewOp
from pytensor.graph import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_gphmc.runs.names import Coords, Shape, labels

Labelled = Mapping[Variable, Coords]
"""The coords of each tensor that has any."""

_KEEP_AXES = (Elemwise, ViewOp, SpecifyShape, CheckAndRaise, Alloc)
# The Ops of pymc.dims are matched by name, as importing them changes PyTensor's rewrites.
_OF_DIMS = "XElemwise", "XRV", "Transpose"
_CONVERSIONS = "XTensorFromTensor", "TensorFromXTensor"
_RANDOM = RandomVariable, SymbolicRandomVariable


def variable_labels(model: pm.Model, name: str, shape: Shape) -> list[str]:
    """Return a label for each number in a variable of the model, such as `head[MW-101]`."""
    return labels([name], [shape], {name: variable_coords(model, name)})


def variable_coords(model: pm.Model, name: str) -> Coords:
    """Return a variable's labels along each axis, as ArviZ prints them.

    An axis whose labels are not all distinct gets none.
    """
    axes = []
    for dim in model.named_vars_to_dims.get(name, ()):
        values = np.fromiter(model.coords.get(dim) or (), object)
        texts = tuple(map(str, xr.IndexVariable(dim, values).values))
        axes.append(texts if len(set(texts)) == len(texts) else ())
    return tuple(axes)


def labelled_tensors(model: pm.Model, tensors: Mapping[str, Variable]) -> Labelled:
    """Return the coords of each tensor whose name is that of a model variable with coords."""
    named = [*tensors.items()]
    for name, tensor in tensors.items():
        # Where data have gaps, PyMC picks the parameters of "y_observed" out of those of "y".
        if name.endswith("_observed") and tensor.owner:
            picks = [v.owner for v in tensor.owner.inputs if v.owner]
            wholes = [node.inputs[0] for node in picks if isinstance(node.op, AdvancedSubtensor)]
            named += [(name.removesuffix("_observed"), whole) for whole in wholes]
    labelled: dict[Variable, Coords] = {}
    for name, tensor in named:
        if any(coords := variable_coords(model, name)):
            # Equal expressions are one tensor, which may so stand for several variables.
            pairs = zip(coords, labelled.get(tensor, coords), strict=True)
            labelled[tensor] = tuple(ours if ours == theirs else () for ours, theirs in pairs)
    return labelled


def tensor_coords(tensor: Variable, labelled: Labelled) -> Coords:
    """Return a tensor's own coords, or else those that it inherits from `labelled` tensors.

    An axis inherits labels from the axes that it matches element for element, upstream or
    downstream, provided that they all agree.
    """
    if tensor in labelled:
        return labelled[tensor]
    axes = []
    for axis in range(getattr(tensor.type, "ndim", 0)):
        sources = _sources(tensor, axis)
        found = {
            texts
            for other, coords in labelled.items()
            for its_axis, texts in enumerate(coords)
            if (other, its_axis) in sources or (tensor, axis) in _sources(other, its_axis)
        } - {()}
        axes.append(found.pop() if len(found) == 1 else ())
    return tuple(axes)


def _sources(tensor: Variable, axis: int) -> set[tuple[Variable, int]]:
    """Return the (tensor, axis) pairs from which this axis is computed, element for element."""
    found = set()
    waiting = [(tensor, axis)]
    while waiting:
        tensor, axis = each = waiting.pop()
        node = tensor.owner
        if each in found:
            continue
        found.add(each)
        kind = node and type(node.op).__name__
        if kind in _CONVERSIONS:
            waiting.append((node.inputs[0], axis))
        elif kind in _OF_DIMS:
            dim = tensor.type.dims[axis]
            waiting += [
                (v, v.dims.index(dim)) for v in node.inputs if dim in getattr(v, "dims", ())
            ]
        elif node and isinstance(node.op, DimShuffle) and node.op.new_order[axis] != "x":
            waiting.append((node.inputs[0], node.op.new_order[axis]))
        elif node and isinstance(node.op, (*_KEEP_AXES, *_RANDOM)):
            alike = [v for v in node.inputs if getattr(v.type, "ndim", None) == tensor.ndim]
            waiting += [(v, axis) for v in alike if _is_as_long(v, tensor, axis)]
    return found


def _is_as_long(source: Variable, tensor: Variable, axis: int) -> bool:
    """Return whether `source` is not broadcast along this axis of `tensor`."""
    return source.type.shape[axis] != 1 or tensor.type.shape[axis] == 1
