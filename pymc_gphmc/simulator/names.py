"""What a simulator's inputs and outputs are called, in tables, stores, reports and plots."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Lengths = tuple[int | None, ...]  # a shape in which None is any length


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
    """

    inputs: Mapping[str, Shape] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    arguments: Sequence[str] = ()
    columns: Sequence[str] = ()
    is_ordered: bool = True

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
    def input_labels(self) -> list[str]:
        return labels(self.inputs, self.inputs.values())

    def output_labels(self, shapes: Sequence[Shape]) -> list[str]:
        """A label for each output, given the results' `shapes`; none if they have no names."""
        return labels(self.outputs, shapes) if self.has_named_outputs else list(self.columns)


def labels(names: Iterable[str], shapes: Iterable[Shape]) -> list[str]:
    """A label for each number in some arrays, such as `width`, `depth[0]` or `grid[0,1]`."""
    return [
        f"{name}[{','.join(map(str, index))}]" if index else name
        for name, shape in zip(names, shapes, strict=True)
        for index in np.ndindex(*shape)
    ]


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
