"""What a simulator's inputs and outputs are called, in tables, stores, reports and plots."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

Shape = tuple[int, ...]
Lengths = tuple[int | None, ...]  # a shape in which None is any length
Coords = Sequence[Sequence[str]]  # an array's labels along each axis; empty where it has none


@dataclass(frozen=True)
class Names:
    """A simulator's names, in the order in which its runs hold their numbers.

    Attributes
    ----------
    inputs : mapping of str to shape
    outputs : sequence of str
        One for each result. All are empty if the model names none.
    arguments : sequence of str
        Those of its blackbox, data included, if it has just one.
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
        """Undo `document`."""
        inputs = {name: tuple(shape) for name, shape in document["inputs"]}
        return cls(inputs, document["outputs"], document["arguments"], document["columns"])

    def document(self) -> dict[str, Any]:
        """The names as files hold them."""
        return {
            "inputs": list(self.inputs.items()),
            "outputs": self.outputs,
            "arguments": self.arguments,
            "columns": self.columns,
        }

    @property
    def has_named_outputs(self) -> bool:
        return any(self.outputs)

    @property
    def results(self) -> Sequence[str]:
        """The names of the outputs or, if they have none, `y`, `y.1` and so on."""
        return self.outputs if self.has_named_outputs else distinct("y" for _ in self.outputs)

    @property
    def by_position(self) -> "Names":
        """The same names with no coords, so that every label holds a position."""
        return replace(self, input_coords={}, output_coords={})

    @property
    def input_labels(self) -> list[str]:
        return labels(self.inputs, self.inputs.values(), self.input_coords)

    def output_labels(self, shapes: Sequence[Shape]) -> list[str]:
        """A label for each output, given the results' `shapes`; none if nothing names them."""
        if self.has_named_outputs or (self.output_coords and not self.columns):
            return labels(self.results, shapes, self.output_coords) if shapes else []
        return list(self.columns)


def labels(
    names: Iterable[str], shapes: Iterable[Shape], coords: Mapping[str, Coords] | None = None
) -> list[str]:
    """A label for each number in some arrays, such as `width`, `grid[0,1]` or `head[north, 3]`."""
    found = []
    for name, shape in zip(names, shapes, strict=True):
        axes = axis_labels(shape, (coords or {}).get(name, ()))
        comma = "," if axes == axis_labels(shape) else ", "
        found += [f"{name}[{comma.join(index)}]" if index else name for index in product(*axes)]
    return found


def axis_labels(shape: Shape, coords: Coords = ()) -> list[list[str]]:
    """The labels along each axis: its `coords` if they have its length, and else its positions."""
    pairs = zip(shape, coords if len(coords) == len(shape) else [()] * len(shape), strict=True)
    return [[*map(str, texts if len(texts) == n else range(n))] for n, texts in pairs]


def fits(shape: Shape, lengths: Lengths) -> bool:
    pairs = zip(shape, lengths, strict=True)
    return len(shape) == len(lengths) and all(length in (None, found) for found, length in pairs)


def distinct(names: Iterable[str]) -> list[str]:
    """`names`, with repeats numbered as pandas numbers them: `flow`, `flow.1`, `flow.2`."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        numbered.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return numbered
