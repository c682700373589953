"""The layout of a control file: its sections, its options, and its tables in either version."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pymc_gphmc.pest.text import Line, read_lines

_WORD = re.compile(r"""(?:"([^"]*)"|'([^']*)'|(\S+))""")
_OPTION = re.compile(r"(\w+)\s*\(([^)]*)\)")


class Row(NamedTuple):
    """A row of a table, whose `cells` have PEST's column names. An empty cell is left out."""

    line: Line
    cells: Mapping[str, str]

    def text(self, column: str) -> str:
        if column not in self.cells:
            raise self.line.error(f"{column.upper()} is missing.")
        return self.cells[column]

    def name(self, column: str) -> str:
        return self.text(column).lower()

    def value(self, column: str, default: float | None = None) -> float:
        if column not in self.cells and default is not None:
            return default
        return self.line.value(self.text(column), column.upper())


class Sections:
    """The lines of a control file, by section and without comments.

    Attributes
    ----------
    first : Line
        The file's first line, at which a fault of the whole file is reported.
    options : dict of str to Line
        The options of the lines ``++name(value)`` and of the section "control data keyword". The
        text of each line is the option's value.
    """

    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        lines = read_lines(path)
        self.first = lines[0]
        lines = [line._replace(text=re.sub(r"(^|\s)#.*", "", line.text).strip()) for line in lines]
        lines = [line for line in lines if line.text]
        if not (lines and lines[0].text.lower().startswith("pcf")):
            raise self.first.error("a control file must begin with 'pcf'.")
        self.options: dict[str, Line] = {}
        self._lines: dict[str, list[Line]] = {}
        section = ""
        for line in lines[1:]:
            if line.text.startswith("++"):
                text = line.text.partition("#")[0]
                if text.strip("+ \t") and not _OPTION.search(text):
                    raise line.error("an option must have the form ++name(value).")
                for name, value in _OPTION.findall(text):
                    self.options[name.lower()] = line._replace(text=value.strip(" '\""))
            elif line.text.startswith("*"):
                section = " ".join(line.text[1:].lower().split())
            elif section == "control data keyword":
                name, *values = words(line)
                self.options[name.lower()] = line._replace(text=" ".join(values))
            elif line.text.startswith("&") and self.lines(section):
                last = self._lines[section].pop()
                self._lines[section].append(last._replace(text=f"{last.text} {line.text[1:]}"))
            else:
                self._lines.setdefault(section, []).append(line)

    def lines(self, section: str) -> list[Line]:
        return self._lines.get(section, [])

    def rows(self, section: str, columns: Sequence[str]) -> list[Row]:
        """Return a section's own rows, which have these `columns`, and those of its files."""
        own = [_row(line, columns, words(line)) for line in self.lines(section)]
        return own + self.external_rows(section)

    def external_rows(self, section: str) -> list[Row]:
        """Return the rows of the files that the external form of a section names."""
        lines = self.lines(f"{section} external")
        return [row for line in lines for row in self._table(line)]

    def _table(self, line: Line) -> Iterator[Row]:
        """Yield the rows of the file that `line` names, with its options such as ``sep=w``."""
        name, *others = words(line)
        options = dict(word.lower().partition("=")[::2] for word in others)
        separator = options.get("sep", ",")
        missing = "", "nan", options.get("missing_values")
        columns: list[str] = []
        for each in read_lines(line.file(self.folder, name)):
            if each.text.strip(f" \t{separator}") == "" or each.text.startswith("#"):
                continue
            try:
                cells = words(each) if separator == "w" else _cells(each.text, separator)
            except (csv.Error, TypeError, ValueError) as error:
                raise each.error(f"it cannot be split at {separator!r}: {error}.") from None
            if not columns:
                columns = [cell.lower() for cell in cells]
            elif len(cells) > len(columns):
                raise each.error(f"it has {len(cells)} cells, and the header has {len(columns)}.")
            else:
                yield _row(each, columns, [cell * (cell.lower() not in missing) for cell in cells])


def words(line: Line) -> list[str]:
    """Return the words of a line. A word in quotes may hold spaces."""
    return ["".join(groups) for groups in _WORD.findall(line.text)]


def _cells(text: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([text], delimiter=separator))]


def _row(line: Line, columns: Sequence[str], cells: Sequence[str]) -> Row:
    return Row(line, {column: cell for column, cell in zip(columns, cells, strict=False) if cell})
