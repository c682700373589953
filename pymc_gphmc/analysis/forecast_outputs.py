"""A simulator's outputs at many draws, with and without the errors of emulating them."""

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
    """Arrays (n, ...): the `mean`, and that with errors like a `nearby` or a `random` run's."""

    mean: Array
    nearby: Array
    random: Array

    @classmethod
    @sampler_arithmetic()
    def of(
        cls, runs: Runs, draws: Array, levels: Levels, rng: np.random.Generator, basis: Any = None
    ) -> Self:
        """The outputs, which are emulated in the `basis` of any scikit-learn transformer.

        A draw that was run has its own. One is not finite where that of the nearest run is not.
        Nor does it get a random error where both lie on a plateau, such as that of no spill.
        An output that is a whole number in every run is one at every draw.
        """
        seen, rows = runs.outputs, nearest(draws, runs.inputs, levels)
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
    """A mask (n, m) of the least and the greatest `outputs`, where three runs or more have them."""
    is_end = np.array([outputs == outputs.min(axis=0), outputs == outputs.max(axis=0)])
    return np.any(is_end & (is_end.sum(axis=1, keepdims=True) >= 3), axis=0)
