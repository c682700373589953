"""Turn a plain function of NumPy arrays into something to call in a model."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.gradient import grad_not_implemented
from pytensor.graph import Apply, Constant, Variable
from pytensor.tensor import _get_vector_length
from pytensor.tensor.exceptions import ShapeError

from pymc_gphmc._compat import Differentiable, ShapedOp
from pymc_gphmc._types import Array
from pymc_gphmc.simulator.calls import (
    calls_made_elsewhere,
    current_call,
    emulated,
    invocation_key,
    note_call,
)
from pymc_gphmc.simulator.declaration import Declaration
from pymc_gphmc.simulator.memo import Memo
from pymc_gphmc.simulator.routine import Routine, as_result
from pymc_gphmc.simulator.routine_ops import JacobianOp, RoutineOp
from pymc_gphmc.simulator.seeded import Seeded
from pymc_gphmc.simulator.shapes import ResultShape
from pymc_gphmc.simulator.vectorised import call_on_rows, one_row

__all__ = ["BlackBoxOp", "blackbox", "calls_made_elsewhere"]

Shape = tuple[int, ...]

MAX_TIMEOUT = min(1e9, threading.TIMEOUT_MAX - 10)


def blackbox(
    function: Callable[..., Any] | None = None,
    shape: int | Sequence[int | None] | Callable[..., Any] | None = (),
    *,
    gradient: Callable[..., Any] | None = None,
    timeout: float | None = None,
    stochastic: bool = False,
    coarse: Callable[..., Any] | None = None,
    vectorized: bool = False,
) -> Any:
    """Wrap a function of NumPy arrays so that it can be called on a model's variables.

    Also a decorator, as ``@blackbox`` or ``@blackbox(shape=14)``. Results are remembered, so
    Deterministics, ``compute_log_likelihood`` and ``sample_posterior_predictive`` cost no calls
    at points already visited. If the function reads data that then change, wrap it again.

    Parameters
    ----------
    function : callable, optional
        Takes one array per argument, its own to modify, with floats in double precision. Returns
        real numbers of the given shape: a float, list, array or pandas object. To fail, it may
        raise or return NaN. To stop the run, it raises `pymc_gphmc.EvaluationError`. Leave it out
        for a `Campaign`, and name the arguments in the call: ``blackbox(shape=14)(beta=beta)``.
    shape : int, None, tuple of those, or callable, default ()
        The shape of the result. None stands for any length. A callable takes the same arrays as
        the function, and returns the shape: ``lambda rate, times: times.shape``. A length equal
        to that of a ``pm.Data`` argument may follow it through ``pm.set_data``.
    gradient : callable, optional
        Takes the same arguments. Returns for each the derivative of the result, an array of shape
        ``shape + argument.shape``, or None for an argument that is data. With one argument, it
        may return just the array.
    timeout : float, optional
        Seconds allowed for a call. Calls then run in another process, so that a hang or a crash
        in native code is one failed call. The function must survive cloudpickle.
    stochastic : bool
        The function also takes a keyword ``rng``, a new NumPy generator, for all its random
        numbers. It returns the log of an unbiased estimate of a likelihood, or random predictions.
    coarse : callable, optional
        A cheap approximation, with the same arguments and shape. Exploration searches on it, and
        spends calls of `function` only on the difference.
    vectorized : bool
        The function takes a leading batch axis on every argument, and returns one. So do `gradient`
        and `coarse`. ``workers=n`` hands it n rows at once, and a row of NaN is one failure.

    Returns
    -------
    BlackBoxOp
        Call it with variables, ``pm.Data`` or constants, by position.

    Examples
    --------
    >>> infected = blackbox(solve, shape=(14,))(beta, gamma)  # doctest: +SKIP
    """
    if function is None:
        options: dict[str, Any] = {"gradient": gradient, "timeout": timeout, "coarse": coarse}
        options |= {"stochastic": stochastic, "vectorized": vectorized}
        return Declaration(partial(blackbox, shape=shape, **options))
    if not callable(function):
        raise TypeError(f"blackbox needs a function, not {function!r}. Pass a shape as shape=.")
    for name, value in ("gradient", gradient), ("coarse", coarse):
        if not (value is None or callable(value)):
            raise TypeError(f"{name} must be a function or None, not {value!r}.")
    if not (timeout is None or (isinstance(timeout, Real) and 0 < timeout <= MAX_TIMEOUT)):  # type: ignore[operator]
        raise ValueError(
            f"timeout must be a positive number of seconds, at most {MAX_TIMEOUT:,.0f}, not "
            f"{timeout!r}."
        )
    if stochastic and (gradient or coarse):
        raise ValueError("A stochastic blackbox takes no gradient and no coarse model.")
    gradient = one_row(gradient) if gradient and vectorized else gradient
    derivative, cheap = (None if f is None else Routine(f, timeout) for f in (gradient, coarse))
    routine = Routine(Seeded(function) if stochastic else function, timeout)
    return BlackBoxOp(routine, derivative, ResultShape.of(shape), cheap, vectorized)


class BlackBoxOp(Differentiable, ShapedOp, RoutineOp):
    """The Op that `blackbox` returns: it calls the function only for results it has not seen."""

    __props__ = ("token", "shape")

    def __init__(
        self,
        routine: Routine,
        derivative: Routine | None,
        shape: ResultShape,
        coarse: Routine | None,
        is_vectorised: bool,
    ) -> None:
        self.shape, self.coarse, self.is_vectorised = shape, coarse, is_vectorised
        self._shapes_seen: dict[tuple[Shape, ...], Shape] = {}
        self.memo = Memo()
        self.derivative = derivative
        super().__init__(routine, self.memo.token)

    @property
    def is_stochastic(self) -> bool:
        return isinstance(self.routine.function, Seeded)

    def remember(self, args: Sequence[Any], result: Any) -> None:
        """Keep a result that was computed elsewhere, such as on a cluster or in an earlier run."""
        self.routine.note_success()
        self.memo.put([np.asarray(arg) for arg in args], np.asarray(result))

    def make_node(self, *args: Any) -> Apply:
        if not args:
            raise TypeError(f"The blackbox {self.name} needs at least one argument.")
        for routine in filter(None, (self.routine, self.derivative, self.coarse)):
            routine.check_arity(len(args))
        inputs = [_as_argument(arg, self.name) for arg in args]
        if self.is_stochastic and not any(map(_is_continuous, inputs)):
            raise ValueError(
                f"The stochastic blackbox {self.name} needs a continuous variable among its "
                "arguments, as its generator is seeded by them."
            )
        op = self
        if (shape := self.shape.bound_to(inputs)) != self.shape:
            op = copy(self)
            op.shape = shape
        lengths = shape.given([arg.type.shape for arg in inputs])
        return Apply(op, inputs, [pt.tensor(dtype=pytensor.config.floatX, shape=lengths)])

    def compute(self, args: Sequence[Array], dtype: str) -> list[Array]:
        if call := current_call():
            # The gradient of a scan runs its steps again.
            if (key := invocation_key(self, args)) not in call.results:
                answer = partial(call.stand_in, self) if call.stand_in else self._call
                call.results[key] = call.prepared[key] if key in call.prepared else answer(args)
            return [call.results[key].copy()]
        if (known := emulated(self, args)) is not None:
            return [known]
        if (known := self.memo.get(args, dtype)) is None and self.memo.fill():
            known = self.memo.get(args, dtype)
        if known is None:
            note_call()
            return [self._call(args)]
        if not np.isnan(known).any():
            self.routine.note_success()
            self._shapes_seen[tuple(map(np.shape, args))] = known.shape
        return [known]

    def invoke_rows(self, rows: Sequence[Sequence[Array]]) -> list[Array]:
        """Call a vectorised function once, on the arguments of many invocations."""
        results = self._results(self.routine, rows)
        for args, result in zip(rows, results, strict=True):
            self.memo.put(args, result)
        return results

    def invoke_coarse(self, args: Sequence[Array]) -> Array:
        """The coarse model's result, which is never remembered."""
        assert self.coarse is not None
        try:
            return self._results(self.coarse, [args])[0]
        except Exception as error:
            self.forgive(error)
            raise

    def _results(self, routine: Routine, rows: Sequence[Sequence[Array]]) -> list[Array]:
        values = call_on_rows(routine, rows) if self.is_vectorised else map(routine, rows)
        return [
            as_result(value, self.shape.expected(args, value), routine.name)
            for args, value in zip(rows, values, strict=True)
        ]

    def _call(self, args: Sequence[Array]) -> Array:
        try:
            [result] = self._results(self.routine, [args])
        except Exception as error:
            self.forgive(error)
            if (lengths := self.shape_at(args)) is None:
                raise  # Nothing says how many NaNs should stand in.
            result = np.full(lengths, np.nan)
        self._shapes_seen[tuple(map(np.shape, args))] = result.shape
        self.memo.put(args, result)
        return result

    def shape_at(self, args: Sequence[Array]) -> Any:
        """The result's shape, if it is declared or has been seen for arguments like these."""
        lengths = self.shape.expected(args)
        return self._shapes_seen.get(tuple(map(np.shape, args))) if None in lengths else lengths

    def known_lengths(self, node: Apply) -> tuple[int | None, ...]:
        """The result's lengths: freezing the data can settle some that its type leaves open."""
        return self.shape.given([arg.type.shape for arg in node.inputs])

    def output_shapes(self, node: Apply, input_shapes: Any) -> list[tuple[Any, ...]]:
        if None in (lengths := self.known_lengths(node)):
            raise ShapeError(f"Only a call tells the shape of {self.name}.")
        return [lengths]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Any
    ) -> list[Variable]:
        if self.derivative is None:
            hint = "Pass gradient= to blackbox."
            return [grad_not_implemented(self, i, arg, hint) for i, arg in enumerate(inputs)]
        op, axes = JacobianOp(self.derivative, self.token), tuple(range(outputs[0].ndim))
        static = outputs[0].type.shape
        shape = outputs[0].shape if None in static else pt.constant(np.array(static, "int64"))
        return [
            (pt.shape_padright(cotangents[0], arg.ndim) * jacobian).sum(axes)
            for arg, jacobian in zip(inputs, op(shape, *inputs, return_list=True), strict=True)
        ]


@_get_vector_length.register(BlackBoxOp)
def _declared_length(op: BlackBoxOp, result: Variable) -> int:
    """Let `a, b = blackbox(f, shape=2)(x, data)` unpack, even if the data have that length too."""
    if (length := op.shape.lengths[0]) is None:
        raise ValueError(f"The length of {op.name} is not declared, so index its result instead.")
    return length


def _is_continuous(arg: Variable) -> bool:
    return arg.dtype.startswith("float") and not isinstance(arg, Constant | SharedVariable)


def _as_argument(arg: Any, name: str) -> Variable:
    """Convert to a tensor, going through NumPy because PyTensor would make 100 an int8."""
    if not isinstance(arg, Variable):
        with suppress(TypeError, ValueError):
            if (array := np.asarray(arg)).dtype.kind in "biuf":
                arg = array
    with suppress(TypeError, ValueError, NotImplementedError):
        if np.dtype((variable := pt.as_tensor_variable(arg)).dtype).kind in "biuf":
            return variable
    raise TypeError(
        f"The arguments of {name} must be real numbers or variables, not {arg!r:.80}. Bind "
        "anything else to the function first, with functools.partial."
    )
