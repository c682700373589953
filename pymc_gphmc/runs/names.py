"""What a simulator's inputs and outputs are called, in tables, stores, reports and plots."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

Shape = tuple[int, ...]
Lengths = tuple[int | None, ...]  # a shape in which None is any length
Coords = Sequence[Sequence[str]]  # an array's labels along each axis; empty where it has none

_COORDS = "input_coords", "output_coords"


@dataclass(frozen=True)
class Names:
    """A simulator's names, in the order in which its runs hold their numbers.

    Attributes
    ----------
    inputs : mapping of str to shape
    outputs : sequence of str
        A name for each result. All are empty if the model names none.
    arguments : sequence of str
        The names of the blackbox's arguments, data included, if there is just one blackbox.
    columns : sequence of str
        For outputs with no names, the columns that the first table gave them.
    is_ordered : bool
        Whether the user has declared the order of the inputs.
    input_coords, output_coords : mapping of str to coords
        The model's labels, for those of the `inputs` and of the `results` that have any.
    """

    inputs: Mapping[str, Shape] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    arguments: Sequence[str] = ()
    columns: Sequence[str] = ()
    is_ordered: bool = True
    input_coords: Mapping[str, Coords] = field(default_factory=dict)
    output_coords: Mapping[str, Coords] = field(default_factory=dict)

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> "Names":
        """Return the names that a file's `document` holds. This inverts the method `document`."""
        inputs = {name: tuple(shape) for name, shape in document["inputs"]}
        lists = (document[key] for key in ("outputs", "arguments", "columns"))
        return cls(inputs, *lists, **{key: document.get(key, {}) for key in _COORDS})

    def document(self) -> dict[str, Any]:
        """Return the names as plain data for a file."""
        return {
            "inputs": list(self.inputs.items()),
            "outputs": self.outputs,
            "arguments": self.arguments,
            "columns": self.columns,
        } | {key: getattr(self, key) for key in _COORDS if getattr(self, key)}

    @property
    def has_named_outputs(self) -> bool:
        return any(self.outputs)

    @property
    def results(self) -> Sequence[str]:
        """The name of each result: the model's own, or else `y`, `y.1` and so on."""
        return self.outputs if self.has_named_outputs else distinct("y" for _ in self.outputs)

    @property
    def by_position(self) -> "Names":
        """A copy without coords, whose labels hold positions, as in `head[0]`."""
        return self.with_coords(Names())

    def with_coords(self, other: "Names") -> "Names":
        """Return a copy that has the coords of `other`."""
        return replace(self, input_coords=other.input_coords, output_coords=other.output_coords)

    @property
    def input_labels(self) -> list[str]:
        return labels(self.inputs, self.inputs.values(), self.input_coords)

    def output_labels(self, shapes: Sequence[Shape]) -> list[str]:
        """Return a label for each output, given the results' `shapes`; [] if nothing names them."""
        if self.has_named_outputs or self.output_coords:
            return labels(self.results, shapes, self.output_coords) if shapes else []
        return list(self.columns)

    def relabelling(self, earlier: "Names") -> str | None:
        """Describe the first label that differs from the `earlier` coords, or return None."""
        for key in _COORDS:
            for name, coords in getattr(earlier, key).items():
                for axes in zip(coords, getattr(self, key).get(name, ()), strict=False):
                    for old, new in zip(*axes, strict=False):
                        if plain_label(old) != plain_label(new):
                            return f"{name}[{old}] where the model has {name}[{new}]"
        return None

    def unused_name(self, column: str) -> str:
        """Return a name for an extra `column` that is not yet taken: `run`, or else `run_`."""
        while column in (*self.input_labels, *self.outputs):
            column += "_"
        return column


def labels(
    names: Iterable[str], shapes: Iterable[Shape], coords: Mapping[str, Coords] = {}
) -> list[str]:
    """Return a label for each number in some arrays: `width`, `grid[0,1]` or `head[north, 3]`."""
    found = []
    for name, shape in zip(names, shapes, strict=True):
        axes = axis_labels(shape, coords.get(name, ()))
        comma = "," if axes == axis_labels(shape) else ", "
        found += [f"{name}[{comma.join(index)}]" if index else name for index in product(*axes)]
    return found


def axis_labels(shape: Shape, coords: Coords = ()) -> list[list[str]]:
    """Return the labels along each axis: its `coords` if they fit, and else its positions."""
    pairs = zip(shape, coords if len(coords) == len(shape) else [()] * len(shape), strict=True)
    return [[*map(str, texts if len(texts) == n else range(n))] for n, texts in pairs]


def plain_label(label: str) -> str:
    """Return `label` in a standard spelling, so that labels can be compared.

    Case and spaces are dropped, as is the `well=` of `head[well=2]`. Dates and decimals each get
    one form.
    """
    label = re.sub(r"(?<=[\[,])\w*=|\s", "", label.lower())
    label = re.sub(r"(\d{4}-\d\d-\d\d)t?([\d:.]*)", lambda m: m[1] + m[2].rstrip("0:."), label)
    return re.sub(r"(?<![^\[,])-?\d+\.\d+(?![^],])", lambda m: f"{float(m[0]):.12g}", label)


def fits(shape: Shape, lengths: Lengths) -> bool:
    """Return whether `shape` matches `lengths`, in which None is any length."""
    pairs = zip(shape, lengths, strict=True)
    return len(shape) == len(lengths) and all(length in (None, found) for found, length in pairs)


def distinct(names: Iterable[str]) -> list[str]:
    """Return `names` with repeats numbered as pandas numbers them: `flow`, `flow.1`, `flow.2`."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        numbered.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return numbered
