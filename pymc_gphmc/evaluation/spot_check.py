"""Tell, from one call, whether a simulator is still the one that filled a store."""

from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit

from pymc_gphmc._types import Array
from pymc_gphmc.evaluation.call import Call
from pymc_gphmc.evaluation.errors import StoreError
from pymc_gphmc.evaluation.store import Store


def spot_check(store: Store, call_at: Callable[[Array], Call]) -> None:
    """Repeat one stored call, and raise unless the answers agree up to rounding and known noise."""
    pairs = store.repeated_pairs()
    scatter = [_distance(first, second) for first, second in pairs]
    # Noise can vary with the input, so return to where it was measured.
    before = pairs[int(np.argmax(scatter))][0] if any(scatter) else store.latest()
    if before is None:
        return
    if change := _change(before, call_at(before.inputs), _allowance(scatter)):
        raise StoreError(
            f"The simulator has changed since it filled {store.path}: at the input "
            f"{before.inputs} {change}\nThe file was left as it is: restore the simulator and "
            "its data, or give store= a new path."
        )


def _change(before: Call, now: Call, allowance: float) -> str | None:
    """Describe how two answers differ, if they do."""
    if now.outputs is None:
        return None if before.outputs is None else f"it now fails with {now.failure}"
    if before.outputs is None:
        return "it now succeeds, while every stored call failed."
    if now.shapes != before.shapes:
        return f"its outputs have shapes {now.shapes}, not {before.shapes}."
    gaps = np.abs(now.outputs - before.outputs)
    excess = np.maximum(gaps - _rounding(before.outputs), 0)
    if np.linalg.norm(excess) <= allowance:
        return None
    worst = np.argmax(excess)
    return (
        f"output {worst} is {now.outputs[worst]:.12g}, not {before.outputs[worst]:.12g}, which "
        "neither rounding nor the store's repeated calls explain."
    )


def _rounding(outputs: Array) -> Array:
    """How far another processor or BLAS may move each output."""
    with np.errstate(over="ignore"):
        single_precision = np.array_equal(outputs, outputs.astype(np.float32))
    size = np.abs(outputs)
    return (1e-5 if single_precision else 1e-8) * (size + 1e-4 * size.max(initial=0))


def _allowance(scatter: list[float]) -> float:
    """A distance that noise exceeds at most once in 500 times, by Student's t."""
    if not scatter:
        return 0.0
    return float(stdtrit(len(scatter), 0.999) * np.sqrt(np.mean(np.square(scatter))))


def _distance(first: Call, second: Call) -> float:
    assert first.outputs is not None
    assert second.outputs is not None
    return float(np.linalg.norm(first.outputs - second.outputs))
