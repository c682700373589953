"""The shape of a blackbox's result, which may follow the arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Variable

from pymc_gphmc._types import Array
from pymc_gphmc.simulator.errors import ResultError

Lengths = tuple[int | None, ...]


@dataclass(frozen=True)
class ResultShape:
    """What the user declared: lengths, of which None is any, or a `rule` on the arguments.

    Each of the `links` is (axis, argument, its axis), for a declared length that equalled one of
    some `pm.Data`. That may be chance, so when the data change, either length is accepted.
    """

    lengths: Lengths
    rule: Callable[..., Any] | None = field(default=None, compare=False)
    links: tuple[tuple[int, int, int], ...] = ()

    @classmethod
    def of(cls, shape: Any) -> "ResultShape":
        if callable(shape):
            return cls((), shape)
        lengths = _as_tuple(shape)
        if not all(n is None or (isinstance(n, Integral) and int(n) > 0) for n in lengths):
            raise ValueError(
                "shape must be a positive integer, None, a tuple of those, or a function of the "
                f"arguments, not {shape!r}."
            )
        return cls(tuple(n and int(n) for n in lengths))

    def bound_to(self, args: Sequence[Variable]) -> "ResultShape":
        """This shape for a call on `args`, with its number of axes and its links settled."""
        if self.rule is not None:
            ones = [np.ones([n or 2 for n in arg.type.shape], arg.dtype) for arg in args]
            return replace(self, lengths=(None,) * len(self._by_rule(ones)))
        links = tuple(
            (axis, place, its_axis)
            for place, arg in enumerate(args)
            if isinstance(arg, SharedVariable)
            for its_axis, n in enumerate(arg.get_value(borrow=True).shape)
            for axis, length in enumerate(self.lengths)
            if n == length != 1  # PyTensor broadcasts only a length that it knows to be 1.
        )
        return replace(self, links=self.links or links)

    def given(self, shapes: Sequence[Lengths]) -> Lengths:
        """The lengths that are certain, for arguments of these shapes."""
        loose = {axis for axis, i, j in self.links if shapes[i][j] != self.lengths[axis]}
        return tuple(None if axis in loose else n for axis, n in enumerate(self.lengths))

    def expected(self, args: Sequence[Array], value: Any = None) -> Lengths:
        """The shape of the result at `args`, with `value` to decide what is open, if it can."""
        if self.rule is not None:
            return self._by_rule(args)
        lengths = self.given([arg.shape for arg in args])
        if None not in lengths or len(found := _shape_of(value)) != len(lengths):
            return lengths
        linked = {axis for axis, i, j in self.links if args[i].shape[j] == found[axis]}
        return tuple(
            found[axis] if n is None or axis in linked else n for axis, n in enumerate(self.lengths)
        )

    def _by_rule(self, args: Sequence[Array]) -> Lengths:
        assert self.rule is not None
        try:
            return tuple(int(n) for n in _as_tuple(self.rule(*(arg.copy() for arg in args))))
        except Exception as error:
            raise ResultError(
                "A function given as shape= must take the blackbox's arguments, as arrays, and "
                f"return the lengths of its result. This one ended in {error!r}."
            ) from error


def _as_tuple(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if np.iterable(shape) else (shape,)


def _shape_of(value: Any) -> tuple[int, ...]:
    try:
        return np.shape(value)
    except (TypeError, ValueError):
        return ()
