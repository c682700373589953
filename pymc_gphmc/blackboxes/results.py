"""Check what a user's function returns, and convert it to arrays."""

from typing import Any

import numpy as np

from pymc_gphmc.common.errors import ResultError
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import CallFailed
from pymc_gphmc.runs.names import Lengths
from pymc_gphmc.runs.run import SENTINEL


def entry(value: Any, key: str, source: str) -> Any:
    """Return the result with this `key` from the `value` that the function `source` returned.

    The whole value is returned if the key is empty, or if the value marks a failure.
    """
    if not key or is_failure(value):
        return value
    try:
        return value[key]
    except (LookupError, TypeError, ValueError):
        found = f"the keys {[*value.keys()]}" if hasattr(value, "keys") else type(value).__name__
        raise ResultError(
            f"{source} must return a dict with the key {key!r}, and returned {found:.200}."
        ) from None


def is_failure(value: Any) -> bool:
    """Return whether `value` is one NaN, infinity or sentinel, which fails a whole result."""
    is_number = np.isscalar(value) or getattr(value, "shape", None) == ()
    return is_number and np.asarray(value).dtype.kind in "if" and not SENTINEL < value < np.inf


def rows_of(value: Any, n_rows: int, source: str) -> list[Any]:
    """Return the `n_rows` rows of the `value` that the vectorised function `source` returned."""
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    if not np.iterable(value) or len(rows := list(value)) != n_rows:
        raise ResultError(
            f"{source} is vectorized, and was given {n_rows} rows. It must return as many along "
            f"its first axis, not {value!r:.80}."
        )
    return rows


def as_result(value: Any, shape: Lengths, source: str) -> Array:
    """Return a float64 copy of `value` with this `shape`, or raise an error that names `source`."""
    try:
        array = value if np.ma.isMaskedArray(value) else np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ResultError(
            f"{source} returned {value!r:.80} ({type(value).__name__}), but must return real "
            f"numbers of shape {shape}. To name several results, give shape= a dict."
        )
    result = np.ma.filled(array.astype(np.float64), np.nan)
    if is_failure(result):
        if None in shape:
            raise CallFailed(f"returned {result} in place of an array")
        return np.full([n or 0 for n in shape], result)
    if result.shape != shape:
        raise ResultError(
            f"{source} returned shape {result.shape}, but shape {shape} was expected. Correct "
            "the function or the blackbox's shape=; if a solver stopped early, return NaN. If "
            "the shape follows an argument, say so, as in shape=lambda rate, times: times.shape."
        )
    return result


def source_of(name: str, key: str) -> str:
    """Return the words with which a message names the function, and its result with this `key`."""
    return f"{name}, for {key!r}," if key else name
