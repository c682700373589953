"""Evaluate a PyTensor function of vectors on many rows at once."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pytensor.graph import Variable
from pytensor.graph.replace import vectorize_graph

from pymc_gphmc.common.compat import compile_function
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.numpy_function import NumPyFunction
from pymc_gphmc.runs.names import Shape

Finish = Callable[[Sequence[Variable], Sequence[Variable]], Sequence[Variable]]
"""A last step that maps a graph's inputs and outputs, of one row or of many, to the results.

Gradients are taken in this step, after vectorising, since PyTensor would vectorise many of them by
a loop over the rows.
"""


class Batched:
    """A function that maps float64 matrices of B rows to arrays with a leading axis of B.

    A row outside the support gives NaN. Vectorising is an optimisation only: whenever it fails,
    the graph runs as written, a row at a time, and any error that is left is the model's own.
    """

    def __init__(
        self,
        vectors: Sequence[Variable],
        outputs: Sequence[Variable],
        shapes: Sequence[Shape],
        finish: Finish = lambda inputs, outputs: outputs,
    ) -> None:
        self._vectors = vectors
        self._shapes = shapes
        outputs = [output.astype("float64") for output in outputs]
        self._outputs = finish(vectors, outputs)
        self._of_matrices: Any = None
        with suppress(Exception):
            matrices = [pt.tensor(dtype="float64", shape=(None, *v.type.shape)) for v in vectors]
            outputs = vectorize_graph(outputs, dict(zip(vectors, matrices, strict=True)))
            results = zip(finish(matrices, outputs), shapes, strict=True)
            graph = matrices, [_with_row_axis(*each, matrices[0].shape[0]) for each in results]
            try:
                self._of_matrices = NumPyFunction(*graph)
            except NotImplementedError:
                self._of_matrices = compile_function(*graph)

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
        """Return the results computed one row at a time, with NaN for rows outside the support."""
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
            # No row was to blame, so the vectorised function would only fail again.
            self._of_matrices = None
        return results


def _with_row_axis(output: Variable, shape: Shape, n_rows: Variable) -> Variable:
    """Return `output` with a leading axis of `n_rows`, repeating it if it has no such axis."""
    return output if output.ndim > len(shape) else pt.alloc(output, n_rows, *shape)


def _is_outside_support(error: Exception) -> bool:
    """Return whether `error` is due to the parameters' values, and not to a fault in the model.

    Such errors are a bad index, a failed matrix factorisation or parameter check, and an overflow.
    """
    if isinstance(error, IndexError | ArithmeticError | np.linalg.LinAlgError):
        return True
    is_refusal = re.search("infs or NaNs|math domain", str(error).partition("\n")[0])
    return isinstance(error, ParameterValueError) or bool(is_refusal)
