"""Compile a function of vectors so that it runs on many rows at once."""

from collections.abc import Sequence

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pytensor.graph import Variable
from pytensor.graph.replace import vectorize_graph

from pymc_gphmc._types import Array
from pymc_gphmc.model.layout import Shape

# How a graph says that one row lies outside the support: an index, a factorisation, a check.
_OUTSIDE_SUPPORT = (IndexError, np.linalg.LinAlgError, ParameterValueError, ValueError)


class Batched:
    """Maps float64 matrices to outputs with one more leading axis; a row that raises gives NaN."""

    def __init__(
        self, vectors: Sequence[Variable], outputs: Sequence[Variable], shapes: Sequence[Shape]
    ) -> None:
        matrices = [pt.tensor(dtype="float64", shape=(None, *v.type.shape)) for v in vectors]
        outputs = vectorize_graph(
            [output.astype("float64") for output in outputs],
            dict(zip(vectors, matrices, strict=True)),
        )
        n_rows = matrices[0].shape[0]
        outputs = [
            output if output.ndim > len(shape) else pt.alloc(output, n_rows, *shape)
            for output, shape in zip(outputs, shapes, strict=True)
        ]
        self._shapes = shapes
        self._function = pytensor.function(
            matrices, outputs, on_unused_input="ignore", trust_input=True
        )

    def __call__(self, *matrices: Array) -> list[Array]:
        try:
            return self._function(*map(np.ascontiguousarray, matrices))
        except _OUTSIDE_SUPPORT:
            if len(matrices[0]) <= 1:
                return [np.full((len(matrices[0]), *shape), np.nan) for shape in self._shapes]
        halves = zip(*(np.array_split(matrix, 2) for matrix in matrices), strict=True)
        return [np.concatenate(parts) for parts in zip(*(self(*h) for h in halves), strict=True)]
