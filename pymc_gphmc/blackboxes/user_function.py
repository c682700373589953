"""Call a user's function, with an optional timeout, and decide what its failures mean."""

from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from functools import partial
from typing import Any, Self

import numpy as np

from pymc_gphmc.common.errors import EvaluationError, ResultError
from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import CallFailed, describe_failure
from pymc_gphmc.execution.child import KILLED, attempt
from pymc_gphmc.execution.invocations import current_call
from pymc_gphmc.execution.processes import Processes, check_picklable

MAX_FAILURES_IN_A_ROW = 50


class UserFunction:
    """A function of arrays, run in this process or, given a timeout, in one that can be killed."""

    def __init__(self, function: Callable[..., Any], timeout: float | None) -> None:
        self.function = function
        self.timeout = timeout
        self.name = name_of(function)
        self._processes = Processes(partial(attempt, function))
        self._failures_left = 0
        self._warned = False
        self._is_picklable = False

    def __getstate__(self) -> dict[str, Any]:
        if not self._is_picklable:
            self._is_picklable = True  # Set this first, as the function may refer to its blackbox.
            try:
                check_picklable(self.function)
            except Exception:
                self._is_picklable = False
                raise
        return vars(self)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # Copying a model must not need its function to pickle.

    def __call__(self, args: Sequence[Array], keywords: Sequence[str] = (), **others: Any) -> Any:
        """Return the function's value at copies of `args`, passing the last ones by `keywords`."""
        copies = doubles(args)
        n_positional = len(args) - len(keywords)
        positional = copies[:n_positional]
        named = dict(zip(keywords, copies[n_positional:], strict=True)) | others
        if self.timeout is None:
            result = self.function(*positional, **named)
        else:
            result = self._call_in_worker(positional, named)
        self.note_success()
        return result

    def note_success(self) -> None:
        """Record that the function is able to give an answer."""
        self._failures_left = MAX_FAILURES_IN_A_ROW

    def raise_unless_tolerated(self, error: Exception) -> None:
        """Raise, unless NaN may stand in for the invocation that ended in `error`.

        NaN may stand in only outside a simulator's call, and only if the function has succeeded
        within its last `MAX_FAILURES_IN_A_ROW` invocations.
        """
        is_strict = current_call() is not None
        if is_strict and not isinstance(error, EvaluationError | CallFailed):
            # PyTensor rebuilds what passes through it, garbling some types and warning of others.
            raise CallFailed(describe_failure(error)) from error
        if is_strict or isinstance(error, EvaluationError) or self._failures_left <= 1:
            raise error
        self._failures_left -= 1
        if not self._warned:
            self._warned = True
            warn(
                f"{self.name} failed, so its result is NaN there and wherever else it fails. NUTS "
                "and Metropolis reject such points; Slice and SMC do not, so for them catch the "
                f"failure and return a value of zero density. The cause: {describe_failure(error)}"
            )

    def _call_in_worker(self, positional: Sequence[Array], named: dict[str, Any]) -> Any:
        """Return the function's value from a worker process, or raise `CallFailed` if it fails."""
        try:
            result, failure = self._processes.run(positional, named, timeout=self.timeout)
        except TimeoutError:
            failure = f"timeout after {self.timeout:g} s"
        except BrokenExecutor as error:
            # loky gives the exit status only in words. A crash in native code is never a SIGTERM.
            cause = KILLED if "SIGTERM(-15)" in str(error) else "process died"
            failure = f"{cause}\n{error}"
        except EvaluationError:
            raise
        except Exception as error:
            raise ResultError(f"The result of {self.name} cannot be pickled: {error}") from error
        if failure is not None:
            raise CallFailed(failure)
        return result


def doubles(args: Sequence[Array]) -> list[Array]:
    """Return copies of `args`, with floats in double precision."""
    return [np.array(arg, np.float64 if arg.dtype.kind == "f" else None) for arg in args]


def name_of(function: Any) -> str:
    """Return a function's name without an address or module path, which can differ next time."""
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)
