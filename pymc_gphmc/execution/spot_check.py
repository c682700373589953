"""Test, usually with one call, whether a simulator is still the one that made some runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit
from scipy.stats import median_abs_deviation

from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.runs.digits import rounding_tolerance
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.run import Run, Runs, failure_cause

N_RECENT_RUNS = 50
"""How many of the latest runs are used to estimate each output's scale."""

_N_EXTREMES = 4  # the largest number of extreme runs to repeat
_NOISY_CALLS = 5  # calls in all, if the simulator turns out to be noisy
_FALSE_ALARMS = 0.001  # the false-alarm rate of each of the two tests for noise


class SpotCheck(NamedTuple):
    """A description of the simulator's change, or None, and the number of calls made to test it."""

    change: str | None
    n_calls: int


def spot_check(runs: Sequence[Run], evaluator: Evaluator) -> SpotCheck:
    """Repeat the latest successful run, and return whether and how the simulator has changed.

    Each output may differ by its own rounding or noise. Only a disagreement costs further calls,
    which tell a change from noise or bad luck. A hash of the function's code would be cheaper, but
    would miss the programs and files that the function uses.
    """
    runs = [run for run in runs if run.is_full_precision] or [run for run in runs if run.is_real]
    if not runs:
        return SpotCheck(None, 0)
    good = [run for run in runs if not run.failure]
    before = (good or runs)[-1]
    tolerance = _tolerance(good) if good else np.zeros(0)
    answers: list[Run] = []
    names = evaluator.simulator.names

    def call_again() -> Run:
        answers.extend(evaluator.evaluate(_jitter(before.inputs, len(answers))[None], "check"))
        return answers[-1]

    for _ in range(2):
        if (change := _change(before, call_again(), tolerance, names)) is None:
            return SpotCheck(None, len(answers))
    first, second = answers
    if good and first.shapes == before.shapes and _change(first, second, tolerance, names):
        while len(answers) < _NOISY_CALLS:
            call_again()
        if _is_noise(before, answers, tolerance):
            return SpotCheck(None, len(answers))
    return SpotCheck(f"at the input {before.inputs} {change}", len(answers))


def change_at_extremes(runs: Sequence[Run], evaluator: Evaluator) -> str | None:
    """Describe any change at the few runs that hold most of the outputs' extremes, or return None.

    A changed limit or threshold shows at the extremes, and may not affect any other run.
    """
    good = Runs(run for run in runs if not run.failure)
    if not good:
        return None
    outputs = _finite(good.outputs)
    sizes = [math.prod(shape) for shape in good[0].shapes]
    weights = (np.ptp(outputs, axis=0) > 0) / np.repeat(sizes, sizes)
    votes = np.bincount(np.r_[outputs.argmax(axis=0), outputs.argmin(axis=0)], np.tile(weights, 2))
    for row in np.argsort(-votes)[: np.clip(np.count_nonzero(votes), 1, _N_EXTREMES)]:
        change, n_calls = spot_check([*good, good[row]], evaluator)
        if change or n_calls == _NOISY_CALLS:
            return change
    return None


def _jitter(inputs: Array, times: int) -> Array:
    """Return `inputs` with their last digits changed, so that rounding error shows as noise."""
    return np.where(inputs == np.rint(inputs), inputs, inputs * (1 + 1e-13 * times))


@np.errstate(all="ignore")
def _tolerance(good: Sequence[Run]) -> Array:
    """Return how far each output of the last run may differ, by rounding or by known noise."""
    alike = [run for run in good if run.shapes == good[-1].shapes]
    outputs = _finite(np.array([run.outputs for run in alike[-N_RECENT_RUNS:]]))
    # The median is used, as a search far from the posterior can give outputs of any size.
    spread = median_abs_deviation(outputs)
    is_single = np.array_equal(outputs, outputs.astype(np.float32))
    tolerance = (1e-5 if is_single else 1e-8) * (np.abs(outputs[-1]) + spread)
    if not good[-1].is_full_precision:
        tolerance += rounding_tolerance(Runs(alike))
    first: dict[bytes, Run] = {}
    for run in alike:
        if (earlier := first.setdefault(run.inputs.tobytes(), run)) is not run:
            noise = np.abs(_finite(run.outputs) - _finite(earlier.outputs))
            tolerance = np.maximum(tolerance, 5 * noise)
    return tolerance


@np.errstate(all="ignore")
def _change(before: Run, now: Run, tolerance: Array, names: Names) -> str | None:
    """Describe how two runs differ, or return None if they agree to within `tolerance`."""
    if now.outputs is None:
        return None if before.outputs is None else f"it now fails with {now.failure}"
    if before.outputs is None:
        return (
            None if failure_cause(now.outputs) else "it now succeeds, but every stored call failed."
        )
    if now.shapes != before.shapes:
        return f"its outputs have shapes {now.shapes}, not {before.shapes}."
    is_same = np.isclose(now.outputs, before.outputs, rtol=0, atol=tolerance, equal_nan=True)
    for j in np.flatnonzero(~is_same):
        label = names.output_labels(now.shapes)[j] if names.has_named_outputs else j
        return f"output {label} is {now.outputs[j]:.12g}, not {before.outputs[j]:.12g}."
    return None


@np.errstate(all="ignore")
def _is_noise(before: Run, answers: list[Run], tolerance: Array) -> bool:
    """Return whether `before` differs from the new `answers` by no more than their noise.

    The run must lie in Student's t prediction interval, both as a whole and in each output.
    """
    sample = np.array([call.outputs for call in answers if call.shapes == before.shapes])
    if (n := len(sample)) < 2:
        return False
    sample = _finite(sample)
    spread = sample.std(axis=0, ddof=1) * np.sqrt(1 + 1 / n)
    distance = np.maximum(np.abs(_finite(before.outputs) - sample.mean(axis=0)) - tolerance, 0)
    whole, each = -stdtrit(n - 1, _FALSE_ALARMS / 2 / np.array([1, spread.size]))
    is_near = np.linalg.norm(distance) <= whole * np.linalg.norm(spread)
    return bool(is_near and (distance <= each * spread).all())


def _finite(outputs: Array | None) -> Array:
    """Return `outputs` with 0 for each non-finite value, as an output that is never read may be."""
    assert outputs is not None
    return np.where(np.isfinite(outputs), outputs, 0.0)
