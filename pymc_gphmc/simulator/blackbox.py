"""Turn a plain function of NumPy arrays into something to call in a model."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph import Apply, Variable

from pymc_gphmc._compat import Differentiable, ShapedOp
from pymc_gphmc._types import Array
from pymc_gphmc.simulator.calls import calls_made_elsewhere, current_results, note_call
from pymc_gphmc.simulator.errors import EvaluationError, ResultError
from pymc_gphmc.simulator.memo import Memo
from pymc_gphmc.simulator.python_op import PythonOp
from pymc_gphmc.simulator.routine import Routine, as_result
from pymc_gphmc.simulator.runs import CallFailed, describe

__all__ = ["BlackBoxOp", "blackbox", "calls_made_elsewhere"]

Shape = tuple[int, ...]


def blackbox(
    function: Callable[..., Any] | None = None,
    shape: int | Sequence[int] = (),
    *,
    gradient: Callable[..., Any] | None = None,
    timeout: float | None = None,
) -> Any:
    """Wrap a function of NumPy arrays so that it can be called on a model's variables.

    Also a decorator, as ``@blackbox`` or ``@blackbox(shape=14)``. Results are remembered, so
    Deterministics, ``compute_log_likelihood`` and ``sample_posterior_predictive`` cost no calls
    at points already visited. If the function reads data that then change, wrap it again.

    Parameters
    ----------
    function : callable
        Takes one array per argument, its own to modify, with floats in double precision. Returns
        real numbers of the given shape: a float, list, array or pandas object. To fail, it may
        raise or return NaN. To stop the run, it raises `pymc_gphmc.EvaluationError`.
    shape : int or tuple of int, default ()
        The shape of the result.
    gradient : callable, optional
        Takes the same arguments. Returns for each the derivative of the result, an array of shape
        ``shape + argument.shape``, or None for an argument that is data. With one argument, it
        may return just the array.
    timeout : float, optional
        Seconds allowed for a call. Calls then run in another process, so that a hang or a crash
        in native code is one failed call. The function must survive cloudpickle.

    Returns
    -------
    BlackBoxOp
        Call it with variables, ``pm.Data`` or constants, by position.

    Examples
    --------
    >>> infected = blackbox(solve, shape=(14,))(beta, gamma)  # doctest: +SKIP
    """
    if function is None:
        return partial(blackbox, shape=shape, gradient=gradient, timeout=timeout)
    if not callable(function):
        raise TypeError(f"blackbox needs a function, not {function!r}. Pass a shape as shape=.")
    if not (gradient is None or callable(gradient)):
        raise TypeError(f"gradient must be a function or None, not {gradient!r}.")
    if not (timeout is None or (isinstance(timeout, Real) and 0 < float(timeout) < math.inf)):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    derivative = None if gradient is None else Routine(gradient, timeout)
    return BlackBoxOp(Routine(function, timeout), derivative, _as_shape(shape))


class RoutineOp(PythonOp):
    """An Op around a `Routine`. An occasional failure gives NaN, except in a simulator's call."""

    __props__ = ("token", "shape")

    def __init__(self, routine: Routine, shape: Shape, token: str) -> None:
        self.routine = routine
        self.shape = shape
        self.token = token
        self.name = routine.name

    def __str__(self) -> str:
        return f"{type(self).__name__}{{{self.name}}}"

    def forgive(self, error: Exception) -> None:
        """Raise, unless NaN may stand in for the call that ended in `error`."""
        is_strict = current_results() is not None
        if is_strict and not isinstance(error, EvaluationError | CallFailed):
            # PyTensor rebuilds what passes through it, garbling some types and warning of others.
            raise CallFailed(describe(error)) from error
        if is_strict or not self.routine.forgive(error):
            raise error


class BlackBoxOp(Differentiable, ShapedOp, RoutineOp):
    """The Op that `blackbox` returns: it calls the function only for results it has not seen."""

    def __init__(self, routine: Routine, derivative: Routine | None, shape: Shape) -> None:
        self.memo = Memo()
        self.derivative = derivative
        super().__init__(routine, shape, self.memo.token)

    def remember(self, args: Sequence[Any], result: Any) -> None:
        """Keep a result that was computed elsewhere, such as on a cluster or in an earlier run."""
        self.routine.note_success()
        self.memo.put([np.asarray(arg) for arg in args], np.reshape(result, self.shape))

    def make_node(self, *args: Any) -> Apply:
        if not args:
            raise TypeError(f"The blackbox {self.name} needs at least one argument.")
        for routine in filter(None, (self.routine, self.derivative)):
            routine.check_arity(len(args))
        output = pt.tensor(dtype=pytensor.config.floatX, shape=self.shape)
        return Apply(self, [_as_argument(arg, self.name) for arg in args], [output])

    def compute(self, args: Sequence[Array], dtype: str) -> list[Array]:
        if (results := current_results()) is not None:
            # The gradient of a scan runs its steps again.
            key = self.token, *((arg.shape, arg.tobytes()) for arg in args)
            if key not in results:
                results[key] = self._call(args)
            return [results[key].copy()]
        if (known := self.memo.get(args, dtype)) is None:
            note_call()
            return [self._call(args)]
        if not np.isnan(known).any():
            self.routine.note_success()
        return [known.reshape(self.shape)]

    def _call(self, args: Sequence[Array]) -> Array:
        try:
            result = as_result(self.routine(args), self.shape, self.name)
        except Exception as error:
            self.forgive(error)
            result = np.full(self.shape, np.nan)
        self.memo.put(args, result)
        return result

    def output_shapes(self, node: Apply, input_shapes: Any) -> list[tuple[Any, ...]]:
        return [self.shape]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Any
    ) -> list[Variable]:
        if self.derivative is None:
            hint = "Pass gradient= to blackbox."
            return [grad_not_implemented(self, i, arg, hint) for i, arg in enumerate(inputs)]
        op = JacobianOp(self.derivative, self.shape, self.token)
        axes = tuple(range(len(self.shape)))
        return [
            (pt.shape_padright(cotangents[0], arg.ndim) * jacobian).sum(axes)
            for arg, jacobian in zip(inputs, op(*inputs, return_list=True), strict=True)
        ]


class JacobianOp(ShapedOp, RoutineOp):
    """A blackbox's derivatives. It takes no cotangent, so one call serves every output."""

    def make_node(self, *args: Variable) -> Apply:
        shapes = [self.shape + arg.type.shape for arg in args]
        outputs = [pt.tensor(dtype=pytensor.config.floatX, shape=shape) for shape in shapes]
        return Apply(self, list(args), outputs)

    def compute(self, args: Sequence[Array], dtype: str) -> list[Array]:
        shapes = [self.shape + arg.shape for arg in args]
        try:
            parts = self._per_argument(self.routine(args), shapes)
        except Exception as error:
            self.forgive(error)
            parts = [None] * len(args)
        return [
            as_result(np.nan if part is None else part, shape, f"{self.name}, for argument {i},")
            for i, (part, shape) in enumerate(zip(parts, shapes, strict=True), start=1)
        ]

    def output_shapes(self, node: Apply, input_shapes: Any) -> list[tuple[Any, ...]]:
        return [(*self.shape, *shape) for shape in input_shapes]

    def _per_argument(self, value: Any, shapes: list[Shape]) -> list[Any]:
        """Split what the gradient returned into one part per argument."""
        if isinstance(value, float) and not math.isfinite(value):
            return [value] * len(shapes)
        if len(shapes) == 1 and value is not None:
            listed = isinstance(value, list | tuple) and len(value) == 1
            return list(value) if listed and np.ndim(value[0]) == len(shapes[0]) else [value]
        if np.iterable(value) and len(parts := list(value)) == len(shapes):
            return parts
        raise ResultError(
            f"The gradient {self.name} returned {value!r:.80}, but must return one array per "
            f"argument, with shapes {shapes}."
        )


def _as_shape(shape: Any) -> Shape:
    lengths = tuple(shape) if np.iterable(shape) else (shape,)
    if not all(isinstance(length, Integral) and int(length) > 0 for length in lengths):
        raise ValueError(f"shape must be a positive integer or a tuple of them, not {shape!r}.")
    return tuple(map(int, lengths))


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
