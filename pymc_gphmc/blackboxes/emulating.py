"""Let emulators answer for blackboxes, in every thread and in the processes of chains."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import cloudpickle

from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.invocations import Invocation

EmulatedAnswer = Callable[[Invocation], list[Array] | None]
"""An emulation: it returns an invocation's results, or None for a blackbox it does not know."""

_ACTIVE: list[EmulatedAnswer] = []
_IS_PACKING = ContextVar("is_packing", default=False)


@contextmanager
def emulating(emulation: EmulatedAnswer) -> Iterator[None]:
    """Let `emulation` answer for the blackboxes that it knows, except in a simulator's call."""
    _ACTIVE.insert(0, emulation)
    try:
        yield
    finally:
        _ACTIVE.remove(emulation)


class Emulations:
    """The emulations that may answer for one blackbox: this process's, and any pickled with it.

    A spawned chain inherits nothing but pickles. Only a child of the process that made a pickle
    uses its emulations, so a model that is saved within `emulating` does not stay emulated.
    """

    def __init__(self, packed: Sequence[bytes] = (), sender: int | None = None) -> None:
        parent = multiprocessing.parent_process()
        self._packed = packed if parent and parent.pid == sender else ()

    def __reduce__(self) -> tuple[Any, ...]:
        if _IS_PACKING.get():  # An emulation refers to its blackboxes, so pickling would recurse.
            return Emulations, ()
        token = _IS_PACKING.set(True)
        try:
            return Emulations, ([*map(cloudpickle.dumps, _ACTIVE), *self._packed], os.getpid())
        finally:
            _IS_PACKING.reset(token)

    def __call__(self, invocation: Invocation) -> list[Array] | None:
        """Return the results from the innermost emulation that knows the blackbox, or None."""
        answers = (emulation(invocation) for emulation in [*_ACTIVE, *self._inherited])
        return next(filter(None, answers), None)

    @cached_property
    def _inherited(self) -> list[EmulatedAnswer]:
        return list(map(cloudpickle.loads, self._packed))
