"""Hash inputs and the constants of a graph, so that stored runs can be matched with a model."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
from pytensor.graph import Constant, Variable
from scipy import sparse

from pymc_gphmc.common.hashes import digest
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.naming import arguments_in_order
from pymc_gphmc.model.opaque import all_nodes, is_opaque

LEAST_RUN_NUMBER = 10**8


def rounded_for_digest(numbers: Array) -> str:
    """Return `numbers` as text, without their last digits, which depend on the processor."""
    return repr([f"{x:.6g}" for x in numbers.round(12).ravel() + 0.0])


def run_numbers(inputs: Array, key: str) -> Array:
    """Return a nine-digit number (n,) that identifies each row of `inputs` under a `key`.

    The numbers are hashes of rounded inputs, so they are the same on any processor.
    """
    hashes = [zlib.crc32(key.encode() + row.tobytes()) for row in _rounded(inputs)]
    return LEAST_RUN_NUMBER + np.array(hashes) % (9 * LEAST_RUN_NUMBER)


def data_key(outputs: Iterable[Variable], order: Sequence[str]) -> str:
    """Return a hash of the constants that `outputs` depend on, or "" if there are none.

    The hash is the same on any processor. Rewrites may reorder arithmetic, so a constant's place
    among the arguments counts only for an opaque Op. A blackbox's arguments take their places from
    the `order` of their names.
    """
    parts = [
        digest(place if is_opaque(node.op) else -1, _rounded(numbers))
        for node in all_nodes(outputs)
        for place, variable in enumerate(arguments_in_order(node, order))
        if (numbers := _constant_value(variable)) is not None
    ]
    return digest(*sorted(parts)) if parts else ""


def _constant_value(variable: Variable) -> Array | None:
    """Return the value of a numeric constant, or None for any other variable."""
    if not isinstance(variable, Constant):
        return None
    data = variable.data
    array = np.asarray(sparse.find(data) if sparse.issparse(data) else data)
    return array if array.dtype.kind in "biufc" else None


def _rounded(numbers: Array) -> Array:
    """Return `numbers` with floats rounded to single precision, but kept in double's range."""
    if numbers.dtype.kind == "c":
        return _rounded(np.stack([numbers.real, numbers.imag]))
    if numbers.dtype.kind != "f":
        return numbers.astype(np.int64)
    mantissa, exponent = np.frexp(numbers.astype(np.float64))
    with np.errstate(over="ignore"):
        rounded = np.ldexp(mantissa.astype(np.float32).astype(np.float64), exponent)
    # All NaNs must have the same bytes, and so must both zeros.
    return np.where(np.isnan(rounded), np.nan, rounded + 0.0)
