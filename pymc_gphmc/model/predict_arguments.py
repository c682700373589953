"""Convert the arguments of `predict` to rows of inputs, and its outputs to the user's shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.layout import split
from pymc_gphmc.model.opaque import blackbox_of

_REMEDY = "To predict for new data, call the simulator itself, or explore again."


def bound_inputs(
    factorisation: Factorisation, args: Sequence[Any], named: Mapping[str, Any]
) -> Array:
    """Return the simulator's inputs (..., d) for these arguments, whose leading axes broadcast.

    Arguments that are data may be left out. If given, they must equal the data of the runs.
    """
    partition = factorisation.partition
    parameters = _accepted_arguments(factorisation)
    first_names = {tensor: name for name, tensor in reversed(parameters.items())}
    shapes = {
        first_names[tensor]: shape
        for tensor, shape in zip(partition.inputs, partition.input_shapes, strict=True)
    }
    unnamed = [name for name in parameters if name not in named]
    if len(args) != len(unnamed):
        unnamed = [name for name in unnamed if name in shapes]
    is_in_doubt = len(args) > 1 and not factorisation.simulator.names.is_ordered
    if len(args) != len(unnamed) or is_in_doubt or not named.keys() <= parameters.keys():
        raise _mismatch(shapes, f"{len(args)} by position, and the keywords {list(named)}")
    given = dict(zip(unnamed, args, strict=True)) | dict(named)
    values = {name: np.asarray(value, float) for name, value in given.items()}
    for name in values.keys() - shapes.keys():
        tensor = parameters[name]
        known = values[first_names[tensor]] if tensor in partition.inputs else _value(tensor)
        if not _is_same(values[name], known):
            raise ValueError(f"The simulator was emulated for other data in {name!r}. {_REMEDY}")
    if len(values) < len(parameters) or len(parameters) == len(shapes):
        _check_data(factorisation)
    rows = []
    for name, shape in shapes.items():
        value = values[name]
        n_leading = value.ndim - len(shape)
        if value.shape[max(0, n_leading) :] != tuple(shape):
            raise _mismatch(shapes, f"the shape {value.shape} for {name}")
        if not np.isfinite(value).all():
            raise ValueError(f"predict needs finite numbers, and {name} holds NaN or an infinity.")
        rows.append(value.reshape(*value.shape[:n_leading], math.prod(shape)))
    batch = np.broadcast_shapes(*(row.shape[:-1] for row in rows))
    return np.concatenate([np.broadcast_to(r, (*batch, r.shape[-1])) for r in rows], axis=-1)


def as_results(factorisation: Factorisation, outputs: Array) -> Any:
    """Return `outputs` (..., m) split into the simulator's results, each in its own shape.

    Named results come as a dict. Otherwise one result comes as an array, and several as a list.
    """
    columns = split(np.arange(outputs.shape[-1]), factorisation.output_shapes or ())
    results = [outputs[..., each] for each in columns]
    if (names := factorisation.simulator.names).has_named_outputs:
        return dict(zip(names.outputs, results, strict=True))
    results = results[: len(factorisation.partition.read)]
    return results[0] if len(results) == 1 else results


def _accepted_arguments(factorisation: Factorisation) -> dict[str, Variable]:
    """Return the tensor for each argument that `predict` accepts, by name.

    If one Op takes all the inputs, these are its arguments, data included. Otherwise they are the
    simulator's inputs.
    """
    partition = factorisation.partition
    inputs = dict(zip(factorisation.simulator.names.inputs, partition.inputs, strict=True))
    node, *others = {output.owner for output in partition.outputs}
    data = [tensor for tensor in node.inputs if tensor not in partition.inputs]
    if others or not all(isinstance(root, Constant) for root in graph_inputs(data)):
        return inputs
    if op := blackbox_of(node):
        return dict(zip(op.arguments.names, node.inputs, strict=True))
    names = {tensor: name for name, tensor in inputs.items()}
    return {names.get(v, f"argument {place}"): v for place, v in enumerate(node.inputs, start=1)}


def _value(data: Variable) -> Array:
    return data.data if isinstance(data, Constant) else data.eval()


def _is_same(given: Array, known: Array) -> bool:
    """Return whether `given` equals `known` to six digits, along any leading axes."""
    is_alike = given.size and given.shape[given.ndim - np.ndim(known) :] == np.shape(known)
    return bool(is_alike) and np.allclose(given, known, rtol=1e-6, atol=0, equal_nan=True)


def _check_data(factorisation: Factorisation) -> None:
    """Raise if the simulator now reads other data. New observations do no harm."""
    old = factorisation.simulator.data_key
    if factorisation.is_stale() and factorisation.again().simulator.data_key != old:
        raise ValueError(
            f"pm.set_data has changed the data in the simulator's arguments. {_REMEDY}"
        )


def _mismatch(shapes: Mapping[str, Sequence[int]], given: str) -> ValueError:
    wanted = ", ".join(f"{name} of shape {tuple(shape)}" for name, shape in shapes.items())
    return ValueError(
        f"predict takes {len(shapes)} arguments, with any leading axes: {wanted}. They go by "
        f"keyword, or in the order that the function declares. It was given {given}."
    )
