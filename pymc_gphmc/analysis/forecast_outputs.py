"""Emulate a simulator's outputs at many draws, with and without the emulator's errors."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.global_emulator import MAX_RUNS, GlobalEmulator
from pymc_gphmc.emulator.outputs import imputed
from pymc_gphmc.emulator.space_filling import Levels, nearest
from pymc_gphmc.runs.run import Runs


class EmulatedOutputs(NamedTuple):
    """Three versions (n, ...) of the outputs at n draws, whose differences show their error.

    Attributes
    ----------
    mean : ndarray
        The emulator's mean.
    nearby : ndarray
        The mean, plus an error like the held-out error of the nearest run.
    random : ndarray
        The mean, plus an error like that of a random run. The forecast reports this version.
    """

    mean: Array
    nearby: Array
    random: Array

    @classmethod
    @sampler_arithmetic()
    def of(
        cls, runs: Runs, draws: Array, levels: Levels, rng: np.random.Generator, basis: Any = None
    ) -> Self:
        """Return the outputs at the inputs `draws` (n, d), from an emulator fitted to `runs`.

        `basis` is an optional scikit-learn transformer, in whose space the outputs are emulated.

        A draw at which the simulator was called keeps its true outputs. An output that is not
        finite in the nearest run is not finite at the draw. No random error is added where the draw
        and its nearest run both lie on a plateau, such as a reservoir's spill of zero. An output
        that is a whole number in every run is rounded at every draw.
        """
        seen = runs.outputs
        rows = nearest(draws, runs.inputs, levels)
        real = seen[rows]
        is_real = np.all(runs.inputs[rows] == draws, axis=1, keepdims=True) | ~np.isfinite(real)
        if basis:
            pairs = zip(runs, basis.fit_transform(imputed(seen)), strict=True)
            runs = Runs(replace(run, outputs=z, shapes=(z.shape,)) for run, z in pairs)
        emulator = GlobalEmulator.fit(runs, levels, MAX_RUNS)
        mean = emulator.mean(draws)
        nearby = emulator.errors_like(draws, nearest(draws, emulator.runs.inputs, levels))
        anywhere = emulator.errors_like(draws, rng.integers(len(emulator.runs), size=len(draws)))
        errors = 0, nearby, rng.choice([-1, 1], (len(draws), 1)) * anywhere
        outputs = [basis.inverse_transform(mean + e) if basis else mean + e for e in errors]
        mean, nearby, random = outputs
        is_flat = _on_plateau(seen)[rows] & (abs(mean - real) < 3 * np.std(random - mean, axis=0))
        random = np.where(is_flat, real, random)
        is_count = np.all((seen == np.rint(seen)) | np.isnan(seen), axis=0)
        outputs = [np.where(is_count, np.rint(each), each) for each in (mean, nearby, random)]
        return cls._make(np.where(is_real, real, each) for each in outputs)


def _on_plateau(outputs: Array) -> Array:
    """Return a mask (n, m) of the outputs at a minimum or maximum that three or more runs share."""
    is_end = np.array([outputs == outputs.min(axis=0), outputs == outputs.max(axis=0)])
    return np.any(is_end & (is_end.sum(axis=1, keepdims=True) >= 3), axis=0)
