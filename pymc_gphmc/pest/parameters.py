"""A control file's parameters, and the map from the adjustable ones to the program's numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.pest.sections import Row, Sections
from pymc_gphmc.pest.text import Line

_COLUMNS = "parnme", "partrans", "parchglim", "parval1", "parlbnd", "parubnd", "pargp"
_OPTIONAL_COLUMNS = "scale", "offset"
_TRANSFORMS = "none", "log", "fixed", "tied"


class Parameter(NamedTuple):
    """A row of the parameter data, with the value and the bounds untransformed.

    `sd` is on the transformed scale, and is 0 if the file gives none. `parent` is the parameter
    that a tied one follows.
    """

    line: Line
    name: str
    transform: str
    initial: float
    lower: float
    upper: float
    scale: float
    offset: float
    sd: float
    parent: str

    @classmethod
    def of(cls, row: Row, parent: str) -> "Parameter":
        """Return the parameter of this `row`, or raise if it contradicts itself."""
        self = cls(
            row.line,
            row.name("parnme"),
            row.name("partrans"),
            row.value("parval1"),
            row.value("parlbnd"),
            row.value("parubnd"),
            row.value("scale", 1.0),
            row.value("offset", 0.0),
            row.value("standard_deviation", 0.0),
            row.cells.get("partied", parent).lower(),
        )
        if self.transform not in _TRANSFORMS:
            cause = f"has the transform {self.transform!r}, and not one of {_TRANSFORMS}"
        elif not self.lower <= self.initial <= self.upper:
            cause = f"starts at {self.initial:g}, outside its bounds"
        elif self.transform == "log" and self.lower <= 0:
            cause = "is log-transformed, so its lower bound must be above 0"
        elif not self.scale or self.sd < 0:
            cause = "has a scale of 0, or a negative standard deviation"
        else:
            return self
        raise row.line.error(f"the parameter {self.name} {cause}.")

    @property
    def is_adjustable(self) -> bool:
        return self.transform in ("none", "log")

    @property
    def leader(self) -> str:
        """The name of the parameter that decides this one's value, which may be its own."""
        return self.parent if self.transform == "tied" else self.name

    def transformed(self, value: float) -> float:
        return math.log10(value) if self.transform == "log" else value


class Parameters:
    """All the parameters of a control file, as a function of the `adjustable` ones.

    Attributes
    ----------
    initial, lower, upper : ndarray of shape (d,)
        The adjustable parameters' values and bounds, on their transformed scale. The bounds also
        keep each tied parameter within its own.
    bounds : ndarray of shape (2, n)
        The least and the greatest number that the program may get for each parameter.
    """

    def __init__(self, sections: Sections) -> None:
        rows = sections.rows("parameter data", _COLUMNS + _OPTIONAL_COLUMNS)
        # The lines that tie a child to its parent have two words.
        ties = {row.name("parnme"): row.name("partrans") for row in rows if len(row.cells) == 2}
        self.all = [
            Parameter.of(row, ties.get(row.name("parnme"), ""))
            for row in rows
            if len(row.cells) != 2
        ]
        self.adjustable = [each for each in self.all if each.is_adjustable]
        if not self.adjustable:
            raise sections.first.error("the control file has no adjustable parameter.")
        self._sources, self._ratios = _links(self.all, self.adjustable)
        self._is_log = np.array([each.transform == "log" for each in self.adjustable])
        self._scale, self._offset = np.array([(p.scale, p.offset) for p in self.all]).T
        limits = np.array([(each.lower, each.upper) for each in self.all]).T
        self.bounds = np.sort(limits * self._scale + self._offset, axis=0)
        self.initial = np.array([each.transformed(each.initial) for each in self.adjustable])
        self.lower, self.upper = self._common_bounds(limits)

    def numbers(self, transformed: Array) -> Array:
        """Return the number (n,) that the program gets for each parameter, given d adjustable."""
        values = np.where(self._is_log, 10 ** (transformed * self._is_log), transformed)
        values = np.append(values, 1.0)[self._sources] * self._ratios
        return np.clip(values * self._scale + self._offset, *self.bounds)

    def _common_bounds(self, limits: Array) -> Array:
        """Return the transformed bounds (2, d) within which no parameter leaves its `limits`."""
        with np.errstate(all="ignore"):
            least, most = np.sort(limits / self._ratios, axis=0)
        bounds = []
        for index, each in enumerate(self.adjustable):
            follows = (self._sources == index) & (self._ratios != 0)
            lower = least[follows].max()
            upper = most[follows].min()
            if not lower < upper:
                raise each.line.error(
                    f"the bounds of {each.name}, and of any parameter that is tied to it, leave it "
                    "no room. Widen them, or make it fixed."
                )
            bounds.append([each.transformed(lower), each.transformed(upper)])
        return np.transpose(bounds)


def _links(parameters: Sequence[Parameter], adjustable: Sequence[Parameter]) -> tuple[Array, Array]:
    """Return the adjustable parameter that each parameter follows, and the ratio of the two.

    A fixed parameter follows the constant 1, whose index is -1.
    """
    places = {each.name: index for index, each in enumerate(adjustable)}
    links = {}
    for each in parameters:
        if each.name in links:
            raise each.line.error(f"the parameter {each.name} is listed a second time.")
        if each.transform != "tied":
            links[each.name] = (places[each.name], 1) if each.is_adjustable else (-1, each.initial)
        elif each.parent in places and (initial := adjustable[places[each.parent]].initial):
            links[each.name] = places[each.parent], each.initial / initial
        else:
            raise each.line.error(
                f"the parameter {each.name} must be tied to an adjustable one that does not start "
                f"at 0, and is tied to {each.parent or 'nothing'}."
            )
    sources, ratios = zip(*links.values(), strict=True)
    return np.array(sources), np.array(ratios, float)
