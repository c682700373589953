"""One call of a simulator, from its inputs to its `Run`."""

import re
import time
from collections.abc import Generator
from typing import Protocol

import numpy as np

from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.child import KILLED, format_failure
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.run import Run, flat

Finished = Generator[tuple[int, Run], None, None]
"""The calls of a batch as they finish, each with the index of its point."""


class Simulator(Protocol):
    """The expensive part of a model. It must be thread-safe and survive cloudpickle."""

    @property
    def name(self) -> str:
        """A description that is the same in every process, and whenever the model is rebuilt."""

    @property
    def n_inputs(self) -> int:
        """The length d of an input vector."""

    @property
    def names(self) -> Names:
        """The names of the inputs and outputs."""

    def __call__(self, inputs: Array, jacobian: bool, /) -> tuple[list[Array], Array | None]:
        """Return the outputs, of total size m, and if asked their (m, d) Jacobian."""


class CallFailed(Exception):
    """A failure whose message is already a short cause, followed by any traceback."""


def call_simulator(simulator: Simulator, inputs: Array, phase: str, jacobian: bool) -> Run:
    """Call `simulator` once, and return the run.

    Any exception but an `EvaluationError` becomes a failed run. If the simulator's program was
    killed, as by a queue or for lack of memory, the call is lost and `InterruptedError` is raised.
    """
    start = time.perf_counter()
    try:
        parts, derivatives = simulator(inputs.copy(), jacobian)
    except EvaluationError as error:
        error.args = (_without_hints(str(error)),)
        error.__notes__ = [note for note in getattr(error, "__notes__", []) if _without_hints(note)]
        raise
    except Exception as error:
        if (failure := describe_failure(error)).startswith(KILLED):
            raise InterruptedError(failure) from None
        return Run(inputs, None, (), None, failure, time.perf_counter() - start, phase)
    seconds = time.perf_counter() - start
    if derivatives is not None:
        derivatives = np.array(derivatives, dtype=np.float64)
    return Run(inputs, flat(parts), tuple(map(np.shape, parts)), derivatives, None, seconds, phase)


def describe_failure(error: BaseException) -> str:
    """Return a one-line cause, then the traceback."""
    text = error.args[0] if isinstance(error, CallFailed) else format_failure(error)
    # File names can hold characters that UTF-8 cannot encode.
    return _without_hints(text).encode(errors="replace").decode()


def _without_hints(message: str) -> str:
    """Return `message` without the page of hints that PyTensor appends to an error."""
    return re.split(r"\n+(?:Apply node that caused the error|HINT: Set PyTensor)", message)[0]
