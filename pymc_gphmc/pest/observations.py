"""A control file's observed values, and its prior information on the parameters."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.pest.parameters import Parameter
from pymc_gphmc.pest.sections import Row, Sections, words
from pymc_gphmc.pest.text import Line

_INEQUALITY = re.compile(r"[lg]_|less|greater|[<>]@")  # how the name of such a group begins
_TERM = re.compile(r"\s*([-+]?)\s*([^\s*]+)\s*\*\s*(?:log\s*\(\s*([^\s)]+)\s*\)|(\S+))")


class Observation(NamedTuple):
    """An observed `value`. `sd` is the file's own standard deviation, or 0 if it gives none."""

    line: Line
    name: str
    value: float
    weight: float
    sd: float
    group: str


class Equation(NamedTuple):
    """Prior information: `factors` (d,) times the transformed parameters is about `value`."""

    factors: Array
    value: float
    weight: float


def read_observations(sections: Sections) -> list[Observation]:
    """Return the observations, and refuse those that are not independent measurements."""
    for row in sections.rows("observation groups", ("obgnme", "gtarg", "covfle")):
        if any(re.search("[a-cf-z]", cell, re.I) for cell in [*row.cells.values()][1:]):
            raise row.line.error("a covariance file for an observation group is not supported.")
    observations: dict[str, Observation] = {}
    for row in sections.rows("observation data", ("obsnme", "obsval", "weight", "obgnme")):
        if (name := row.name("obsnme")) in observations:
            raise row.line.error(f"the observation {name} is listed a second time.")
        if (sd := row.value("standard_deviation", 0.0)) < 0:
            raise row.line.error(f"the standard deviation of {name} is negative.")
        value = row.value("obsval")
        observations[name] = Observation(
            row.line, name, value, _weight(row), sd, row.name("obgnme")
        )
    if not any(each.weight for each in observations.values()):
        raise sections.first.error("no observation has a weight above 0, so there are no data.")
    return [*observations.values()]


def read_equations(sections: Sections, adjustable: Sequence[Parameter]) -> list[Equation]:
    """Return the equations of prior information that have any weight."""
    rows = [*map(_equation_row, sections.lines("prior information"))]
    rows += sections.external_rows("prior information")
    places = {each.name: index for index, each in enumerate(adjustable)}
    equations = []
    for row in filter(_weight, rows):
        left, _, right = row.name("equation").partition("=")
        if _TERM.sub("", left).strip() or not left.strip():
            raise row.line.error("the equation must have the form 1.0 * a + 2.0 * log(b) = 3.0.")
        factors = np.zeros(len(adjustable))
        for sign, factor, logged, plain in _TERM.findall(left):
            if (name := logged or plain) not in places:
                raise row.line.error(f"{name} is not an adjustable parameter.")
            if bool(logged) != (adjustable[places[name]].transform == "log"):
                raise row.line.error(f"write log({name}) if, and only if, it is log-transformed.")
            factors[places[name]] += float(f"{sign}1") * row.line.value(factor, "a factor")
        value = row.line.value(right.strip(), "the right-hand side")
        equations.append(Equation(factors, value, _weight(row)))
    return equations


def _equation_row(line: Line) -> Row:
    """Return a line of prior information with the columns of an external file."""
    if len(parts := words(line)) < 4:
        raise line.error("prior information needs a label, an equation, a weight and a group.")
    return Row(line, {"equation": " ".join(parts[1:-2]), "weight": parts[-2], "obgnme": parts[-1]})


def _weight(row: Row) -> float:
    """Return the row's weight, and refuse a weighted inequality."""
    if (weight := row.value("weight")) < 0:
        raise row.line.error("the weight is negative.")
    group = row.name("obgnme")
    limits = [column for column in ("less_than", "greater_than") if column in row.cells]
    if weight and (limits or _INEQUALITY.match(group)):
        subject = f"the column {limits[0]}" if limits else f"the name of the group {group}"
        raise row.line.error(
            f"{subject} means an inequality to PEST++, and inequalities are not supported. Give "
            "it a weight of 0 or, if it is a measurement, another group."
        )
    return weight
