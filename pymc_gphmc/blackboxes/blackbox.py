"""Turn a plain function of NumPy arrays into something to call in a model."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable

from pymc_gphmc.blackboxes.arguments import Arguments, Function, parameters_of, refusal
from pymc_gphmc.blackboxes.blackbox_op import BlackBoxOp
from pymc_gphmc.blackboxes.emulating import Emulations
from pymc_gphmc.blackboxes.memo import Memo
from pymc_gphmc.blackboxes.shapes import parse_shape_option
from pymc_gphmc.blackboxes.user_function import UserFunction
from pymc_gphmc.common.errors import EvaluationError

Shape: TypeAlias = int | Sequence[int | None] | Function | None

MAX_TIMEOUT = min(1e9, threading.TIMEOUT_MAX - 10)


def blackbox(
    function: Function | None = None,
    shape: Shape | Mapping[str, Shape] = (),
    *,
    gradient: Function | None = None,
    timeout: float | None = None,
    stochastic: bool = False,
    coarse: Function | None = None,
    vectorized: bool = False,
) -> Any:
    """Return a function of NumPy arrays, wrapped so that it can be called on a model's variables.

    Also a decorator, as ``@blackbox`` or ``@blackbox(shape=14)``. Results are remembered, so
    Deterministics, ``compute_log_likelihood`` and ``sample_posterior_predictive`` cost no calls
    at points already visited. If the function reads data that then change, wrap it again.

    Parameters
    ----------
    function : callable, optional
        Takes one array per argument, which it may modify, with floats in double precision. Returns
        real numbers of the given shape: a float, list, array or pandas object, or a dict of
        those. To mark a failed call, it may raise or return NaN. To stop all further work, it
        raises `pymc_gphmc.EvaluationError`. Leave it out if you make a `Campaign`'s runs yourself.
    shape : int, None, tuple of those, callable, or dict of those, default ()
        The shape of the result. A dict names several results: ``{"flow": 24, "depth": 36}``.
        None stands for any length. A callable takes the same arrays as the function, and returns
        the shape: ``lambda rate, times: times.shape``. A length equal to that of a ``pm.Data``
        argument may change with that argument after ``pm.set_data``.
    gradient : callable, optional
        Takes the same arguments as `function`, and returns the derivative of the result with
        respect to each, either in order or in a dict. A derivative is an array of shape
        ``shape + argument.shape``, or None for an argument that is data. With one argument, the
        gradient may return just the array. If the results have names, it returns a dict that
        holds the derivatives of each result.
    timeout : float, optional
        Seconds allowed for a call. Calls then run in another process, so that a hang or a crash
        in native code is one failed call. The function must survive cloudpickle.
    stochastic : bool
        If true, the function also takes a keyword ``rng``, a new NumPy generator, for all its
        random numbers. It returns either the log of an unbiased estimate of a likelihood, or
        random predictions.
    coarse : callable, optional
        A cheap approximation, with the same arguments and shape. Exploration searches on it, and
        spends calls of `function` only on the difference.
    vectorized : bool
        If true, every argument and result of the function has a leading batch axis, as do those of
        `gradient` and `coarse`. ``workers=n`` then passes n rows at once, and a row of NaN is one
        failed call.

    Returns
    -------
    callable
        Takes variables, ``pm.Data`` or constants, by position or by keyword. Returns a tensor or,
        if the results have names, a dict of tensors.

    Examples
    --------
    >>> infected = blackbox(solve, shape=(14,))(beta, gamma)  # doctest: +SKIP
    >>> depth = blackbox(run, shape={"flow": 24, "depth": 36})(width=w)["depth"]  # doctest: +SKIP
    """
    if not (function is None or callable(function)):
        raise TypeError(f"blackbox needs a function, not {function!r}. Pass a shape as shape=.")
    for name, value in ("gradient", gradient), ("coarse", coarse):
        if not (value is None or callable(value)):
            raise TypeError(f"{name} must be a function or None, not {value!r}.")
    check_timeout(timeout)
    if stochastic and (gradient or coarse):
        raise ValueError("A stochastic blackbox takes no gradient and no coarse model.")
    return BlackBox(
        function, parse_shape_option(shape), gradient, timeout, stochastic, coarse, vectorized
    )


def check_timeout(timeout: Any) -> float | None:
    """Return `timeout`, or raise if it is neither None nor a usable number of seconds."""
    if not (timeout is None or (isinstance(timeout, Real) and 0 < timeout <= MAX_TIMEOUT)):  # type: ignore[operator]
        raise ValueError(
            f"timeout must be a positive number of seconds, at most {MAX_TIMEOUT:,.0f}, not "
            f"{timeout!r}."
        )
    return None if timeout is None else float(timeout)


class BlackBox:
    """A wrapped function, as `blackbox` returns it.

    Applying it to variables adds a `BlackBoxOp` to a graph, and all those Ops share one memo. A
    blackbox with no function is a decorator, or else stands for a simulator that Python never
    calls.
    """

    def __init__(
        self,
        function: Function | None,
        shapes: Mapping[str, Any],
        gradient: Function | None,
        timeout: float | None,
        is_stochastic: bool,
        coarse: Function | None,
        is_vectorised: bool,
    ) -> None:
        self._options = shapes, gradient, timeout, is_stochastic, coarse, is_vectorised
        self.is_absent = function is None
        self.routine = UserFunction(simulator if function is None else function, timeout)
        self.derivative = None if gradient is None else UserFunction(gradient, timeout)
        self.coarse = None if coarse is None else UserFunction(coarse, timeout)
        self.name = self.routine.name
        if is_stochastic and refusal(self.routine.function, 0, ["rng"], is_partial=True):
            raise TypeError(
                f"With stochastic=True, {self.name} must take a keyword argument rng, and draw all "
                "its random numbers from that generator."
            )
        self.shapes = shapes
        self.shapes_seen: dict[Any, Any] = {}  # the results' shapes, by the arguments' shapes
        self.is_stochastic = is_stochastic
        self.is_vectorised = is_vectorised
        self.memo = Memo()
        self.emulations = Emulations()
        self._first_names: list[str] = []

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # Copying a model must not need its function to pickle.

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if self.is_absent and not any(isinstance(a, Variable) for a in (*args, *named.values())):
            if len(args) == 1 and not named and callable(args[0]):
                return BlackBox(args[0], *self._options)
            if not self._first_names:
                raise TypeError(
                    f"blackbox needs a function, or variables of a model, not {args!r:.80}."
                )
        if not (args or named):
            raise TypeError(f"The blackbox {self.name} needs at least one argument.")
        arguments = Arguments.of(self._parameters(args, named), len(args), named)
        values = [*args, *(named[keyword] for keyword in arguments.keywords)]
        inputs = [_as_argument(value, self.name) for value in values]
        if self.is_stochastic and not any(map(_is_continuous, inputs)):
            raise ValueError(
                f"The stochastic blackbox {self.name} needs a continuous variable among its "
                "arguments, as its generator is seeded by them."
            )
        op = BlackBoxOp(self, arguments, inputs)
        results = dict(zip(op.keys, op.make_node(*inputs).outputs, strict=True))
        return results.get("", results)

    def _parameters(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[str]:
        """Return the function's parameter names, or raise if it cannot take these arguments.

        A blackbox with no function takes the names from its first use.
        """
        if self.is_absent:
            by_place = Arguments.of([], len(args), ()).names
            pairs = zip(args, by_place, strict=True)
            names = [getattr(arg, "name", None) or name for arg, name in pairs]
            self._first_names = self._first_names or [*names, *named]
            return self._first_names
        keywords = [*named, "rng"] if self.is_stochastic else [*named]
        if cause := refusal(self.routine.function, len(args), keywords):
            remedy = "" if parameters_of(self.routine.function, named) else " Pass them by keyword."
            raise TypeError(f"{self.name}{cause}.{remedy}")
        return parameters_of(self.routine.function, named)


def simulator(*args: Any, **named: Any) -> NoReturn:
    """Raise an error in place of a function that was left out of `blackbox`.

    Stores know such a blackbox by this function's name, so the name must not change.
    """
    raise EvaluationError(
        "This blackbox has no function, so Python cannot call it. Get its runs with Campaign, "
        "and make predictions inside `with surrogate.emulated():`."
    )


def _is_continuous(arg: Variable) -> bool:
    """Return whether `arg` is a floating-point variable, and not a constant or data."""
    return arg.dtype.startswith("float") and not isinstance(arg, Constant | SharedVariable)


def _as_argument(arg: Any, name: str) -> Variable:
    """Return `arg` as a tensor, by way of NumPy because PyTensor would make 100 an int8."""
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
