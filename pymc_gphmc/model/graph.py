"""Build a model's log density as one graph, in which equal subexpressions are one node."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import local_check_parameter_to_ninf_switch, replace_rvs_by_values
from pytensor.compile import SharedVariable
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.type import RandomType

from pymc_gphmc.model.coords import Labelled, labelled_tensors
from pymc_gphmc.model.layout import Layout
from pymc_gphmc.model.opaque import opaque_nodes


@dataclass(frozen=True)
class ModelGraph:
    """A model's log density, traced variables and replicates, as tensors of its `values`.

    The data that the log density reads are replaced by constants, so a later `pm.set_data` does not
    change the graph.
    """

    values: list[Variable]
    priors: list[Variable]  # a scalar per free variable, Jacobian included
    likelihoods: list[Variable]  # a scalar per observed variable or potential
    quantities: dict[str, Variable]  # what a trace holds
    chosen: list[Variable]  # the tensors that the user asked to emulate
    data: list[SharedVariable]  # the shared variables that were replaced by constants
    observed: dict[str, Variable]  # each observed variable's data
    replicates: dict[str, Variable]  # a random tensor of new data for each observed variable
    labelled: Labelled  # the quantities and replicates that have coords

    @property
    def factors(self) -> list[Variable]:
        return self.priors + self.likelihoods


class _Mark(Op):
    """An identity Op that no rewrite knows, by which a tensor is found again after rewriting."""

    __props__ = ()

    def make_node(self, tensor: Variable) -> Apply:
        return Apply(self, [tensor], [tensor.type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = inputs[0].copy()


def model_graph(model: pm.Model, layout: Layout, chosen: Sequence[Variable]) -> ModelGraph:
    """Return the graph of `model`, with the counterparts in it of the model's `chosen` tensors."""
    with model:  # A CustomDist may call a blackbox only now.
        factors, quantities, replicates = _in_terms_of_values(model, chosen)
    if is_random(factors):
        raise ValueError(
            "The model's log density is random (pm.Simulator or pm.Minibatch, say), so no "
            "Metropolis test on it is exact. Use pm.sample_smc or pm.fit for this model."
        )
    values = [
        pt.TensorType(dtype, shape)(name)  # pt.tensor takes a name such as U10 for a dtype.
        for name, shape, dtype in zip(layout.names, layout.shapes, layout.dtypes, strict=True)
    ]
    pairs = zip(model.value_vars, values, strict=True)
    fixed = {old: old.type.filter_variable(new) for old, new in pairs}
    data = data_as_constants(factors)
    # Rewriting the replicates along with the factors could change the factors. So only the results
    # of the replicates' opaque Ops are rewritten, and the replicates are then rebuilt on those.
    opaque = {output for node in opaque_nodes(replicates.values()) for output in node.outputs}
    results = [v for v in ancestors(replicates.values()) if v in opaque and not is_random([v])]
    tensors = factors + quantities + results
    outputs, marked = _unmarked(simplified(graph_replace(tensors, fixed | data, strict=False)))
    new = dict(zip(tensors, outputs, strict=True))
    observed = [model.rvs_to_values[model[name]] for name in replicates]
    fixed |= data_as_constants([*replicates.values(), *observed]) | {v: new[v] for v in results}
    names = [variable.name for variable in model.free_RVs + model.deterministics]
    traced = dict(zip(names, map(new.__getitem__, quantities), strict=True))
    replicates = dict(zip(replicates, _rebuilt_on([*replicates.values()], fixed), strict=True))
    return ModelGraph(
        values=values,
        priors=outputs[: len(model.free_RVs)],
        likelihoods=outputs[len(model.free_RVs) : len(factors)],
        quantities=traced,
        chosen=marked,
        data=list(data),
        observed=dict(zip(replicates, map(plain, _rebuilt_on(observed, fixed)), strict=True)),
        replicates=replicates,
        labelled=labelled_tensors(model, traced | replicates),
    )


def is_float(tensor: Variable) -> bool:
    return tensor.dtype.startswith("float")


def is_random(tensors: Sequence[Variable]) -> bool:
    return any(isinstance(root.type, RandomType) for root in graph_inputs(tensors))


def data_as_constants(tensors: Sequence[Variable]) -> dict[SharedVariable, Variable]:
    """Return a map from each shared variable that `tensors` read to a constant of its value."""
    shared = [root for root in graph_inputs(tensors) if isinstance(root, SharedVariable)]
    return {data: _as_constant(data) for data in shared if not isinstance(data.type, RandomType)}


def cut_at(tensors: Sequence[Variable], stand_ins: Mapping[Variable, Variable]) -> list[Variable]:
    """Return a copy of `tensors` in which each key of `stand_ins` is replaced by its value.

    `graph_replace` would fail if one replaced tensor were an ancestor of another.
    """
    return clone_replace(list(tensors), stand_ins)


def _rebuilt_on(tensors: list[Variable], others: Mapping[Variable, Variable]) -> list[Variable]:
    """Return `tensors` rebuilt on the very replacements in `others`, which `cut_at` would copy."""
    stand_ins = {old: old.type() for old in others}
    grafts = {stand_ins[old]: new for old, new in others.items()}
    return graph_replace(cut_at(tensors, stand_ins), grafts, strict=False) if tensors else []


def _in_terms_of_values(
    model: pm.Model, chosen: Sequence[Variable]
) -> tuple[list[Variable], list[Variable], dict[str, Variable]]:
    """Return the log density's factors, the quantities and the replicates, with `chosen` marked."""
    # PyMC 5 lists an observed variable twice once its posterior predictive has been sampled.
    rvs = list(dict.fromkeys(model.free_RVs + model.observed_RVs))
    originals = rvs + model.potentials + model.deterministics
    marks = {tensor: _Mark()(tensor) for tensor in map(_without_views, chosen)}
    copies = graph_replace(originals, marks, strict=False) if marks else originals
    copy = dict(zip(originals, copies, strict=True))
    maps = {
        "rvs_to_values": {copy[rv]: model.rvs_to_values[rv] for rv in rvs},
        "rvs_to_transforms": {copy[rv]: model.rvs_to_transforms[rv] for rv in rvs},
    }
    others = [copy[v] for v in model.potentials + model.free_RVs + model.deterministics]
    others = [plain(tensor) for tensor in replace_rvs_by_values(others, **maps)]
    terms = transformed_conditional_logp([copy[rv] for rv in rvs], **maps)
    terms += others[: len(model.potentials)]
    free = {key: {copy[rv]: each[copy[rv]] for rv in model.free_RVs} for key, each in maps.items()}
    observed = rvs[len(model.free_RVs) :]
    drawn = replace_rvs_by_values([copy[rv] for rv in observed], **free)
    replicates = {rv.name: plain(tensor) for rv, tensor in zip(observed, drawn, strict=True)}
    return [plain(term).sum() for term in terms], others[len(model.potentials) :], replicates


def _without_views(tensor: Variable) -> Variable:
    """Return the expression that a Deterministic wraps, which the model may use in its place."""
    is_view = tensor.owner is not None and isinstance(tensor.owner.op, ViewOp)
    return _without_views(tensor.owner.inputs[0]) if is_view else tensor


def plain(tensor: Variable) -> Variable:
    """Return a tensor without the dimension names that `pymc.dims` gives it."""
    return getattr(tensor, "values", tensor)


def simplified(outputs: list[Variable]) -> list[Variable]:
    """Return `outputs` with shapes inferred, equal nodes merged, and -inf for failed checks."""
    fgraph = FunctionGraph(outputs=outputs, clone=True, copy_inputs=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(fgraph)
    # Asking for rewrites that are not registered yet would break a later `import pymc.dims`.
    lowering = ["lower_xtensor"] if "pytensor.xtensor" in sys.modules else []
    # With a C compiler, each Op on constants would be compiled only to run once.
    with pytensor.config.change_flags(cxx=""):
        rewrite_graph(fgraph, include=("ShapeOpt", *lowering, "canonicalize", "stabilize"))
    return list(fgraph.outputs)


def _as_constant(data: SharedVariable) -> Variable:
    """Return a constant of the data's present value, with a static shape if it is dense."""
    if type(data.type) is pt.TensorType:
        return data.type.filter_variable(pt.constant(data.get_value()))
    return data.type.make_constant(data.get_value())


def _unmarked(outputs: list[Variable]) -> tuple[list[Variable], list[Variable]]:
    """Return the graph's outputs without their marks, and the tensors that were marked."""
    marks = [v for v in ancestors(outputs) if v.owner and isinstance(v.owner.op, _Mark)]
    fgraph = FunctionGraph(outputs=outputs + marks, clone=False)
    for mark in marks:
        fgraph.replace(mark, mark.owner.inputs[0])
    return list(fgraph.outputs[: len(outputs)]), list(fgraph.outputs[len(outputs) :])
