"""PEST's templates, in which each number must fill a space of a fixed width."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from pathlib import Path
from typing import NamedTuple

from pymc_gphmc.pest.text import Line, read_lines

FIRST_WORDS = "ptf", "jtf"
_ALL_DIGITS = 17


class Space(NamedTuple):
    """A place for the parameter `name`, whose `width` includes the two markers."""

    name: str
    width: int
    line: Line

    def spell(self, value: float, lower: float = -math.inf, upper: float = math.inf) -> str:
        """Return the number nearest to `value` that fits this space, and lies within the bounds.

        A float always has a decimal point, as a Fortran format would otherwise supply its own.
        """
        text = repr(value)
        if len(text) <= self.width and ("." in text or isinstance(value, int)):
            return text
        for rounding in (ROUND_HALF_EVEN, ROUND_FLOOR, ROUND_CEILING) * math.isfinite(value):
            text = next((t for t in _spellings(value, rounding) if len(t) <= self.width), "")
            if text and lower <= float(text) <= upper:
                return text
        raise self.line.error(
            f"the value {value!r} of {self.name} cannot be written in {self.width} characters. "
            "Widen its space."
        )


class Template:
    """A template file, as its `spaces` and the text between them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        first, *lines = read_lines(path)
        marker = first.marker(*FIRST_WORDS)
        self.spaces: list[Space] = []
        for line in lines:
            parts = line.text.split(marker)
            if len(parts) % 2 == 0:
                raise line.error(f"a marker {marker} has no partner.")
            self.spaces += [Space(p.strip().lower(), len(p) + 2, line) for p in parts[1::2]]
        self._parts = "\n".join(line.text for line in lines).split(marker)

    def filled(self, numbers: Mapping[str, str]) -> str:
        """Return the program's input file, with `numbers` in the spaces of their names."""
        parts = self._parts.copy()
        parts[1::2] = [numbers[name].rjust(width) for name, width, _ in self.spaces]
        return "".join(parts)


def is_template(text: str) -> bool:
    """Return whether `text` begins as one of PEST's templates does."""
    return bool(re.match(rf"\s*({'|'.join(FIRST_WORDS)})\b", text, re.I))


def narrowest_spaces(templates: Iterable[Template]) -> dict[str, Space]:
    """Return each parameter's narrowest space, which sets its digits in all the others."""
    spaces = [space for template in templates for space in template.spaces]
    return {space.name: space for space in sorted(spaces, key=lambda space: -space.width)}


def _spellings(value: float, rounding: str) -> Iterator[str]:
    """Yield ways to write `value`, with ever fewer digits: plainly, and with an exponent."""
    for n_digits in range(_ALL_DIGITS, 0, -1):
        rounded = Context(n_digits, rounding).normalize(Decimal(repr(value)))
        whole, _, fraction = f"{rounded:f}".partition(".")
        yield f"{whole}.{fraction}"
        if fraction and whole in ("0", "-0"):
            yield f"{whole[:-1]}.{fraction}"
        mantissa, _, exponent = f"{rounded:e}".partition("e")
        yield f"{mantissa}{'.' * ('.' not in mantissa)}e{int(exponent)}"
