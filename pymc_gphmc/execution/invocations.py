"""Track the invocations of blackboxes within a simulator's call, and count those outside one."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pymc_gphmc.common.types import Array


class Invocation(NamedTuple):
    """One use of a blackbox's function: its Op and its arguments.

    For a stochastic blackbox, `occurrence` counts the earlier invocations with the same arguments
    in the same call of the simulator.
    """

    op: Any
    args: Sequence[Array]
    occurrence: int = 0

    @property
    def key(self) -> Hashable:
        """A key that is equal for invocations that must give the same results."""
        return self.op.identity, self.occurrence, *((a.shape, a.tobytes()) for a in self.args)


StandIn = Callable[[Invocation], list[Array]]
"""A function that answers in place of a blackbox's own, with an array for each result."""


@dataclass
class Call:
    """One call of a simulator, and what each invocation of a blackbox has returned within it."""

    stand_in: StandIn | None = None
    # Equal invocations share their results, because a scan's gradient runs its steps again.
    shares_results: bool = True
    results: dict[Hashable, list[Array]] = field(default_factory=dict)
    _draws: Counter[Hashable] = field(default_factory=Counter)

    def answer(self, op: Any, args: Sequence[Array]) -> list[Array]:
        """Return the results of `op` at `args`. A stochastic Op draws anew for equal arguments."""
        invocation = Invocation(op, args)
        if op.is_stochastic:
            seed = op.name, op.stream, *(arg.tobytes() for arg in args)
            invocation = Invocation(op, args, self._draws[seed])
            self._draws[seed] += 1
        if (key := invocation.key) not in self.results or not self.shares_results:
            self.results[key] = (self.stand_in or op.invoke)(invocation)
        return [result.copy() for result in self.results[key]]


_CALL: ContextVar[Call | None] = ContextVar("call", default=None)
_made_elsewhere = 0


@contextmanager
def simulating(stand_in: StandIn | None = None, *, shares_results: bool = True) -> Iterator[Call]:
    """Mark the block as one call of a simulator, and yield its `Call`.

    Within the block, every blackbox in this thread ignores its memo, and raises when it fails.
    Unlike a rewrite of the graph, this reaches into scans and other inner graphs.
    """
    token = _CALL.set(call := Call(stand_in, shares_results))
    try:
        yield call
    finally:
        _CALL.reset(token)


def current_call() -> Call | None:
    """Return the simulator's call that is in progress in this thread, or None."""
    return _CALL.get()


def note_call() -> None:
    """Count an invocation of a blackbox's function outside any simulator's call."""
    global _made_elsewhere
    _made_elsewhere += 1


def calls_made_elsewhere() -> int:
    """Return how often this process has invoked a blackbox outside any simulator's call.

    PyMC's own step methods make such invocations. A forked process inherits the count, so use
    differences.
    """
    return _made_elsewhere
