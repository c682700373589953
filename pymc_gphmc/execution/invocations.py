"""Tell the blackbox calls that a simulator makes from those that anybody else makes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from pymc_gphmc.common.types import Array

T = TypeVar("T")


class Invocation(NamedTuple):
    """A blackbox's Op and its arguments, and how often this call has already drawn with them."""

    op: Any
    args: Sequence[Array]
    occurrence: int = 0

    @property
    def key(self) -> Hashable:
        """The same for invocations that must give the same results."""
        return self.op.identity, self.occurrence, *((a.shape, a.tobytes()) for a in self.args)


StandIn = Callable[[Invocation], list[Array]]
"""Answers in place of a blackbox's function, with an array for each result."""


@dataclass
class Call:
    """One call of a simulator, and what each invocation of a blackbox has returned within it."""

    stand_in: StandIn | None = None
    shares_results: bool = True  # among equal invocations: a scan's gradient runs its steps again
    prepared: Mapping[Hashable, list[Array]] = field(default_factory=dict)
    results: dict[Hashable, list[Array]] = field(default_factory=dict)
    _draws: Counter[Hashable] = field(default_factory=Counter)

    def answer(self, op: Any, args: Sequence[Array]) -> list[Array]:
        """The results of `op`. A stochastic one draws again, even for the same arguments."""
        invocation = Invocation(op, args)
        if op.is_stochastic:
            seed = op.name, op.stream, *(arg.tobytes() for arg in args)
            invocation = Invocation(op, args, self._draws[seed])
            self._draws[seed] += 1
        if (key := invocation.key) not in self.results or not self.shares_results:
            self.results[key] = self.prepared.get(key) or (self.stand_in or op.invoke)(invocation)
        return [result.copy() for result in self.results[key]]


_CALL: ContextVar[Call | None] = ContextVar("call", default=None)
_PREPARED: ContextVar[Mapping[Hashable, list[Array]]] = ContextVar(
    "prepared", default=MappingProxyType({})
)
_made_elsewhere = 0


@contextmanager
def _setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def prepared(results: Mapping[Hashable, list[Array]]) -> AbstractContextManager[Any]:
    """Let the simulator's next calls use `results`, which were computed in a batch."""
    return _setting(_PREPARED, results)


@contextmanager
def simulating(stand_in: StandIn | None = None, *, shares_results: bool = True) -> Iterator[Call]:
    """Make every blackbox in this thread ignore its memo, and raise when it fails.

    Unlike a rewrite of the graph, this reaches into scans and other inner graphs.
    """
    with _setting(_CALL, Call(stand_in, shares_results, _PREPARED.get())) as call:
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
