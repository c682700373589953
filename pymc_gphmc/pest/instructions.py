"""PEST's instruction files, which move a cursor forward through an output file."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pymc_gphmc.pest.text import Line, number, read_lines

FIRST_WORDS = "pif", "jif"
_DUMMY = "dum"  # the name of a word that is read and dropped
_FORMS = {
    "down": r"l(?P<last>\d{1,9})",
    "tab": r"t(?P<last>\d{1,9})",
    "blanks": r"w",
    "fixed": r"\[(?P<text>.+)\](?P<first>\d{1,9}):(?P<last>\d{1,9})",
    "semi-fixed": r"\((?P<text>.+)\)(?P<first>\d{1,9}):(?P<last>\d{1,9})",
    "free": r"!(?P<text>.+)!",
}
_READS = "fixed", "semi-fixed", "free"


class Item(NamedTuple):
    """One instruction: a "marker", or a `kind` that `_FORMS` lists.

    `text` is what a marker looks for, or the name of an observation. `first` and `last` are columns
    counted from 1, and `last` is also the number of lines to go down.
    """

    kind: str
    line: Line
    text: str = ""
    first: int = 1
    last: int = 1


class Instructions:
    """An instruction file. Blanks are spaces, tabs, commas and any other `delimiters`.

    Attributes
    ----------
    observations : list of Item
        The items that read an observation, in order.
    """

    def __init__(self, path: Path, delimiters: str = "") -> None:
        self.path = path
        first, *lines = read_lines(path)
        marker = first.marker(*FIRST_WORDS)
        if marker in "[]():!&":
            raise first.error(f"{marker} cannot be the marker, as instructions use it.")
        self._blanks = f" \t,{delimiters}"
        self._statements: list[list[Item]] = []
        for line in lines:
            text = line.text.strip()
            items = [*_items(line, text.removeprefix("&"), marker)]
            if text.startswith("&") and self._statements:
                self._statements[-1] += items
            elif items and items[0].kind not in ("down", "marker"):
                raise line.error("a line must begin with a marker, or with an item such as l1.")
            elif items:
                self._statements.append(items)
        items = [item for statement in self._statements for item in statement]
        self.observations = [i for i in items if i.kind in _READS and i.text != _DUMMY]

    def read(self, path: Path) -> list[float]:
        """Return the value of each of the `observations` in the output file at `path`."""
        cursor = _Cursor(path, self._blanks)
        values = []
        for statement in self._statements:
            n_markers = cursor.search_down(statement)
            for index in range(n_markers, len(statement)):
                item = statement[index]
                if item.kind not in _READS:
                    cursor.move(item)
                    continue
                following = statement[index + 1 : index + 2]
                stop = next((each.text for each in following if each.kind == "marker"), "\n")
                word = cursor.word(item, stop)
                if item.text == _DUMMY:
                    continue
                if (value := number(word)) is None:
                    raise cursor.error(item, f"{item.text} is {word!r:.80}, and not a number")
                values.append(value)
        return values


def observation_names(files: Sequence[Instructions]) -> dict[str, Line]:
    """Return the line that reads each observation, in order, and refuse one that is read twice."""
    lines: dict[str, Line] = {}
    for item in (item for file in files for item in file.observations):
        if item.text in lines:
            raise item.line.error(f"the observation {item.text} is read a second time.")
        lines[item.text] = item.line
    return lines


def _items(line: Line, text: str, marker: str) -> Iterator[Item]:
    """Yield the instructions in the `text` of a `line`."""
    parts = text.split(marker)
    if len(parts) % 2 == 0 or not all(parts[1::2]):
        raise line.error(f"a marker {marker} has no partner, or two enclose nothing.")
    for index, part in enumerate(parts):
        if index % 2:
            yield Item("marker", line, part.encode(errors="surrogateescape").decode("latin-1"))
        else:
            yield from (_item(line, word) for word in part.lower().split())


def _item(line: Line, word: str) -> Item:
    for kind, form in _FORMS.items():
        if match := re.fullmatch(form, word, re.A):
            fields = match.groupdict()
            first = int(fields.get("first", 1))
            last = int(fields.get("last", 1))
            if not 1 <= first <= last:
                raise line.error(f"the numbers in {word!r:.80} must begin at 1, and not fall.")
            return Item(kind, line, fields.get("text", ""), first, last)
    raise line.error(f"{word!r:.80} is not an instruction.")


class _Cursor:
    """A place in an output file: the first `column` characters of line `row` have been read."""

    def __init__(self, path: Path, blanks: str) -> None:
        self._name = path.name
        # As in PEST, a column is a byte, and a carriage return alone ends no line.
        text = path.read_bytes().removeprefix(BOM_UTF8).decode("latin-1").replace("\r\n", "\n")
        self._lines = ["", *text.removesuffix("\n").split("\n")]
        self._blanks = blanks
        self._words = re.compile(f"[^{re.escape(blanks)}]+")
        self._gaps = re.compile(f"[{re.escape(blanks)}]+")
        self.row = 0
        self.column = 0

    @property
    def text(self) -> str:
        return self._lines[self.row]

    def error(self, item: Item, cause: str) -> ValueError:
        return item.line.error(f"{cause}, at line {self.row} of {self._name}.")

    def search_down(self, statement: Sequence[Item]) -> int:
        """Go to the next line that has all the markers that begin a `statement`, and count them."""
        n = next((i for i, item in enumerate(statement) if item.kind != "marker"), len(statement))
        if not n:
            return 0
        markers = statement[:n]
        first = markers[0]
        for row in range(self.row + 1, len(self._lines)):
            if first.text in self._lines[row]:
                self.row = row
                self.column = 0
                if all(map(self._passes, markers)):
                    return n
        texts = " and ".join(repr(item.text) for item in markers)
        raise first.line.error(f"the search for {texts} reached the end of {self._name}.")

    def move(self, item: Item) -> None:
        """Follow an `item` that reads nothing."""
        if item.kind == "down":
            if self.row + item.last >= len(self._lines):
                raise self.error(item, f"the file ends too soon to go down {item.last} lines")
            self.row += item.last
            self.column = 0
        elif item.kind == "tab":
            # A word that begins in that column is still to be read, or it would lose a digit.
            starts = {word.start() for word in self._words.finditer(self.text)}
            self.column = item.last - (item.last - 1 in starts)
        elif item.kind == "blanks":
            if not (gap := self._gaps.search(self.text, self.column)):
                raise self.error(item, "no blank is left for w")
            self.column = gap.end()
        elif not self._passes(item):
            raise self.error(item, f"the text {item.text!r} is missing")

    def word(self, item: Item, stop: str) -> str:
        """Return the word that `item` reads, and pass it. A free word ends at any text `stop`."""
        text = self.text
        if item.kind == "fixed":
            self.column = item.last
            return text[item.first - 1 : item.last].strip(self._blanks)
        if item.kind == "semi-fixed":
            words = self._words.finditer(text)
            word = next((w for w in words if w.end() >= item.first and w.start() < item.last), None)
        else:
            word = self._words.search(text, self.column)
        if not word:
            raise self.error(item, f"nothing is there to read as {item.text}")
        start, end = word.span()
        # To skip an empty field between commas would read its neighbour's number.
        if item.kind == "free" and self._is_before_empty_field():
            if item.text != _DUMMY:
                raise self.error(item, f"the field of {item.text} is empty")
            return ""
        if item.kind == "free" and (found := text.find(stop, start + 1)) >= 0:
            end = min(end, found)
        self.column = end
        return text[start:end]

    def _is_before_empty_field(self) -> bool:
        """Return whether a comma comes next, although one has just been passed."""
        has_passed = self.text[: self.column][-1:] in ("", ",")
        return has_passed and self.text[self.column :].lstrip().startswith(",")

    def _passes(self, marker: Item) -> bool:
        """Move past the `marker` if the rest of the line has it, and return whether it has."""
        if (found := self.text.find(marker.text, self.column)) >= 0:
            self.column = found + len(marker.text)
        return found >= 0
