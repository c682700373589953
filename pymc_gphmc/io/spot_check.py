"""Tell, from one call, whether a simulator is still the one that filled a store."""

from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit

from pymc_gphmc._types import Array
from pymc_gphmc.io.store import Store
from pymc_gphmc.simulator.errors import StoreError
from pymc_gphmc.simulator.runs import Run

NOISY_CALLS = 5


def spot_check(store: Store, call_at: Callable[[Array], Run]) -> None:
    """Repeat one stored call, and raise unless the answers agree up to rounding or noise.

    Nothing cheaper will do: a hash of the function's code misses the programs and files behind
    it. Only a disagreement costs further calls, which tell a change from noise or bad luck.
    """
    if (before := store.latest()) is None:
        return
    answers: list[Run] = []
    while len(answers) < 2:
        answers.append(call_at(before.inputs))
        if (change := _change(before, answers[-1])) is None:
            return
    if _change(*answers):
        answers += [call_at(before.inputs) for _ in range(NOISY_CALLS - len(answers))]
        if _is_noise(before, answers):
            return
    raise StoreError(
        f"The simulator has changed since it filled {store.path}: at the input {before.inputs} "
        f"{change}\nThe file was left as it is: restore the simulator and its data, or give "
        "store= a new path."
    )


def _change(before: Run, now: Run) -> str | None:
    """Describe how two answers differ, if they do by more than rounding."""
    if now.outputs is None:
        return None if before.outputs is None else f"it now fails with {now.failure}"
    if before.outputs is None:
        return "it now succeeds, while every stored call failed."
    if now.shapes != before.shapes:
        return f"its outputs have shapes {now.shapes}, not {before.shapes}."
    excess = np.abs(now.outputs - before.outputs) - _rounding(before.outputs)
    if (excess <= 0).all():
        return None
    worst = np.argmax(excess)
    return f"output {worst} is {now.outputs[worst]:.12g}, not {before.outputs[worst]:.12g}."


def _rounding(outputs: Array) -> Array:
    """How far another processor or BLAS may move each output."""
    with np.errstate(over="ignore"):
        single_precision = np.array_equal(outputs, outputs.astype(np.float32))
    size = np.abs(outputs)
    return (1e-5 if single_precision else 1e-8) * (size + 1e-4 * size.max(initial=0))


def _is_noise(before: Run, answers: list[Run]) -> bool:
    """Whether `before` is within Student's prediction interval, which misses once in 500 times."""
    sample = np.array([call.outputs for call in answers if call.shapes == before.shapes])
    if before.outputs is None or (n := len(sample)) < 2:
        return False
    spread = np.sqrt(sample.var(axis=0, ddof=1).sum() * (1 + 1 / n))
    distance = np.linalg.norm(before.outputs - sample.mean(axis=0))
    return bool(distance <= stdtrit(n - 1, 0.999) * spread)
