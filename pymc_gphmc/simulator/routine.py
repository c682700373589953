"""A user's function: how it is called, and what it may return."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np

from pymc_gphmc._types import Array, GPHMCWarning
from pymc_gphmc.simulator.child import attempt
from pymc_gphmc.simulator.declaration import Absent
from pymc_gphmc.simulator.errors import EvaluationError, ResultError
from pymc_gphmc.simulator.processes import Processes, check_picklable
from pymc_gphmc.simulator.runs import SENTINEL, CallFailed, describe

MAX_FAILURES_IN_A_ROW = 50


class Routine:
    """A function of arrays, run in this process or, given a timeout, in one that can be killed."""

    def __init__(self, function: Callable[..., Any], timeout: float | None) -> None:
        self.function = function
        self.timeout, self.is_absent = timeout, isinstance(function, Absent)
        self.name = name_of(function)
        self._processes = Processes(partial(attempt, function))
        self._failures_left = 0
        self._warned = False
        self._pickles = False

    def __getstate__(self) -> dict[str, Any]:
        if not self._pickles:
            self._pickles = True  # Set first, as the function may refer to its own blackbox.
            try:
                check_picklable(self.function)
            except Exception:
                self._pickles = False
                raise
        return vars(self)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # Copying a model must not need its function to pickle.

    def __call__(self, args: Sequence[Array]) -> Any:
        """Call the function on copies of `args`, with floats in double precision."""
        copies = [np.array(arg, np.float64 if arg.dtype.kind == "f" else None) for arg in args]
        result = self.function(*copies) if self.timeout is None else self._isolated(copies)
        self.note_success()
        return result

    def note_success(self) -> None:
        """Record that the function is able to give an answer."""
        self._failures_left = MAX_FAILURES_IN_A_ROW

    def forgive(self, error: Exception) -> bool:
        """Whether NaN may stand in for a failed call: only if the function has worked of late."""
        if isinstance(error, EvaluationError) or self._failures_left <= 1:
            return False
        self._failures_left -= 1
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.name} failed, so its result is NaN there and wherever else it fails. NUTS "
                "and Metropolis reject such points; Slice and SMC do not, so for them catch the "
                f"failure and return a value of zero density. The cause: {describe(error)}",
                GPHMCWarning,
                stacklevel=1,
            )
        return True

    def check_arity(self, n_args: int) -> None:
        """Raise now if every call with `n_args` arguments would."""
        try:
            signature = inspect.signature(self.function, follow_wrapped=False)
        except (TypeError, ValueError):  # Native functions need not have one.
            return
        try:
            signature.bind(*range(n_args))
        except TypeError as error:
            raise TypeError(f"{self.name}{signature} got {n_args} arguments: {error}.") from None

    def argument_names(self, n_args: int) -> list[str]:
        """As the function spells them, or else x, or x0, x1 and so on."""
        names = self.function.names if isinstance(self.function, Absent) else []
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(self.function).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD] or names
        unnamed = ["x"] if n_args == 1 else [f"x{place}" for place in range(n_args)]
        return [*names, *unnamed[len(names) :]][:n_args]

    def _isolated(self, args: Sequence[Array]) -> Any:
        try:
            result, failure = self._processes.run(*args, timeout=self.timeout)
        except TimeoutError:
            failure = f"timeout after {self.timeout:g} s"
        except BrokenExecutor as error:
            failure = f"process died\n{error}"
        except EvaluationError:
            raise
        except Exception as error:
            raise ResultError(f"The result of {self.name} cannot be pickled: {error}") from error
        if failure is not None:
            raise CallFailed(failure)
        return result


def as_result(value: Any, shape: tuple[int | None, ...], source: str) -> Array:
    """Copy what `source` returned into a float64 array of `shape`, or name what is wrong."""
    try:
        array = value if np.ma.isMaskedArray(value) else np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ResultError(
            f"{source} returned {value!r:.80} ({type(value).__name__}), but must return real "
            f"numbers of shape {shape}."
        )
    result = np.ma.filled(array.astype(np.float64), np.nan)
    if result.ndim == 0 and not SENTINEL < result < np.inf:  # One NaN may stand for them all.
        if None in shape:
            raise CallFailed(f"returned {result} in place of an array")
        return np.full([n or 0 for n in shape], result)
    if result.shape != shape:
        raise ResultError(
            f"{source} returned shape {result.shape}, but shape {shape} was expected. Correct "
            "the function or the blackbox's shape=; if a solver stopped early, return NaN. If "
            "the shape follows an argument, say so, as in shape=lambda rate, times: times.shape."
        )
    return result


def name_of(function: Any) -> str:
    """A name without addresses or module paths, which differ between runs."""
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)
