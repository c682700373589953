"""The errors that say nothing about the density, and so are never recorded as a failed call."""

from collections.abc import Sequence

from pymc_gphmc.common.types import Array


class EvaluationError(RuntimeError):
    """An error that stops the work, because the fault lies in the set-up and not at one input.

    A simulator may raise this error too, say when its server is down. The call is then not stored.
    """


class ResultError(EvaluationError):
    """A function returned something of the wrong shape or type."""


class StoreError(EvaluationError):
    """A store cannot be read or written, or belongs to another simulator."""


class WorkerError(EvaluationError):
    """Worker processes cannot be reached or started, or keep dying."""


class LostCalls(WorkerError):
    """Calls were lost at every attempt. `points` holds their inputs."""

    def __init__(self, message: str, points: Sequence[Array] = ()) -> None:
        super().__init__(message)
        self.points = points
