"""Name a cut's inputs and outputs, and put them in the order of earlier runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from pytensor.graph import Apply, Variable

from pymc_gphmc.model.coords import Labelled, tensor_coords
from pymc_gphmc.model.opaque import blackbox_of, core, op_name, opaque_nodes
from pymc_gphmc.model.partition import Cut
from pymc_gphmc.runs.names import Coords, Names, distinct

AnyCut = TypeVar("AnyCut", bound=Cut)


def names_of(cut: Cut) -> Names:
    """Return the names and coords of a cut's inputs and outputs.

    An input takes the name of the blackbox's argument that it is, or else of the model's variable.
    """
    nodes = list(filter(blackbox_of, opaque_nodes(cut.outputs, cut.inputs)))
    last = {output.owner for output in cut.read}
    by_last = _argument_names([node for node in nodes if {node} == last])
    by_any = _argument_names(nodes)
    inputs = [by_last.get(v) or v.name or by_any.get(v, "input") for v in cut.inputs]
    outputs = list(map(_result_name, cut.outputs))
    if any(outputs):
        pairs = zip(outputs, cut.outputs, strict=True)
        outputs = distinct(key or op_name(tensor.owner.op) for key, tensor in pairs)
    arguments = [core(node.op).arguments for node in nodes if set(nodes) == last]
    names = Names(
        inputs=dict(zip(distinct(inputs), cut.input_shapes, strict=True)),
        outputs=outputs,
        arguments=arguments[0].names if len(arguments) == 1 else (),
        is_ordered=all(each.is_ordered for each in arguments),
    )
    return replace(
        names,
        input_coords=_coords(names.inputs, cut.inputs, cut.labelled),
        output_coords=_coords(names.results, cut.outputs, cut.labelled),
    )


def arranged(cut: AnyCut, like: Names | None) -> tuple[AnyCut, Names]:
    """Return `cut` and its names, reordered to match the earlier runs that `like` describes.

    The earlier runs may have the same names in another order. They may also lack the results that
    only other blackboxes read, which are then dropped. Results that have names are always kept.
    """
    names = names_of(cut)
    if like is None:
        return cut, names
    if not names.has_named_outputs and len(like.outputs) < len(cut.outputs):
        cut = replace(cut, outputs=cut.read, n_inner=0)
        names = names_of(cut)
    inputs = order(list(names.inputs), list(like.inputs))
    outputs = order(names.outputs, like.outputs)
    cut = replace(
        cut,
        inputs=[cut.inputs[i] for i in inputs],
        input_shapes=[cut.input_shapes[i] for i in inputs],
        outputs=[cut.outputs[i] for i in outputs],
    )
    listed = list(names.inputs.items())
    return cut, replace(
        names,
        inputs=dict(listed[i] for i in inputs),
        outputs=[names.outputs[i] for i in outputs],
        arguments=[names.arguments[i] for i in order(names.arguments, like.arguments)],
        columns=like.columns,
    )


def order(names: Sequence[str], earlier: Sequence[str]) -> list[int]:
    """Return the indices that put `names` in the `earlier` order.

    The order is left as it is unless both hold the same distinct names.
    """
    if len(set(names)) == len(names) and sorted(names) == sorted(earlier):
        return list(map(list(names).index, earlier))
    return list(range(len(names)))


def arguments_in_order(node: Apply, earlier: Sequence[str]) -> list[Variable]:
    """Return the inputs of `node`, in the `earlier` order of their names if it is a blackbox."""
    if not (op := blackbox_of(node)):
        return node.inputs
    return [node.inputs[i] for i in order(op.arguments.names, earlier)]


def _coords(names: Iterable[str], tensors: list[Variable], labelled: Labelled) -> dict[str, Coords]:
    pairs = zip(names, tensors, strict=True)
    return {name: coords for name, v in pairs if any(coords := tensor_coords(v, labelled))}


def _argument_names(nodes: Sequence[Apply]) -> dict[Variable, str]:
    """Return the name of the first blackbox argument for which each tensor is passed."""
    names: dict[Variable, str] = {}
    for node in nodes:
        for tensor, name in zip(node.inputs, core(node.op).arguments.names, strict=True):
            names.setdefault(tensor, name)
    return names


def _result_name(output: Variable) -> str:
    """Return the name that a blackbox gives this result, or "" if it has none."""
    op = output.owner and blackbox_of(output.owner)
    return op.keys[output.index] if op else ""
