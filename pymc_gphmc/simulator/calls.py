"""Tell the blackbox calls that a simulator makes from those that anybody else makes."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, TypeVar

from pymc_gphmc._types import Array

T = TypeVar("T")
StandIn = Callable[[Any, Sequence[Array]], Array]
"""Takes a blackbox and its arguments, and answers in place of its function."""


@dataclass
class Call:
    """One call of a simulator, and what each invocation of a blackbox has returned within it."""

    stand_in: StandIn | None = None
    prepared: Mapping[Hashable, Array] = field(default_factory=dict)
    results: dict[Hashable, Array] = field(default_factory=dict)


_CALL: ContextVar[Call | None] = ContextVar("call", default=None)
_PREPARED: ContextVar[Mapping[Hashable, Array]] = ContextVar(
    "prepared", default=MappingProxyType({})
)
_EMULATIONS: ContextVar[tuple[Callable[..., Array | None], ...]] = ContextVar(
    "emulations", default=()
)
_made_elsewhere = 0


def invocation_key(op: Any, args: Sequence[Array]) -> Hashable:
    return op.token, *((arg.shape, arg.tobytes()) for arg in args)


@contextmanager
def _setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def prepared(results: Mapping[Hashable, Array]) -> AbstractContextManager[Any]:
    """Let the simulator's next calls use `results`, which were computed in a batch."""
    return _setting(_PREPARED, results)


def emulating(emulation: Callable[..., Array | None]) -> AbstractContextManager[Any]:
    """Let `emulation` answer for the blackboxes that it knows, except in a simulator's call."""
    return _setting(_EMULATIONS, (emulation, *_EMULATIONS.get()))


def emulated(op: Any, args: Sequence[Array]) -> Array | None:
    answers = (emulation(op, args) for emulation in _EMULATIONS.get())
    return next((answer for answer in answers if answer is not None), None)


@contextmanager
def simulating(stand_in: StandIn | None = None) -> Iterator[Call]:
    """Make every blackbox in this thread ignore its memo, and raise when it fails.

    Unlike a rewrite of the graph, this reaches into scans and other inner graphs.
    """
    with _setting(_CALL, Call(stand_in, _PREPARED.get())) as call:
        yield call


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
