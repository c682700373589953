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

from pymc_gphmc.model.layout import Layout


@dataclass(frozen=True)
class ModelGraph:
    """Tensors that depend on `values`. The data that the log density reads are frozen into them."""

    values: list[Variable]
    priors: list[Variable]  # a scalar per free variable, Jacobian included
    likelihoods: list[Variable]  # a scalar per observed variable or potential
    quantities: dict[str, Variable]  # what a trace holds
    chosen: list[Variable]  # the tensors that the user asked to emulate
    data: list[SharedVariable]  # where the frozen data came from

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
        factors, quantities = _in_terms_of_values(model, chosen)
    data = [v for v in graph_inputs(factors) if isinstance(v, SharedVariable)]
    if any(isinstance(variable.type, RandomType) for variable in data):
        raise ValueError(
            "The model's log density is random (pm.Simulator or pm.Minibatch, say), so no "
            "Metropolis test on it is exact. Use pm.sample_smc or pm.fit for this model."
        )
    values = [
        pt.tensor(name, shape=shape, dtype=dtype)
        for name, shape, dtype in zip(layout.names, layout.shapes, layout.dtypes, strict=True)
    ]
    outputs = _simplified(factors + quantities, model.value_vars, values, data)
    outputs, marked = _unmarked(outputs)
    names = [variable.name for variable in model.free_RVs + model.deterministics]
    return ModelGraph(
        values=values,
        priors=outputs[: len(model.free_RVs)],
        likelihoods=outputs[len(model.free_RVs) : len(factors)],
        quantities=dict(zip(names, outputs[len(factors) :], strict=True)),
        chosen=marked,
        data=data,
    )


def cut_at(tensors: Sequence[Variable], stand_ins: Mapping[Variable, Variable]) -> list[Variable]:
    """`tensors` in terms of `stand_ins`. `graph_replace` fails if one lies behind another."""
    return clone_replace(list(tensors), stand_ins)


def _in_terms_of_values(
    model: pm.Model, chosen: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """The terms of `model.logp()` and the traced quantities, with `chosen` marked in both."""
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
    others = [_plain(tensor) for tensor in replace_rvs_by_values(others, **maps)]
    terms = transformed_conditional_logp([copy[rv] for rv in rvs], **maps)
    terms += others[: len(model.potentials)]
    return [_plain(term).sum() for term in terms], others[len(model.potentials) :]


def _viewed(tensor: Variable) -> Variable:
    """The expression behind a Deterministic, which the model may use in its place."""
    is_view = tensor.owner is not None and isinstance(tensor.owner.op, ViewOp)
    return _viewed(tensor.owner.inputs[0]) if is_view else tensor


def _plain(tensor: Variable) -> Variable:
    """A tensor without the dimension names that `pymc.dims` gives it."""
    return getattr(tensor, "values", tensor)


def _simplified(
    outputs: list[Variable],
    old_values: list[Variable],
    values: list[Variable],
    data: list[SharedVariable],
) -> list[Variable]:
    """Fix shapes and data, turn failed parameter checks into -inf, and merge equal nodes."""
    replacements = {
        old: old.type.filter_variable(new) for old, new in zip(old_values, values, strict=True)
    }
    replacements |= {variable: _frozen(variable) for variable in data}
    outputs = graph_replace(outputs, replacements, strict=False)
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
