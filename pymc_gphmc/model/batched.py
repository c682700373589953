"""Compile a function of vectors so that it runs on many rows at once."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pytensor.graph import Variable
from pytensor.graph.replace import vectorize_graph

from pymc_gphmc._compat import compile_function
from pymc_gphmc._types import Array
from pymc_gphmc.simulator.names import Shape


class Batched:
    """Maps float64 matrices to outputs with one more leading axis.

    A row outside the support gives NaN. Vectorising is an optimisation only: whenever it fails,
    the graph runs as written, a row at a time, and any error that is left is the model's own.
    """

    def __init__(
        self, vectors: Sequence[Variable], outputs: Sequence[Variable], shapes: Sequence[Shape]
    ) -> None:
        self._vectors, self._shapes = vectors, shapes
        self._outputs = [output.astype("float64") for output in outputs]
        self._of_matrices = None
        with suppress(Exception):
            self._of_matrices = compile_function(*_vectorised(vectors, self._outputs, shapes))

    def __call__(self, *matrices: Array) -> list[Array]:
        matrices = tuple(np.ascontiguousarray(matrix, dtype=np.float64) for matrix in matrices)
        if self._of_matrices is not None and len(matrices[0]):
            with suppress(Exception):
                return self._of_matrices(*matrices)
        return self._by_rows(matrices)

    @cached_property
    def _of_vectors(self) -> Any:
        return compile_function(self._vectors, self._outputs)

    def _by_rows(self, matrices: Sequence[Array]) -> list[Array]:
        results = [np.full((len(matrices[0]), *shape), np.nan) for shape in self._shapes]
        n_outside = 0
        for i, row in enumerate(zip(*matrices, strict=True)):
            try:
                values = self._of_vectors(*row)
            except Exception as error:
                if not _is_outside_support(error):
                    raise
                n_outside += 1
                continue
            for result, value in zip(results, values, strict=True):
                result[i] = value
        if len(matrices[0]) and not n_outside:
            self._of_matrices = None  # No row was to blame, so it would only fail again.
        return results


def _vectorised(
    vectors: Sequence[Variable], outputs: Sequence[Variable], shapes: Sequence[Shape]
) -> tuple[list[Variable], list[Variable]]:
    matrices = [pt.tensor(dtype="float64", shape=(None, *v.type.shape)) for v in vectors]
    outputs = vectorize_graph(outputs, dict(zip(vectors, matrices, strict=True)))
    n_rows = matrices[0].shape[0]
    return matrices, [
        output if output.ndim > len(shape) else pt.alloc(output, n_rows, *shape)
        for output, shape in zip(outputs, shapes, strict=True)
    ]


def _is_outside_support(error: Exception) -> bool:
    """Whether an index, a factorisation or a check failed, or SciPy refused an overflow."""
    if isinstance(error, IndexError | ArithmeticError | np.linalg.LinAlgError):
        return True
    is_refusal = re.search("infs or NaNs|math domain", str(error).partition("\n")[0])
    return isinstance(error, ParameterValueError) or bool(is_refusal)
