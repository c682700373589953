"""Tell the blackbox calls that a simulator makes from those that anybody else makes."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pymc_gphmc._types import Array

_RESULTS: ContextVar[dict[Hashable, Array] | None] = ContextVar("results", default=None)
_made_elsewhere = 0


@contextmanager
def simulating() -> Iterator[None]:
    """Make every blackbox in this thread ignore its memo, and raise when it fails.

    Unlike a rewrite of the graph, this reaches into scans and other inner graphs.
    """
    token = _RESULTS.set({})
    try:
        yield
    finally:
        _RESULTS.reset(token)


def current_results() -> dict[Hashable, Array] | None:
    """What blackboxes have returned in the simulator's call under way; None outside one."""
    return _RESULTS.get()


def note_call() -> None:
    """Count a call of a blackbox's function that no simulator asked for."""
    global _made_elsewhere
    _made_elsewhere += 1


def calls_made_elsewhere() -> int:
    """How often this process has run a blackbox's function for others, such as PyMC's steps.

    A forked process inherits the count, so use differences.
    """
    return _made_elsewhere
