"""Compute a model's variables under new conditions, given the outputs of its simulator."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.coords import labelled_tensors
from pymc_gphmc.model.forward import (
    by_label,
    draws_of,
    forward,
    lacks_labels,
    posterior_of,
    row_function,
)
from pymc_gphmc.model.graph import cut_at, data_as_constants, plain, simplified
from pymc_gphmc.model.layout import split
from pymc_gphmc.model.levels import categorical_variables, nominal_inputs
from pymc_gphmc.model.naming import arranged
from pymc_gphmc.model.opaque import op_name, opaque_nodes
from pymc_gphmc.model.partition import cut_around, descendants
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.runs.names import Names, Shape, distinct, fits, labels


class Scenario:
    """The variables called `names` at every draw of a trace, as a function of the outputs.

    Attributes
    ----------
    simulator : GraphSimulator
    inputs : ndarray of shape (n, d)
        The simulator's inputs at each draw.
    is_nominal : ndarray of shape (d,)
        A mask of the inputs that are categories, and have no order.
    unfitted : list of Variable
        The random variables that the simulator reads and the trace lacks. They are drawn once for
        each draw of the trace, given the other variables.
    fitted : list of str
        The free variables whose draws are the trace's.
    outdated : list of str
        The variables whose draws are ignored, since the data in their priors have changed.
    noise_free_sources : list of (str, bool)
        For each array that `noise_free_values` returns, the name of its variable and whether it is
        a step function of the outputs.
    """

    def __init__(
        self,
        model: pm.Model,
        names: Sequence[str],
        trace: Any,
        like: Names | None,
        rng: np.random.Generator,
    ) -> None:
        self.names = names
        tensors = [plain(model[name]) for name in names]
        draws = _fitted_draws(model, tensors, trace)
        outdated = descendants(_changed_data(model, trace), [*draws])
        draws, fitted = {rv: each for rv, each in draws.items() if rv not in outdated}, draws
        self.fitted = [rv.name for rv in draws]
        needed = set(ancestors(tensors, draws))
        self.outdated = [rv.name for rv in fitted if rv in needed and rv in outdated]
        nodes = opaque_nodes(tensors, draws)
        read = set(ancestors([tensor for node in nodes for tensor in node.inputs], draws))
        self.unfitted = [rv for rv in model.basic_RVs if rv in read and rv not in draws]
        _check_can_forecast(
            draws, self.unfitted, names, is_simulated=not read.isdisjoint(model.basic_RVs)
        )
        if self.unfitted:
            posterior = posterior_of(trace)
            n_draws = posterior.sizes["chain"] * posterior.sizes["draw"]
            given = draws or {pt.lscalar(): np.arange(n_draws)}
            draws |= zip(self.unfitted, forward(self.unfitted, given, rng), strict=True)
        values = {rv: pt.TensorType(rv.dtype, x.shape[1:])(rv.name) for rv, x in draws.items()}
        self._draws = dict(zip(values.values(), draws.values(), strict=True))
        fixed = {rv: rv.type.filter_variable(value) for rv, value in values.items()}
        tensors = cut_at(tensors, stand_ins := {rv: rv.type() for rv in draws})
        fixed = {stand_ins[rv]: value for rv, value in fixed.items()} | data_as_constants(tensors)
        tensors = simplified(graph_replace(tensors, fixed, strict=False))
        self._variables = dict(zip(names, tensors, strict=True))
        first = [each[0].astype(rv.dtype) for rv, each in draws.items()]
        labelled = labelled_tensors(model, {v.name: v for v in self._draws} | self._variables)
        cut = replace(cut_around([*self._draws], tensors, [], first), labelled=labelled)
        self._cut, arrangement = arranged(cut, like)
        self.simulator = GraphSimulator(self._cut, arrangement)
        self.inputs = _as_matrix(forward(self._cut.inputs, self._draws, rng))
        categories = [each for rv, each in draws.items() if rv.name in categorical_variables(model)]
        self.is_nominal = nominal_inputs(self.inputs, _as_matrix([self.inputs[:, :0], *categories]))
        self._noise_free_tensors = []
        self.noise_free_sources = []
        for name, variable in self._variables.items():
            for tensor, is_step in _before_noise(variable, self._cut.outputs):
                self._noise_free_tensors.append(tensor)
                self.noise_free_sources.append((name, is_step))

    @property
    def result_names(self) -> list[str]:
        """A name for each of the simulator's results: its own, its variable's or its function's."""
        variables = {tensor: name for name, tensor in self._variables.items()}
        results = zip(self.simulator.names.outputs, self._cut.outputs, strict=True)
        return distinct(name or variables.get(v) or op_name(v.owner.op) for name, v in results)

    def output_labels(self, shapes: Sequence[Shape]) -> list[str]:
        names = self.simulator.names
        coords = (names.output_coords.get(result, ()) for result in names.results)
        return labels(self.result_names, shapes, dict(zip(self.result_names, coords, strict=True)))

    def is_read(self, shapes: Sequence[Shape]) -> Array:
        """Return a mask (m,) of the outputs in the results that any of the variables reads."""
        behind = set(ancestors(self._variables.values(), self._cut.outputs))
        return np.repeat([v in behind for v in self._cut.outputs], [*map(math.prod, shapes)])

    def results(self, outputs: Array, shapes: Sequence[Shape]) -> dict[str, Array]:
        """Return the simulator's results (n, ...) by name, from its `outputs` (n, m)."""
        columns = split(np.arange(outputs.shape[1]), shapes)
        return dict(zip(self.result_names, (outputs[:, each] for each in columns), strict=True))

    def noise_free_values(self, outputs: Array, shapes: Sequence[Shape]) -> list[Array]:
        """Return the values (n, ...) on which the emulator's error in the variables is measured.

        These are the variables themselves or, for one that is drawn at random given the `outputs`,
        the parameters of its distribution.
        """
        results = zip(self._cut.outputs, self.results(outputs, shapes).values(), strict=True)
        return forward(
            self._noise_free_tensors, self._draws | dict(results), np.random.default_rng(0)
        )

    def variables(
        self,
        outputs: Array,
        allowed: Array,
        shapes: Sequence[Shape],
        rng: np.random.Generator,
        draws: Array | None = None,
    ) -> dict[str, Array]:
        """Return each variable's values (n, ...), given `outputs` (n, m) at these `draws`, or all.

        If the model refuses an output, as it would a negative rate, that column is taken from
        `allowed` instead.
        """
        function = row_function(
            [*self._variables.values()], [*self._draws, *self._cut.outputs], rng
        )

        def at(row: int, z: Array) -> list[Array]:
            draw = row if draws is None else draws[row]
            return function(*(each[draw] for each in self._draws.values()), *split(z, shapes))

        outputs = outputs.copy()
        excess = np.nan_to_num(np.abs(outputs - allowed))
        for column in np.flatnonzero(excess.any(axis=0)):
            probe = allowed[row := int(excess[:, column].argmax())].copy()
            probe[column] = outputs[row, column]
            try:
                at(row, probe)
            except ValueError:
                outputs[:, column] = allowed[:, column]
        arrays = zip(*map(at, range(len(outputs)), outputs), strict=True)
        return dict(zip(self._variables, map(np.array, arrays), strict=True))


def _as_matrix(arrays: Sequence[Array]) -> Array:
    """Return arrays (n, ...) flattened and joined into one matrix of n rows."""
    return np.hstack([each.reshape(len(each), each[0].size) for each in arrays], dtype=float)


def _fitted_draws(model: pm.Model, tensors: list[Variable], trace: Any) -> dict[Variable, Array]:
    """Return the trace's draws, or raise if those that `tensors` read lack the model's labels."""
    if not (draws := draws_of(model, trace)):
        raise ValueError("The trace has none of the model's free variables. They go by name.")
    for rv in draws.keys() & {*ancestors(tensors, draws)}:
        if dims := lacks_labels(posterior_of(trace)[rv.name], model):
            raise ValueError(
                f"The model has labels along {dims[0]!r} that {rv.name} lacks in the trace. For "
                "new values, give the model a variable with another name."
            )
    return draws


def _changed_data(model: pm.Model, trace: Any) -> list[Variable]:
    """Return the `pm.Data` in the model's priors that the trace recorded with other values."""
    recorded = getattr(trace, "constant_data", {})
    changed = []
    for data in {*model.data_vars} & {*ancestors(model.free_RVs)}:
        if data.name in recorded:
            old = by_label(recorded[data.name], model).ravel()
            new = np.ravel(data.get_value())
            if old.size != new.size or not np.allclose(old, new, 1e-6, 0, equal_nan=True):
                changed.append(data)
    return changed


def _before_noise(variable: Variable, outputs: list[Variable]) -> list[tuple[Variable, bool]]:
    """Return the variable or, if it is drawn given the `outputs`, the parameters of that draw.

    Each tensor is paired with whether it is a step function of the outputs, as it is when computed
    through a comparison or an integer.
    """
    behind = [*ancestors([variable], outputs)]
    simulated = descendants(outputs, [variable]).intersection(behind)
    computed = simulated.difference(outputs)
    drawn = (v for v in computed if any(isinstance(u.type, RandomType) for u in v.owner.inputs))
    noisy = descendants(drawn, [variable])
    read = {variable, *(v for each in noisy for v in each.owner.inputs)} & simulated - noisy
    tensors = [v for v in behind if v in simulated and hasattr(v.type, "dtype")]
    whole = (v for v in tensors if not v.type.dtype.startswith("float"))
    steps = descendants(whole, [variable])
    return [(v, v in steps) for v in tensors if v in read]


def _check_can_forecast(
    draws: dict[Variable, Array],
    unfitted: list[Variable],
    names: Sequence[str],
    *,
    is_simulated: bool,
) -> None:
    """Raise if the variables cannot be forecast from these `draws`."""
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
