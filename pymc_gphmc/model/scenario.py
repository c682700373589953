"""Variables of a model under new conditions, cut at the simulator that they depend on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_gphmc._types import Array
from pymc_gphmc.model.forward import draws_of, forward
from pymc_gphmc.model.graph import cut_at, frozen_data, plain, simplified
from pymc_gphmc.model.layout import split
from pymc_gphmc.model.naming import arranged
from pymc_gphmc.model.opaque import op_name, opaque_nodes
from pymc_gphmc.model.partition import cut_around
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.simulator.names import Names, Shape, distinct, fits


class Scenario:
    """The variables called `names`, at every draw of a trace, for any outputs of the simulator.

    Attributes
    ----------
    simulator : GraphSimulator
    inputs : ndarray of shape (n, d)
        Its inputs at each draw.
    unfitted : list of Variable
        The random variables that it reads and the trace lacks. They are drawn once, given the rest.
    """

    def __init__(
        self,
        model: pm.Model,
        names: Sequence[str],
        trace: Any,
        like: Names | None,
        rng: np.random.Generator,
    ) -> None:
        tensors = [plain(model[name]) for name in names]
        draws = draws_of(model.free_RVs, trace)
        nodes = opaque_nodes(tensors, draws)
        read = set(ancestors([tensor for node in nodes for tensor in node.inputs], draws))
        self.unfitted = [rv for rv in model.basic_RVs if rv in read and rv not in draws]
        _check(draws, self.unfitted, names, is_simulated=not read.isdisjoint(model.basic_RVs))
        if self.unfitted:
            draws |= zip(self.unfitted, forward(self.unfitted, draws, rng), strict=True)
        values = {
            rv: pt.tensor(rv.name, shape=each.shape[1:], dtype=rv.dtype)
            for rv, each in draws.items()
        }
        self._draws = dict(zip(values.values(), draws.values(), strict=True))
        fixed = {rv: rv.type.filter_variable(value) for rv, value in values.items()}
        tensors = cut_at(tensors, stand_ins := {rv: rv.type() for rv in draws})
        fixed = {stand_ins[rv]: value for rv, value in fixed.items()} | frozen_data(tensors)
        tensors = simplified(graph_replace(tensors, fixed, strict=False))
        self._variables = dict(zip(names, tensors, strict=True))
        first = [each[0].astype(rv.dtype) for rv, each in draws.items()]
        self._cut, arrangement = arranged(cut_around([*self._draws], tensors, [], first), like)
        self.simulator = GraphSimulator(self._cut, arrangement)
        parts = forward(self._cut.inputs, self._draws, rng)
        self.inputs = np.hstack([part.reshape(len(part), -1) for part in parts], dtype=float)

    @property
    def result_names(self) -> list[str]:
        """A result of the simulator that has no name takes its variable's, or its function's."""
        variables = {tensor: name for name, tensor in self._variables.items()}
        results = zip(self.simulator.names.outputs, self._cut.outputs, strict=True)
        return distinct(name or variables.get(v) or op_name(v.owner.op) for name, v in results)

    def results(self, outputs: Array, shapes: Sequence[Shape]) -> dict[str, Array]:
        """The simulator's results (n, ...) by name, from its `outputs` (n, m) at every draw."""
        columns = split(np.arange(outputs.shape[1]), shapes)
        return dict(zip(self.result_names, (outputs[:, each] for each in columns), strict=True))

    def variables(self, results: Sequence[Array], rng: np.random.Generator) -> dict[str, Array]:
        """Each variable's values (n, ...), given those `results`."""
        given = self._draws | dict(zip(self._cut.outputs, results, strict=True))
        arrays = forward([*self._variables.values()], given, rng)
        return dict(zip(self._variables, arrays, strict=True))

    def readers(self, shapes: Sequence[Shape]) -> list[list[str]]:
        """For each output, the names of the variables that are computed from its result."""
        outputs = self._cut.outputs
        behind = {name: set(ancestors([v], outputs)) for name, v in self._variables.items()}
        names = [[name for name in behind if result in behind[name]] for result in outputs]
        return [each for each, shape in zip(names, shapes, strict=True) for _ in np.ndindex(shape)]


def _check(
    draws: dict[Variable, Array],
    unfitted: list[Variable],
    names: Sequence[str],
    *,
    is_simulated: bool,
) -> None:
    if not draws:
        raise ValueError("The trace has none of the model's free variables. They go by name.")
    for rv, each in draws.items():
        if not fits(each.shape[1:], rv.type.shape):
            raise ValueError(
                f"{rv.name} has the shape {each.shape[1:]} in the trace, and {rv.type.shape} in "
                "the model. For new values, give the model a variable with another name."
            )
    if not is_simulated:
        raise ValueError(
            f"No simulator lies between the trace's variables and {list(names)}, so there is "
            "nothing to emulate. Use pm.sample_posterior_predictive."
        )
    for rv in unfitted:
        if opaque_nodes([rv], draws):
            raise ValueError(
                f"{rv.name} is random, and passes from one simulator to another. Forecast it "
                "first, or write it as a Deterministic of a new standard normal variable."
            )
