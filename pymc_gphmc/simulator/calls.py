"""Tell the blackbox calls that a simulator makes from those that anybody else makes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pymc_gphmc._types import Array

StandIn = Callable[[Any, Sequence[Array]], Array]
"""Takes a blackbox and its arguments, and answers in place of its function."""


@dataclass
class Call:
    """One call of a simulator, and what each invocation of a blackbox has returned within it."""

    stand_in: StandIn | None = None
    results: dict[Hashable, Array] = field(default_factory=dict)


_CALL: ContextVar[Call | None] = ContextVar("call", default=None)
_made_elsewhere = 0


@contextmanager
def simulating(stand_in: StandIn | None = None) -> Iterator[Call]:
    """Make every blackbox in this thread ignore its memo, and raise when it fails.

    Unlike a rewrite of the graph, this reaches into scans and other inner graphs.
    """
    token = _CALL.set(call := Call(stand_in))
    try:
        yield call
    finally:
        _CALL.reset(token)


def current_call() -> Call | None:
    return _CALL.get()


def note_call() -> None:
    """Count a call of a blackbox's function that no simulator asked for."""
    global _made_elsewhere
    _made_elsewhere += 1


def calls_made_elsewhere() -> int:
    """How often this process has run a blackbox's function for others, such as PyMC's steps.

    A forked process inherits the count, so use differences.
    """
    return _made_elsewhere
