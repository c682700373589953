"""The runs that one Gaussian process learns from, as arrays."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import InputMap
from pymc_gphmc.emulator.outputs import MOST_NUMBERS, OutputMap, imputed
from pymc_gphmc.emulator.trend import Trend
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.runs.run import Runs


class Scales(NamedTuple):
    """The kinds of the inputs' warps (d,) and of the outputs' links (m,), and the kernel's axes."""

    warps: Array
    links: Array
    is_along_inputs: bool = False


def regress(
    gp: GradientGPR,
    runs: Runs,
    maps: tuple[InputMap, OutputMap],
    nugget: Array,
    size: int,
    offsets: Array | None = None,
    trend: Trend | None = None,
) -> GradientGPR:
    """Fit `gp` to all values, and to as many gradients as `size` observations leave room for.

    `offsets` (n, r) are added to the output components, and the `trend` is taken from them.
    """
    input_map, output_map = maps
    inputs = runs.inputs
    outputs = imputed(runs.outputs)
    X = input_map(inputs) @ input_map.axes
    y = np.concatenate(
        [*map(output_map, np.array_split(outputs, 1 + outputs.size // MOST_NUMBERS))]
    )
    y = y if offsets is None else y + offsets
    y = y - trend(input_map(inputs)) if trend else y
    room = max(0, size - len(X)) // X.shape[1]
    rows = [i for i, run in enumerate(runs if room else ()) if run.finite_jacobian is not None]
    gradients = None
    if rows := rows[:room]:
        tangents = input_map.tangents(inputs[rows]) @ np.linalg.inv(input_map.axes).T
        jacobians = np.array([runs[i].jacobian for i in rows]) @ tangents
        gradients = np.full((*y.shape, X.shape[1]), np.nan)
        gradients[rows] = output_map.push_forward(outputs[rows], jacobians)
    return gp.fit(X, y, gradients, noise=nugget**2)


@dataclass(frozen=True)
class TrainingSet:
    """Runs, most useful first, and how much each matters to the posterior."""

    runs: Runs
    loglik: Array  # (n,), the part of the log density that reads the outputs
    by_outputs: Array  # (n, m), its gradient by them
    deficits: Array  # (n,), how far below the posterior's edge each log density lies
    nugget: Array  # (n,), by how many nats the fit may miss each run
    has_gradients: bool
    is_noisy: bool = False
    is_loglik: bool = False  # whether the one output is, but for a factor, the log-likelihood
    offsets: Array | None = None  # (n, r), see `regress`

    def head(self, n: int) -> "TrainingSet":
        columns = "loglik", "by_outputs", "deficits", "nugget"
        return replace(self, runs=Runs(self.runs[:n]), **{c: getattr(self, c)[:n] for c in columns})

    def for_size(self, size: int) -> "TrainingSet":
        """The first runs, as many as make a fair sample of `size` observations."""
        return self.head(int(size / (1 + self.has_gradients * len(self.runs[0].inputs) / 2)))

    @property
    def outputs(self) -> Array:
        return imputed(self.runs.outputs)

    @property
    def is_typical(self) -> Array:
        return self.deficits <= max(0, np.quantile(self.deficits, 0.2))

    def maps(self, scales: Scales, input_draws: Array) -> tuple[InputMap, OutputMap]:
        output_map = OutputMap.fit(scales.links, self.outputs, self.by_outputs, self.is_typical)
        input_map = InputMap.fit(scales.warps, input_draws, self.runs.inputs)
        return input_map.along_inputs() if scales.is_along_inputs else input_map, output_map

    def fit(self, gp: GradientGPR, maps: tuple[InputMap, OutputMap], size: int = 0) -> GradientGPR:
        size *= self.has_gradients
        return regress(
            gp, self.runs, maps, self.nugget, size, self.offsets, self.quadratic_mean(maps)
        )

    def quadratic_mean(self, maps: tuple[InputMap, OutputMap]) -> Trend | None:
        """A log-likelihood's prior mean: a round bowl, as wide as the runs have it.

        Where a few runs leave a quadratic open, a mean of zero lets it rise, and walkers and calls
        would follow. Gradients leave nothing open. VBMC's mean is concave too (Acerbi 2018).
        """
        if not self.is_loglik or self.has_gradients:
            return None
        X, weights = maps[0](self.runs.inputs), 1 / np.hypot(1, 5 * self.nugget)
        design = np.c_[np.ones(len(X)), X, -np.sum(X**2, axis=1) / 2] * weights[:, None]
        curvature = np.linalg.lstsq(design, self.loglik * weights)[0][-1].clip(0.1, 2)
        per_nat = maps[1].reduce.item() / self.by_outputs[0, 0]
        return Trend(np.zeros((X.shape[1], 1)), -curvature * per_nat * np.eye(X.shape[1]))
