"""The errors that say nothing about the density, and so are never recorded as a failed call."""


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
