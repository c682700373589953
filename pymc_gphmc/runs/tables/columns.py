"""Find which columns of a table hold which of a simulator's inputs and outputs."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import Coords, Lengths, Shape, axis_labels, fits, labels, plain_label

Found = tuple[list[int], Shape]  # an array's columns, and its shape

# A column's name may join an array's name {0} and a label {1} in any of these ways.
_FORMS = "{0}[{1}]", "{0}({1})", "{0}_{1}", "{0}.{1}", "{0}{1}", "{1}"


class Header:
    """The names of a table's columns. Lookups ignore spaces, and use case only to break a tie."""

    def __init__(self, columns: Iterable[Any], source: str) -> None:
        self.names = list(map(_key, columns))
        self.source = source
        self._places = defaultdict(list)
        for place, name in enumerate(self.names):
            self._places[_lookup_key(name)].append(place)

    def find(self, label: str) -> int | None:
        """Return the index of the column called `label`, or None."""
        return self._only(self._places.get(_lookup_key(_key(label)), []), label)

    def _only(self, places: list[int], label: str) -> int | None:
        """Return the single column among `places`, or None. The exact case breaks a tie."""
        places = [place for place in places if self.names[place] == _key(label)] or places
        if len(places) > 1:
            raise ValueError(f"The header of {self.source} has two columns called {label!r}.")
        return places[0] if places else None

    def places(self, name: str, lengths: Lengths, coords: Coords = ()) -> Found:
        """Return the indices of the columns of the array `name`, and the array's shape.

        The table decides any length that is None. Columns are found by the array's `coords`, or
        else by position. Integers that could be either labels or positions are refused.
        """
        if not any(coords):
            return self._by_position(name, lengths)
        axes = _axes(lengths, coords)
        shape = tuple(map(len, axes))
        by_label = self._by_label(name, axes)
        try:
            found = self._by_position(name, lengths)
        except ValueError:
            if not by_label:
                raise
            if None in by_label:
                missing = labels([name], [shape], {name: coords})[by_label.index(None)]
                cause = f"has no column {missing!r}, nor one for each position in the shape {shape}"
                raise self.error(cause) from None
        else:
            self.check_order(_key(name), found[0], lengths, coords)
            if None in by_label or not by_label:
                return found
        return by_label, shape

    def check_order(
        self, name: str | None, places: list[int], lengths: Lengths, coords: Coords
    ) -> None:
        """Raise if columns that were found by position would have another order as labels.

        Positions that count from 0 are not in doubt, unless every label has a column too.
        """
        first = self.names[places[0]]
        name = name or re.sub(r"[\[(]?[\d,._]*[\])]?$", "", first)
        by_label = self._by_label(name, _axes(lengths, coords))
        moved = {ours for ours, theirs in zip(by_label, places, strict=False) if ours != theirs}
        if None not in by_label or any(_numbers(first[len(name) :])):
            for place in sorted(moved.intersection(places)):
                raise self.error(
                    f"has a column {self.names[place]!r} whose number could be a label or a "
                    f"position. To mean a label, name the dimension, as in {name}[site=1]; to mean "
                    "positions, pass a pair of arrays"
                )

    def stem(self, places: Iterable[int], lengths: Lengths, coords: Coords) -> str | None:
        """Return the array name, such as `head` in `head[north]`, of columns that have `coords`.

        Only the columns at `places` are considered. The result is None if no name fits.
        """
        texts = {plain_label(",".join(index)) for index in product(*_axes(lengths, coords))}
        is_numeric = not any(re.search("[a-z]|\\d-", text) for text in texts)
        stems: Counter[str] = Counter()
        for name in (plain_label(self.names[place]) for place in places):
            marks = re.finditer(r"^|\[" if is_numeric else r"^|[\[(._]", name)
            stems.update(
                name[: m.start()]
                for m in marks
                if texts & {name[m.end() :], name[m.end() :].rstrip("])")}
            )
        most = max(stems.values(), default=0)
        best = [stem for stem in stems if stems[stem] == most]
        if not best or (is_numeric and most < len(texts)):
            return None
        if len(best) > 1 and "y" not in best:
            raise self.error(f"has labelled columns of {' and '.join(best)}. Call the outputs y")
        return "y" if "y" in best else best[0]

    @cached_property
    def _plain(self) -> dict[str, list[int]]:
        """The indices of the columns, by the standard spelling of their names."""
        places = defaultdict(list)
        for place, name in enumerate(self.names):
            places[plain_label(name)].append(place)
        return places

    def _by_label(self, name: str, axes: Coords) -> list[Any]:
        """Return each label's column or None, in whichever of `_FORMS` finds the most columns."""
        readings = []
        for form in _FORMS:
            wanted = [form.format(name, ",".join(index)) for index in product(*axes)]
            readings.append([self._only(self._plain.get(plain_label(x), []), x) for x in wanted])
        return min(readings, key=lambda places: places.count(None))

    def _by_position(self, name: str, lengths: Lengths) -> Found:
        """Return the columns and shape of an array written as `name[0]`, `name1` or the like."""
        shape: Any = tuple(length or 1 for length in lengths)
        if None not in lengths:
            places: Any = [self.find(label) for label in labels([name], [shape])]
            beyond = f"{name}[{','.join(map(str, [*shape[:1], *[0] * len(shape[1:])]))}]"
            if None not in places and not (shape and self.find(beyond) is not None):
                return places, shape
            if math.prod(shape) == 1 and (place := self.find(name)) is not None:
                return [place], shape
        pattern = re.compile(rf"{re.escape(_key(name))}[\[(._]?(\d+(?:[,._]\d+)*)[\]).]?", re.I)
        matches = {place: pattern.fullmatch(each) for place, each in enumerate(self.names)}
        family = {place: _numbers(match[1], r"\d+") for place, match in matches.items() if match}
        if lengths and (grid := _grid(family)) and fits(grid[1], lengths):
            return grid
        missing = next((x for x in labels([name], [shape]) if self.find(x) is None), None)
        cause = f"no column {missing!r}" if missing else f"other columns of {name!r} too"
        raise self.error(f"has {cause}, where {name} has the shape {tuple(lengths)}")

    def unnamed_outputs(self, columns: dict[int, Array], size: int | None) -> list[int]:
        """Return the indices of the columns that hold `size` outputs with no names.

        `columns` maps the index of each candidate to its values. The outputs are a numbered family,
        such as y[0], y[1], in the order of its numbers, or else all the candidates.
        """
        places = list(columns)
        families: defaultdict[str, dict[int, tuple[int, ...]]] = defaultdict(dict)
        for place in places:
            families[re.sub(r"\d+", "", self.names[place])][place] = _numbers(self.names[place])
        grids = {stem: grid[0] for stem, each in families.items() if (grid := _grid(each))}
        if "y[]" in grids and size in (None, len(grids["y[]"])):
            return grids["y[]"]
        sized = {stem: grid for stem, grid in grids.items() if len(grid) == (size or len(grid))}
        if len(sized) == 1:
            [(stem, members)] = sized.items()
            # A numbered family may hold settings instead, which are constant or few among the
            # columns.
            varies = any(len(np.unique(columns[place])) > 1 for place in members)
            if len(places) < 2 * len(members) or ("[" in stem and varies):
                return members
        if [*grids] == ["y[]"]:
            raise self.error(f"has {len(grids['y[]'])} columns of y, for {size} outputs")
        filled = [place for place in places if not np.isnan(columns[place]).all()]
        # Empty columns at either end are for remarks, unless they could be a failed run's outputs.
        if len(filled) == size and len(places) < 2 * len(filled):
            places = places[places.index(filled[0]) : places.index(filled[-1]) + 1]
        if len(places) != (size or max(1, len(places))):
            raise self.error(
                f"has {len(places)} columns of numbers beside the inputs, and the simulator has "
                f"{size} outputs. Keep one column for each, or call them y[0], y[1] and so on"
            )
        for stem, family in families.items():
            names = [self.names[place] for place in family if place in places]
            if not _is_in_order(names) or ("[" in stem and stem not in grids):
                raise self.error(
                    f"has the columns {', '.join(names[:20])}, whose numbers leave their order in "
                    "doubt. Call the outputs y[0], y[1] and so on, or name them with shape={...}"
                )
        return places

    def error(self, cause: str) -> ValueError:
        """Return an error that gives the `cause` and lists the header's columns."""
        listed = ", ".join(f"{name!r:.40}" for name in self.names[:40] if name.isprintable())
        return ValueError(f"The header of {self.source} {cause}. Its columns are: {listed}.")


def _key(name: Any) -> str:
    """Return `name` as text without whitespace."""
    return re.sub(r"\s", "", str(name))


def _axes(lengths: Lengths, coords: Coords) -> Coords:
    """Return the labels along each axis, taking any length that is None from `coords`."""
    shape = tuple(n or len(texts) for n, texts in zip(lengths, coords, strict=True))
    return axis_labels(shape, coords)


def _lookup_key(name: str) -> str:
    """Return `name` in lower case, without any comment mark at its start.

    A header that begins with a name such as `%clay` is read as a comment, and loses its mark.
    """
    return name.lower().lstrip("#%")


def _numbers(name: str, pattern: str = r"(?:(?<![a-zA-Z\d])-)?\d+(?:\.\d+)?") -> tuple[Any, ...]:
    """Return the numbers that appear in a column's `name`."""
    return tuple(map(float, re.findall(pattern, name)))


def _grid(family: dict[int, tuple[int, ...]]) -> Found | None:
    """Return a family's columns in order and their shape, or None if they form no whole array.

    `family` maps each column to the numbers in its name, which may count from 0 or from 1.
    """
    if len({len(index) for index in family.values()}) != 1 or not all(family.values()):
        return None
    places = sorted(family, key=family.__getitem__)
    indices = np.array([family[place] for place in places])
    shape = tuple(int(length) for length in np.ptp(indices, axis=0) + 1)
    if indices.min() not in (0, 1) or math.prod(shape) != len(places):
        return None
    return (places, shape) if np.all(indices - indices.min() == [*np.ndindex(shape)]) else None


def _is_in_order(names: Sequence[str]) -> bool:
    """Return whether the numbers in `names` rise from left to right, with or without signs."""
    signed = [_numbers(name) for name in names]
    unsigned = [tuple(map(abs, numbers)) for numbers in signed]
    return signed == sorted(signed) or unsigned == sorted(unsigned)
