"""The base class that gives every step method here the interface that `pm.sample` expects."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pymc as pm
from pymc.step_methods import BlockedStep
from pymc.util import get_value_vars_from_user_vars
from pytensor.graph import Variable
from rich.progress import TextColumn
from rich.table import Column

from pymc_gphmc.common.compat import ChainHooks
from pymc_gphmc.common.messages import printable, warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.invocations import calls_made_elsewhere
from pymc_gphmc.model.graph import is_float
from pymc_gphmc.model.opaque import blackbox_of, opaque_nodes
from pymc_gphmc.posterior.evaluations import Evaluation
from pymc_gphmc.posterior.true_density import Batch, TrueDensity, call_counts

Point = dict[str, Array]
Stats = dict[str, Any]
Vars: TypeAlias = Variable | Sequence[Variable] | None

# The type and the shape of a statistic that is one number.
FLOAT: tuple[Any, list[int]] = np.float64, []
INTEGER: tuple[Any, list[int]] = np.int64, []
COMMON_STATS = {
    "lp": FLOAT,
    "acceptance_rate": FLOAT,
    "step_size": FLOAT,
    "n_calls": INTEGER,
    "total_calls": INTEGER,
    "n_reused": INTEGER,
    "n_failures": INTEGER,
    "n_crashes": INTEGER,
    "model_seconds": FLOAT,
}
TRAJECTORY_STATS = {"energy": FLOAT, "diverging": (bool, []), "n_steps": INTEGER}


class _OtherCalls:
    """A counter of other step methods' calls in this process, which reports each call once."""

    def __init__(self) -> None:
        self._counted = 0

    def take(self) -> int:
        """Return the number of calls that were made elsewhere since this was last asked."""
        before = self._counted
        self._counted = calls_made_elsewhere()
        return max(0, self._counted - before)


_OTHER_CALLS = _OtherCalls()


class CountingStep(ChainHooks, BlockedStep):
    """A step method that counts every call, and keeps the current point's true density.

    A subclass sets `_true_density`, and implements `_transition` on flat positions.
    """

    _true_density: TrueDensity
    moves_integers: ClassVar = False
    progress_columns: ClassVar[dict[str, tuple[str, str]]] = {
        "total_calls": ("Calls", "d"),
        "acceptance_rate": ("Accept", ".2f"),
    }

    def __init__(self, vars: Vars, model: pm.Model | None) -> None:
        self.model = pm.modelcontext(model)
        if vars is None:
            vars = self.model.continuous_value_vars
        listed = vars if isinstance(vars, list | tuple) else [vars]
        if not all(isinstance(variable, Variable) for variable in listed):
            raise TypeError(
                f"vars must be variables of the model, not {vars!r:.80}. Give all other "
                "arguments by keyword, such as model= or surrogate=."
            )
        self.vars = get_value_vars_from_user_vars(vars, self.model)
        discrete = [v.name for v in self.vars if not is_float(v)]
        if len(discrete) == len(self.vars) or (discrete and not self.moves_integers):
            raise ValueError(
                f"{type(self).__name__} needs continuous variables, and was given "
                f"{'the discrete ' + ', '.join(discrete) if discrete else 'none'}. Leave discrete "
                "variables out of `vars`: PyMC gives them a step method of their own."
            )
        self._costly = _costly_deterministics(self.model)
        if self._costly:
            warn(
                f"To record {printable(', '.join(self._costly))}, PyMC runs the simulator again at "
                "every draw, tuning included, which at least doubles the cost. Wrap the function "
                "in pymc_gphmc.blackbox, which remembers its results, or leave those names out "
                "with pm.sample(var_names=...). Failing that, pass a small tune: a good "
                "surrogate needs only tune=4."
            )

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # PyMC would pickle every constructor argument, an executor among them.
        return (self.vars,), {"model": self.model}

    def start_chain(self, rng: np.random.Generator) -> None:
        """Reset the step for a new chain, including `tune`, which PyMC does not reliably reset."""
        self.rng = rng
        self.tune = True
        self._here: Evaluation | None = None
        self._returned = b""
        self._iteration = self._total_calls = 0
        self._evaluations: list[Evaluation] = []
        _OTHER_CALLS.take()

    def step(self, point: Point) -> tuple[Point, list[Stats]]:
        """Return the next point and its statistics."""
        layout = self._true_density.factorisation.layout
        position = layout.flatten(point)
        self._iteration += 1
        self._evaluations = []
        position, stats = self._transition(position, position.tobytes() != self._returned)
        values = layout.unflatten(position)
        self._returned = layout.flatten(values).tobytes()
        stats |= call_counts(self._evaluations)
        stats["n_calls"] += _OTHER_CALLS.take()
        self._total_calls += stats["n_calls"]
        return {name: values[name] for name in point}, [stats | {"total_calls": self._total_calls}]

    def _transition(self, position: Array, is_moved: bool) -> tuple[Array, Stats]:
        """Return the next position and its statistics.

        `is_moved` says whether `position` differs from the one that this step last returned.
        """
        raise NotImplementedError

    def _evaluate(self, position: Array, *, jacobian: bool = False) -> Evaluation:
        [evaluation] = self._true_density(Batch(position[None], self._phase, jacobian))
        self._evaluations.append(evaluation)
        return evaluation

    @property
    def _free(self) -> Array:
        """Return a mask of the coordinates that this step moves."""
        return self._true_density.factorisation.layout.mask([each.name for each in self.vars])

    @property
    def _phase(self) -> str:
        return "tune" if self.tune else "sample"

    @classmethod
    def _progressbar_config(cls, n_chains: int = 1) -> tuple[list[TextColumn], Stats]:
        columns = [
            TextColumn(f"{{task.fields[{name}]:{spec}}}", table_column=Column(title, ratio=1))
            for name, (title, spec) in cls.progress_columns.items()
        ]
        return columns, {name: [0] * n_chains for name in cls.progress_columns}

    @classmethod
    def _make_progressbar_update_functions(cls) -> tuple[Callable[[Stats], Stats]]:
        return (lambda stats: {name: stats[name] for name in cls.progress_columns},)


def _costly_deterministics(model: pm.Model) -> list[str]:
    """Return the names of Deterministics that run an opaque Op which does not cache results."""

    def is_costly(variable: Variable) -> bool:
        nodes = opaque_nodes([variable], given=model.basic_RVs)
        return not all(map(blackbox_of, nodes))

    return [variable.name for variable in model.deterministics if is_costly(variable)]
