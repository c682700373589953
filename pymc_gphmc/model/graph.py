"""A model's log density as one graph, in which equal subexpressions are one node."""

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
    """Tensors that depend on `values`. The data that the log density reads are frozen into them."""

    values: list[Variable]
    priors: list[Variable]  # a scalar per free variable, Jacobian included
    likelihoods: list[Variable]  # a scalar per observed variable or potential
    quantities: dict[str, Variable]  # what a trace holds
    chosen: list[Variable]  # the tensors that the user asked to emulate
    data: list[SharedVariable]  # where the frozen data came from
    observed: dict[str, Variable]  # each observed variable's data
    replicates: dict[str, Variable]  # and a random tensor of such data as the model would make
    labelled: Labelled  # the quantities and replicates that have coords

    @property
    def factors(self) -> list[Variable]:
        return self.priors + self.likelihoods


class _Mark(Op):
    """An identity that no rewrite knows, so a tensor can be found again in the rewritten graph."""

    __props__ = ()

    def make_node(self, tensor: Variable) -> Apply:
        return Apply(self, [tensor], [tensor.type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = inputs[0].copy()


def model_graph(model: pm.Model, layout: Layout, chosen: Sequence[Variable] = ()) -> ModelGraph:
    """Build the graph of `model`, and follow the `chosen` tensors of the model into it."""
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
    data = frozen_data(factors)
    # To rewrite the replicates as well could change the factors. So only their results go along.
    opaque = {output for node in opaque_nodes(replicates.values()) for output in node.outputs}
    results = [v for v in ancestors(replicates.values()) if v in opaque and not is_random([v])]
    tensors = factors + quantities + results
    outputs, marked = _unmarked(simplified(graph_replace(tensors, fixed | data, strict=False)))
    new = dict(zip(tensors, outputs, strict=True))
    observed = [model.rvs_to_values[model[name]] for name in replicates]
    fixed |= frozen_data([*replicates.values(), *observed]) | {v: new[v] for v in results}
    names = [variable.name for variable in model.free_RVs + model.deterministics]
    traced = dict(zip(names, map(new.__getitem__, quantities), strict=True))
    replicates = dict(zip(replicates, _grafted([*replicates.values()], fixed), strict=True))
    return ModelGraph(
        values=values,
        priors=outputs[: len(model.free_RVs)],
        likelihoods=outputs[len(model.free_RVs) : len(factors)],
        quantities=traced,
        chosen=marked,
        data=list(data),
        observed=dict(zip(replicates, map(plain, _grafted(observed, fixed)), strict=True)),
        replicates=replicates,
        labelled=labelled_tensors(model, traced | replicates),
    )


def is_random(tensors: Sequence[Variable]) -> bool:
    return any(isinstance(root.type, RandomType) for root in graph_inputs(tensors))


def frozen_data(tensors: Sequence[Variable]) -> dict[SharedVariable, Variable]:
    """The data behind `tensors`, each with a constant of its present value."""
    shared = [root for root in graph_inputs(tensors) if isinstance(root, SharedVariable)]
    return {data: _frozen(data) for data in shared if not isinstance(data.type, RandomType)}


def cut_at(tensors: Sequence[Variable], stand_ins: Mapping[Variable, Variable]) -> list[Variable]:
    """`tensors` in terms of `stand_ins`. `graph_replace` fails if one lies behind another."""
    return clone_replace(list(tensors), stand_ins)


def _grafted(tensors: list[Variable], others: Mapping[Variable, Variable]) -> list[Variable]:
    """`tensors` on top of the `others` themselves, which `cut_at` would copy."""
    stand_ins = {old: old.type() for old in others}
    grafts = {stand_ins[old]: new for old, new in others.items()}
    return graph_replace(cut_at(tensors, stand_ins), grafts, strict=False) if tensors else []


def _in_terms_of_values(
    model: pm.Model, chosen: Sequence[Variable]
) -> tuple[list[Variable], list[Variable], dict[str, Variable]]:
    """The terms of `model.logp()`, the traced quantities and the replicates; `chosen` is marked."""
    # PyMC 5 lists an observed variable twice once its posterior predictive has been sampled.
    rvs = list(dict.fromkeys(model.free_RVs + model.observed_RVs))
    originals = rvs + model.potentials + model.deterministics
    marks = {tensor: _Mark()(tensor) for tensor in map(_viewed, chosen)}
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


def _viewed(tensor: Variable) -> Variable:
    """The expression behind a Deterministic, which the model may use in its place."""
    is_view = tensor.owner is not None and isinstance(tensor.owner.op, ViewOp)
    return _viewed(tensor.owner.inputs[0]) if is_view else tensor


def plain(tensor: Variable) -> Variable:
    """A tensor without the dimension names that `pymc.dims` gives it."""
    return getattr(tensor, "values", tensor)


def simplified(outputs: list[Variable]) -> list[Variable]:
    """Settle shapes, turn failed parameter checks into -inf, and merge equal nodes."""
    fgraph = FunctionGraph(outputs=outputs, clone=True, copy_inputs=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(fgraph)
    # Asking for rewrites that are not registered yet would break a later `import pymc.dims`.
    lowering = ["lower_xtensor"] if "pytensor.xtensor" in sys.modules else []
    with pytensor.config.change_flags(cxx=""):  # or each Op on constants is compiled, to run once
        rewrite_graph(fgraph, include=("ShapeOpt", *lowering, "canonicalize", "stabilize"))
    return list(fgraph.outputs)


def _frozen(data: SharedVariable) -> Variable:
    """The data's present value, with a static shape if it is a dense tensor."""
    if type(data.type) is pt.TensorType:
        return data.type.filter_variable(pt.constant(data.get_value()))
    return data.type.make_constant(data.get_value())


def _unmarked(outputs: list[Variable]) -> tuple[list[Variable], list[Variable]]:
    """The graph without its marks, and the tensors that bore them."""
    marks = [v for v in ancestors(outputs) if v.owner and isinstance(v.owner.op, _Mark)]
    fgraph = FunctionGraph(outputs=outputs + marks, clone=False)
    for mark in marks:
        fgraph.replace(mark, mark.owner.inputs[0])
    return list(fgraph.outputs[: len(outputs)]), list(fgraph.outputs[len(outputs) :])
