"""Lines that know their place in a file, and numbers as Fortran writes them."""

import re
from pathlib import Path
from typing import NamedTuple

from pymc_gphmc.common.messages import printable

# An exponent of three digits has no letter, as in 0.4403-116.
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+))(?:[ed]([-+]?\d+)|([-+]\d{3}))?", re.I | re.A)


class Line(NamedTuple):
    """The `text` of the line with this `number`, counted from 1."""

    path: Path
    number: int
    text: str

    def error(self, cause: str) -> ValueError:
        """Return an error that gives the file, the line and the `cause`."""
        return ValueError(printable(f"In {self.path}, line {self.number}: {cause}"))

    def value(self, word: str, name: str) -> float:
        """Return `word` as a finite number, or raise an error that calls it `name`."""
        if (value := number(word)) is None or abs(value) == float("inf"):
            raise self.error(f"{name} is {word!r:.80}, which is not a finite number.")
        return value

    def marker(self, *kinds: str) -> str:
        """Return the marker that this first line declares, for a file of one of these `kinds`."""
        if not (
            match := re.fullmatch(rf"\s*(?:{'|'.join(kinds)})\s*([^\w\s])\s*", self.text, re.I)
        ):
            raise self.error(f"the file must begin with {kinds[0]!r} and a marker, such as ~.")
        return match[1]

    def file(self, folder: Path, name: str) -> Path:
        """Return the path of a file in `folder` that this line names, and that must exist."""
        path = folder / name.replace("\\", "/")
        try:
            path.open().close()
        except (OSError, ValueError) as error:
            raise self.error(f"the file {name!r:.200} cannot be read: {error}") from None
        return path


def read_text(path: Path) -> str:
    """Return a file's text with plain line ends. Any bytes survive `write_text`."""
    return path.read_text("utf-8-sig", "surrogateescape")


def write_text(path: Path, text: str) -> None:
    path.write_text(text, "utf-8", "surrogateescape")


def read_lines(path: Path) -> list[Line]:
    """Return the lines of a file, of which there is at least one."""
    return [Line(path, *each) for each in enumerate(read_text(path).split("\n"), 1)]


def number(word: str) -> float | None:
    """Return the number that `word` spells, or None."""
    match = _NUMBER.fullmatch(word)
    return float(f"{match[1]}e{match[2] or match[3] or 0}") if match else None
