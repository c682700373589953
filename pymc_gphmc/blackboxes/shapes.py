"""The shapes of a blackbox's results, which may depend on the arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Variable

from pymc_gphmc.common.errors import ResultError
from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import Lengths, Shape

Rule = Callable[[Sequence[Array]], Any]


@dataclass(frozen=True)
class ResultShape:
    """The declared shape of one result, as `lengths` or as a `rule` that computes them.

    `key` is the result's name, and is empty if it has none. A length of None is any length. Each of
    the `links` is (result's axis, argument, argument's axis), for a declared length that equalled a
    length of a `pm.Data` argument. The equality may be chance, so when the data change, both the
    declared length and the data's new length are accepted.
    """

    key: str
    lengths: Lengths
    rule: Rule | None = field(default=None, compare=False)
    links: tuple[tuple[int, int, int], ...] = ()

    def given(self, shapes: Sequence[Lengths]) -> Lengths:
        """Return the lengths for arguments of these `shapes`, with None for any in doubt."""
        loose = {axis for axis, i, j in self.links if shapes[i][j] != self.lengths[axis]}
        return tuple(None if axis in loose else n for axis, n in enumerate(self.lengths))

    def expected(self, args: Sequence[Array], value: Any = None) -> Lengths:
        """Return the result's shape at `args`, taking open lengths from `value` where it can."""
        if self.rule is not None:
            return _by_rule(self.rule, args)[self.key]
        lengths = self.given([arg.shape for arg in args])
        if None not in lengths or len(found := _shape_of(value)) != len(lengths):
            return lengths
        linked = {axis for axis, i, j in self.links if args[i].shape[j] == found[axis]}
        return tuple(
            found[axis] if n is None or axis in linked else n for axis, n in enumerate(self.lengths)
        )


def parse_shape_option(shape: Any) -> dict[str, Any]:
    """Return the lengths or the function that `shape=` gives for each key, or raise if invalid."""
    if isinstance(shape, Mapping) and not (shape and all(k and isinstance(k, str) for k in shape)):
        raise ValueError(f"A dict given as shape must have names for its keys, not {shape!r}.")
    entries = {
        key: each if callable(each) else _as_tuple(each) for key, each in _shape_items(shape)
    }
    for key, lengths in entries.items():
        if not (callable(lengths) or all(map(_is_length, lengths))):
            raise ValueError(
                f"shape{[key] if key else ''} must be a positive integer, None, a tuple of those, "
                f"or a function of the arguments, not {lengths!r}."
            )
    return entries


def result_shapes(
    entries: Mapping[str, Any], args: Sequence[Variable], as_rule: Callable[[Any], Rule]
) -> tuple[ResultShape, ...]:
    """Return the `ResultShape` of each result of a blackbox that is applied to `args`.

    `entries` come from `parse_shape_option`. `as_rule` turns a user's function into one that takes
    a sequence of the arguments' values.
    """
    ones = [np.ones([n or 2 for n in arg.type.shape], arg.dtype) for arg in args]
    shapes = []
    for key, entry in entries.items():
        if callable(entry):
            rule = partial(_under_key, key, as_rule(entry)) if key else as_rule(entry)
            for name, lengths in _by_rule(rule, ones).items():
                shapes.append(ResultShape(name, (None,) * len(lengths), rule))
        else:
            lengths = tuple(n and int(n) for n in entry)
            shapes.append(ResultShape(key, lengths, links=_links(lengths, args)))
    return tuple(shapes)


def _links(lengths: Lengths, args: Sequence[Variable]) -> tuple[tuple[int, int, int], ...]:
    """Return (axis, argument, its axis) for each length that equals one of a `pm.Data` argument."""
    return tuple(
        (axis, place, its_axis)
        for place, arg in enumerate(args)
        if isinstance(arg, SharedVariable)
        for its_axis, n in enumerate(arg.get_value(borrow=True).shape)
        for axis, length in enumerate(lengths)
        if n == length != 1  # PyTensor broadcasts only a length that it knows to be 1.
    )


def _under_key(key: str, rule: Rule, args: Sequence[Array]) -> dict[str, Any]:
    return {key: rule(args)}


def _by_rule(rule: Rule, args: Sequence[Array]) -> dict[str, Lengths]:
    """Return the shape that `rule` gives at `args`, for each key."""
    try:
        return {key: tuple(map(int, _as_tuple(shape))) for key, shape in _shape_items(rule(args))}
    except Exception as error:
        raise ResultError(
            "A function given as shape= must take the blackbox's arguments, as arrays, and "
            f"return the lengths of its result. This one ended in {error!r}."
        ) from error


def _shape_items(shape: Any) -> list[tuple[str, Any]]:
    """Return the pairs (key, shape) in `shape`, with an empty key if it is not a dict."""
    return list(shape.items()) if isinstance(shape, Mapping) else [("", shape)]


def _is_length(length: Any) -> bool:
    return length is None or (isinstance(length, Integral) and int(length) > 0)


def _as_tuple(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if np.iterable(shape) else (shape,)


def _shape_of(value: Any) -> Shape:
    try:
        return np.shape(value)
    except (TypeError, ValueError):
        return ()
