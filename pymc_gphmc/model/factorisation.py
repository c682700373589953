"""Split a model's log density at its simulator, into functions of flat arrays."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_gphmc.common.compat import compile_function
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.batched import Batched
from pymc_gphmc.model.digests import data_key
from pymc_gphmc.model.forward import interpreted, positions_in, tolerant
from pymc_gphmc.model.graph import cut_at, data_as_constants, is_float, model_graph
from pymc_gphmc.model.layout import Layout, split
from pymc_gphmc.model.levels import categorical_variables
from pymc_gphmc.model.naming import arranged
from pymc_gphmc.model.opaque import opaque_nodes
from pymc_gphmc.model.partition import descendants, partition_graph, values_behind
from pymc_gphmc.model.starts import Initvals, initial_point, prior_draws, simulated_variables
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.runs.names import Names, Shape

Emulate: TypeAlias = str | Variable | Sequence[str | Variable] | None

_MAX_JACOBIAN = 20_000  # entries in the largest Jacobian that is kept with every run


class Factorisation:
    """A log density written as `before(x) + after(x, z)`, where `z = simulator(u(x))`.

    Everything but the simulator is the model's own: it is differentiable and cheap, and takes B
    rows at once. The exploration and the chains know a model through this class alone, and never
    read its graph.

    `like` holds the names of earlier runs, which decide the order of the inputs and of the outputs.
    A stochastic simulator is cut at the log-likelihood, unless `as_called` asks for the outputs
    that the simulator itself returns.

    Attributes
    ----------
    before : Batched
        Maps positions (B, D) to the inputs u (B, d) and the log density that needs no call (B,).
    pullback : Batched
        Maps positions and cotangents (B, d) to the gradients (B, D) of that log density and of
        cotangent . u.
    after : Batched
        Maps positions and outputs z (B, m) to the rest of the log density (B,), and its gradients
        (B, D) and (B, m). `bind` compiles it from the outputs' shapes, which may cost a call.
    subject : str
        What is emulated, in words.
    read_variables : list of str
        The value variables that the simulator reads.
    discrete_inputs : list of str
        The integers among the `read_variables`. They move with the continuous variables.
    joint : ndarray of shape (D,)
        A mask of the coordinates that are proposed together: the continuous ones, and those of the
        `discrete_inputs`.
    categorical : ndarray of shape (D,)
        A mask of the coordinates whose values are categories, and have no order.
    free_rvs, prior_data : list, dict
        The free variables and the data in their priors, as they were when the model was factorised.
    has_simulated_prior : bool
        Whether a prior depends on the simulator, so that an initial point costs a call.
    """

    before: Batched
    pullback: Batched
    after: Batched

    def __init__(
        self,
        model: pm.Model,
        emulate: Emulate = None,
        initvals: Initvals | None = None,
        like: Names | None = None,
        *,
        as_called: bool = False,
    ) -> None:
        point = initial_point(model, initvals)
        self.model = model
        self.emulate = emulate
        self.layout = Layout.of(point)
        self.initial = self.layout.flatten(point)
        at_loglik = isinstance(emulate, str) and emulate == "loglik"
        self.graph = model_graph(
            model, self.layout, [] if at_loglik else _chosen_tensors(model, emulate)
        )
        start = list(point.values())
        partition = partition_graph(self.graph, start, at_loglik=at_loglik, as_called=as_called)
        self.partition, names = arranged(partition, like)
        if emulate is not None and not at_loglik and not self._reads_chosen():
            raise ValueError(
                f"emulate={emulate!r} does not lie between the model's free variables and its log "
                "density. Choose a tensor that the likelihood is computed from, or 'loglik'."
            )
        self.subject = self.partition.subject
        if names.has_named_outputs:
            self.subject += ": " + textwrap.shorten(", ".join(names.outputs), 200)
        self.simulator = GraphSimulator(self.partition, names)
        read, _ = values_behind(self.graph.values, self.partition.inputs)
        self.read_variables = [v.name for v in read]
        self.discrete_inputs = [v.name for v in read if not is_float(v)]
        self.joint = self.layout.continuous | self.layout.mask(self.discrete_inputs)
        self.categorical = self.layout.mask(categorical_variables(model))
        self.has_simulated_prior = bool(simulated_variables(model))
        self.output_ndims = [output.ndim for output in self.partition.outputs]
        self.output_shapes: tuple[Shape, ...] | None = None
        self._model_as_factorised = self._model_digest()
        self.free_rvs = [*model.free_RVs]
        self.prior_data = data_as_constants(model.free_RVs)
        self._position = pt.tensor("position", dtype="float64", shape=(self.layout.size,))

    def compile(self) -> "Factorisation":
        """Compile `before` and `pullback`, and return `self`.

        The constructor leaves this undone, so that quick checks of the cut can fail first.
        """
        if hasattr(self, "before"):
            return self
        x = self._position
        n_inputs = self.simulator.n_inputs
        before, *inputs = self._of_position([self.partition.before, *self.partition.inputs])
        parts = [tensor.astype("float64").ravel() for tensor in inputs]
        u = pt.specify_shape(pt.concatenate(parts), n_inputs) if parts else pt.zeros(0)
        cotangent = pt.tensor("cotangent", dtype="float64", shape=(n_inputs,))
        self.before = Batched([x], [u, before], [(n_inputs,), ()])
        costs = before, (cotangent * u).sum()
        self.pullback = Batched([x, cotangent], costs, [x.type.shape] * 2, _position_gradients)
        return self

    def bind(self, output_shapes: tuple[Shape, ...]) -> None:
        """Compile `after` for outputs of these shapes."""
        self.output_shapes = output_shapes
        x, z, [after] = self._of_position_and_outputs([self.partition.after])
        self.after = Batched([x, z], [after], [(), x.type.shape, z.type.shape], _with_gradients)

    def quantities(self, positions: Array, outputs: Iterable[Array]) -> dict[str, Array]:
        """Return the trace's variables (B, ...) by name, given `outputs` at each position.

        The variables in `quantities_needing_calls` are left out.
        """
        names, function = self._quantities
        rows = (
            [value.copy() for value in values]  # A view would keep all the outputs alive.
            for values in map(function, positions, outputs)
        )
        return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))

    @property
    def quantities_needing_calls(self) -> list[str]:
        """The names of the trace's variables that need a call even when the outputs are known."""
        quantities = self.graph.quantities.items()
        return [name for name, each in quantities if opaque_nodes([each], self.partition.outputs)]

    @property
    def has_recorded_outputs(self) -> bool:
        """Whether any of the trace's variables is computed from the outputs."""
        return not set(self.partition.outputs).isdisjoint(ancestors(self.graph.quantities.values()))

    @cached_property
    def _quantities(self) -> tuple[list[str], Callable[[Array, Array], list[Array]]]:
        """The names of the trace's variables that need no call, and a function for their values."""
        named = dict(self.graph.quantities)
        for name in self.quantities_needing_calls:
            del named[name]
        x, z, tensors = self._of_position_and_outputs(list(named.values()))
        return list(named), compile_function([x, z], tensors)

    @property
    def observed(self) -> dict[str, Array]:
        """The data of each observed variable whose `replicates` can be drawn without a call.

        A variable is also left out if its density reads the outputs but its random graph does not,
        since its random function may well call the simulator.
        """
        outputs = self.partition.outputs
        expensive = descendants(outputs, self.graph.factors).union(ancestors(outputs))
        pairs = zip(self.graph.replicates.items(), self.graph.likelihoods, strict=False)
        names = [
            name
            for (name, replicate), term in pairs
            if not opaque_nodes([replicate], outputs)
            and (term not in expensive or not set(outputs).isdisjoint(ancestors([replicate])))
        ]
        data = interpreted([], [self.graph.observed[name] for name in names])()
        return dict(zip(names, data, strict=True))

    def replicates(
        self, positions: Array, outputs: Iterable[Array], rng: np.random.Generator
    ) -> dict[str, Array]:
        """Return new data (B, ...) like the `observed`, given `outputs` at each position."""
        data = self.observed
        x, z, tensors = self._of_position_and_outputs([self.graph.replicates[n] for n in data])
        functions = [
            tolerant(interpreted([x, z], [tensor], rng), each.shape)
            for tensor, each in zip(tensors, data.values(), strict=True)
        ]
        rows = ([draw(*row) for draw in functions] for row in zip(positions, outputs, strict=True))
        return dict(zip(data, map(np.array, zip(*rows, strict=True)), strict=True))

    def positions_in(self, trace: Any, others: Array, rng: np.random.Generator) -> Array:
        """Return positions at random draws of a trace, with `others` filling in what it lacks."""
        return positions_in(trace, self.model, self.layout, others, rng)

    @property
    def signature(self) -> dict[str, str]:
        """The variables and the simulator, which two models must share to share a surrogate."""
        variables = zip(self.layout.names, self.layout.shapes, strict=True)
        return {
            "variables": ", ".join(f"{name}{list(shape) or ''}" for name, shape in variables),
            "simulator": f"{self.simulator.name} with {self.simulator.n_inputs} inputs",
        }

    @property
    def key(self) -> str:
        """A hash of the model's variables and numbers, which is the same on any processor."""
        return digest(
            data_key(self.graph.factors, self.simulator.names.arguments), repr(self.signature)
        )

    def offers_jacobian(self, n_outputs: int) -> bool:
        """Return whether the simulator claims a Jacobian that can be used.

        A Jacobian cannot be used if it is too large to keep, or if any input is discrete.
        """
        is_small = n_outputs * self.simulator.n_inputs <= _MAX_JACOBIAN
        return is_small and not self.discrete_inputs and self.simulator.offers_jacobian(n_outputs)

    def prior_draws(self, n: int, rng: np.random.Generator) -> Array:
        """Return positions (n, D) from the prior, or near `initial` where it cannot be drawn from.

        Discrete variables that the simulator does not read keep their initial values.
        """
        draws = prior_draws(self.model, self.layout, self.initial, n, rng)
        centre = np.where(np.isfinite(self.initial), self.initial, 0.0)
        draws = np.where(np.isfinite(draws), draws, centre + rng.uniform(-1, 1, draws.shape))
        return np.where(self.joint, self.layout.rounded(draws), self.initial)

    def function_of(self, tensors: list[Variable]) -> Batched:
        """Return a function from positions (B, D) to the values of some cheap `tensors`."""
        x = self._position
        tensors = self._of_position(tensors)
        return Batched(
            [x], tensors, [each.shape for each in interpreted([x], tensors)(self.initial)]
        )

    def other_starts(self) -> list[Array]:
        """Return PyMC's default initial point in a list, if `initvals` has displaced it.

        The list is empty otherwise, and also if the default point would cost a call.
        """
        if self.has_simulated_prior:
            return []
        default = self.layout.flatten(initial_point(self.model, None))
        return [] if np.array_equal(default, self.initial) else [default]

    def is_stale(self) -> bool:
        """Return whether the model's data or variables have changed since it was factorised."""
        return self._model_digest() != self._model_as_factorised

    def again(self, model: pm.Model | None = None) -> "Factorisation":
        """Return a new factorisation that orders its inputs and outputs as this one does.

        The new one is of `model` or, by default, of this model as it is now. It can use the same
        runs.
        """
        return Factorisation(model or self.model, self.emulate, like=self.simulator.names)

    def _reads_chosen(self) -> bool:
        """Return whether the chosen tensors lie between the free variables and the log density."""
        varying = descendants(self.graph.values, self.graph.factors)
        return bool(self.graph.chosen) and varying.issuperset(self.graph.chosen)

    def _of_position(self, tensors: list[Variable]) -> list[Variable]:
        """Return `tensors` rewritten in terms of the flat position."""
        values = _cast_stand_ins(split(self._position, self.layout.shapes), self.graph.values)
        return graph_replace(tensors, values, strict=False)

    def _of_position_and_outputs(
        self, tensors: list[Variable]
    ) -> tuple[Variable, Variable, list[Variable]]:
        """Return a flat position, flat outputs, and `tensors` rewritten in terms of those two."""
        assert self.output_shapes is not None
        z = pt.tensor("outputs", dtype="float64", shape=(sum(map(math.prod, self.output_shapes)),))
        outputs = _cast_stand_ins(split(z, self.output_shapes), self.partition.outputs)
        return self._position, z, self._of_position(cut_at(tensors, outputs))

    def _model_digest(self) -> str:
        terms = {variable.name for variable in self.model.basic_RVs + self.model.potentials}
        return digest(*sorted(terms), *(data.get_value() for data in self.graph.data))


def _position_gradients(inputs: Sequence[Variable], costs: Sequence[Variable]) -> list[Variable]:
    return [pt.grad(cost.sum(), inputs[0], disconnected_inputs="ignore") for cost in costs]


def _with_gradients(inputs: Sequence[Variable], costs: Sequence[Variable]) -> list[Variable]:
    """Return the log density and its gradients, with zero for any entry that is NaN.

    One harmless output, such as a Poisson rate of zero, must not spoil the whole gradient.
    """
    gradients = pt.grad(costs[0].sum(), list(inputs), disconnected_inputs="ignore")
    return [*costs, *(pt.switch(pt.isnan(gradient), 0.0, gradient) for gradient in gradients)]


def _cast_stand_ins(parts: list[Variable], like: list[Variable]) -> dict[Variable, Variable]:
    """Return a map from each tensor in `like` to its float64 part, cast to the tensor's dtype."""
    return {
        tensor: (part if is_float(tensor) else _safe_round(part)).astype(tensor.dtype)
        for part, tensor in zip(parts, like, strict=True)
    }


def _safe_round(part: Variable) -> Variable:
    """Return `part` rounded, with zero for the NaN or huge values of a diverged trajectory."""
    return pt.round(pt.switch(pt.abs(part) < 2.0**62, part, 0.0))


def _chosen_tensors(model: pm.Model, emulate: Emulate) -> list[Variable]:
    """Return the model's tensors that `emulate` names, or raise if one cannot be emulated."""
    items = emulate if isinstance(emulate, list | tuple) else [] if emulate is None else [emulate]
    tensors = [model.named_vars.get(item) if isinstance(item, str) else item for item in items]
    if not all(isinstance(tensor, Variable) for tensor in tensors):
        raise ValueError(
            f"emulate={emulate!r} is not in the model. Give 'loglik', a tensor of the model "
            "or the name of a Deterministic."
        )
    for item, tensor in zip(items, tensors, strict=True):
        if tensor in model.basic_RVs or (
            isinstance(item, str) and tensor not in model.deterministics
        ):
            raise ValueError(
                f"emulate={item!r} is not a Deterministic. Give 'loglik', or a Deterministic or "
                "tensor that lies between the model's free variables and its log density."
            )
    return tensors
