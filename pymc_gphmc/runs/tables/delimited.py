"""Split a text file of runs into a data frame of its cells."""

import csv
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from pymc_gphmc.common.messages import warn

_COMMENT = re.compile(r"^\s*[#%]+(?!N/A|[A-Z/0]+[!?]) *")  # A spreadsheet's #DIV/0! is a cell.
_BLANK_OR_RULE = re.compile(r"\s*|\s*[|:+]*[-=]{3}[-=:|+\s]*")
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[-+.,\dEeDd]*|nan")
_MAX_TITLE = 1000  # the most lines that are searched for the header
# A delimiter inside a name is replaced by a character from Unicode's private use area.
_ESCAPES = {ord(each): 0xE000 + ord(each) for each in "\t;|, "}


class Cells(NamedTuple):
    """A table's cells, with descriptions of its `source` and of each row's place, for messages."""

    frame: pd.DataFrame
    source: str
    places: Sequence[str]
    has_index: bool = False  # whether the rows have labels, and not only their order
    is_open: bool = False  # whether no line break follows the last row


def read_cells(path: Path, names: Sequence[str]) -> Cells:
    """Return the cells of a text file, below the header line that holds the `names`.

    If the file has no header, the columns are numbered.
    """
    lines = _escape_delimiters(path.read_text("utf-8-sig", errors="replace"), names).split("\n")
    if "\0" in lines[0]:
        raise ValueError(
            f"{path} is not text in UTF-8. If it is a workbook, save it as CSV or pass "
            "pandas.read_excel(path); for another encoding, pass pandas.read_csv(path, encoding=)."
        )
    start = _find_header(lines, [name.translate(_ESCAPES) for name in names], path)
    is_bare = all(map(_NUMBER.fullmatch, _split(lines[start])))
    later = [] if is_bare else _later_headers(lines, start, path)
    edges = [start, *later, len(lines)]
    frames = [_part(lines, top, end, path, is_bare=is_bare) for top, end in pairwise(edges)]
    frame = pd.concat(frames)
    if not is_bare:
        frame.columns = frame.columns.str.translate({new: old for old, new in _ESCAPES.items()})
    places = [f"line {number} of {path}" for number in frame.index]
    is_open = len(lines) in frame.index
    if has_index := [*frame.columns[:1]] == [""]:
        frame.index = pd.Index(frame.iloc[:, 0])
    return Cells(frame, str(path), places, has_index, is_open)


def _escape_delimiters(text: str, names: Sequence[str]) -> str:
    """Return `text` with placeholders for the delimiters inside `names` and inside brackets."""
    unsafe = sorted(
        (name for name in names if name != name.translate(_ESCAPES)), key=len, reverse=True
    )
    pattern = "|".join([*map(re.escape, unsafe), r"\[(?<=\w\[)[^][\n]*]"])
    return re.sub(pattern, lambda match: match[0].translate(_ESCAPES), text)


def _is_row(line: str) -> bool:
    """Return whether `line` is not blank, a comment or a horizontal rule."""
    return not (_COMMENT.match(line) or _BLANK_OR_RULE.fullmatch(line))


def _delimiter(line: str) -> str:
    """Return the delimiter of `line`: a tab, semicolon, bar or comma, or else a space."""
    bare = re.sub(r'\[.*?]|".*?"', "", line)
    return next((each for each in "\t;|," if each in bare), " ")


def _split(line: str, delimiter: str | None = None) -> list[str]:
    """Return the cells of one line, without any comment mark at its start."""
    line = _COMMENT.sub("", line)
    delimiter = delimiter or _delimiter(line)
    text = line.strip() if delimiter == " " else line
    return [*map(str.strip, next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)))]


def _find_header(lines: Sequence[str], names: Sequence[str], path: Path) -> int:
    """Return the index of the header line.

    Lines that hold some of the `names` are ranked by whether they fit the row of numbers below
    them, and then by how many names they hold. If no line holds a name, the first row is returned.
    """
    words = "|".join(map(re.escape, names[:20]))
    pattern = re.compile(rf"(?<![\w.])(?:{words})(?![a-z])|\[\d", re.IGNORECASE)
    rows = [place for place, line in enumerate(lines[:_MAX_TITLE]) if _is_row(line)]
    scores: dict[int, tuple[bool, int, bool]] = {}
    for place, line in enumerate(lines[:_MAX_TITLE]):
        if scores and _is_row(line) and _is_mostly_numbers(_split(line)):
            break
        if found := set(pattern.findall(line)):
            below = next((lines[row] for row in rows if row > place), "")
            cells = _split(below, _delimiter(line if _is_row(line) else below))
            fits = abs(len(cells) - len(_split(line))) < 2 and any(map(_NUMBER.fullmatch, cells))
            scores[place] = fits, len(found), _is_row(line)
    if not scores:
        return rows[0] if rows else 0
    best = max(scores, key=scores.__getitem__)
    for place, (fits, _, is_row) in scores.items():
        is_rival = (fits and place < best) if is_row else scores[place] == scores[best]
        if is_rival and not _is_row(lines[best]) and _split(lines[place]) != _split(lines[best]):
            raise _two_headers_error(min(place, best), max(place, best), path)
    return best


def _is_mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > sum(map(bool, cells))


def _later_headers(lines: Sequence[str], start: int, path: Path) -> list[int]:
    """Return the indices of the lines that repeat the header, as where files were joined.

    Each part must have the same columns, in any order.
    """
    header = _split(lines[start])
    later = []
    for place in range(start + 1, len(lines)):
        if any(name in lines[place] for name in header[:20] if name):
            cells = _split(lines[place])
            is_above_numbers = not _is_row(lines[place]) and any(map(_is_row, lines[place:][:2]))
            if sorted(cells) == sorted(header):
                later.append(place)
            elif is_above_numbers and len(cells) == len(header) and not _is_row(lines[start]):
                raise _two_headers_error(start, place, path)
    return later


def _two_headers_error(first: int, second: int, path: Path) -> ValueError:
    return ValueError(
        f"Line {first + 1} and line {second + 1} of {path} could each be the header, and name "
        "other columns. Remove one, or keep one table in each file."
    )


def _part(lines: Sequence[str], top: int, end: int, path: Path, *, is_bare: bool) -> pd.DataFrame:
    """Return the rows under the header at `top`, indexed by their line numbers."""
    header = _split(lines[top])
    first = top if is_bare else top + 1
    body = [line if _is_row(line) else "" for line in lines[first:end]]
    # numpy.savetxt writes its header as a comment, which it does not delimit.
    delimiter = _delimiter(next(filter(_is_row, lines[top:end]), ""))
    # Between single spaces a cell can be empty, as pandas leaves it for NaN.
    spaced = lines[top].split(" ")
    is_single = delimiter == " " and spaced in (header, ["", *header])
    if is_single := is_single and all(x.count(" ") == len(spaced) - 1 for x in body if x):
        header = spaced
    elif delimiter == " ":
        body = [line.strip() for line in body]
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=not is_single)
    rows = {}
    try:
        for cells in filter(None, reader):
            rows[first + reader.line_num] = [cell.strip() for cell in cells]
    except csv.Error as error:
        raise ValueError(f"In line {first + reader.line_num} of {path}: {error}.") from None
    if _has_row_names(rows, len(header)):
        header = ["", *header]
    rows = _complete_rows(rows, header, path, is_last=end == len(lines))
    columns = range(len(header)) if is_bare else header
    return pd.DataFrame([*rows.values()], list(rows), columns, dtype=object)


def _has_row_names(rows: dict[int, list[str]], width: int) -> bool:
    """Return whether rows begin with a label that the header omits, as R and pandas write them."""
    longer = [cells for cells in rows.values() if len(cells) == width + 1]
    is_labelled = not any(re.match(r"[-+]?\d*[.,]\d", cells[0]) for cells in longer)
    return is_labelled and 2 * len(longer) >= len(rows) and any(cells[-1] for cells in longer)


def _complete_rows(
    rows: dict[int, list[str]], header: list[str], path: Path, *, is_last: bool
) -> dict[int, list[str]]:
    """Return `rows`, each as wide as the header, without a last line that was cut short."""
    width = len(header)
    least = max((place + 1 for place, name in enumerate(header) if name), default=0)
    whole = {}
    for number, cells in rows.items():
        is_short = any(cells) and len(cells) < least
        if is_short and is_last and number == max(rows):
            message = f"Line {number} of {path}, its last line, was cut short, and is not used."
            warn(message)
        elif is_short or any(cells[width:]):
            raise ValueError(
                f"In line {number} of {path}: there are {len(cells)} cells, and the header has "
                f"{least}. Write NaN for a missing number, and decimal commas only between other "
                "delimiters."
            )
        else:
            whole[number] = (cells + [""] * width)[:width]
    return whole
