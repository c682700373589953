"""The runs that one GP learns from, as arrays."""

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
    """The kinds of the inputs' warps (d,) and the outputs' links (m,), and the choice of axes."""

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
    """Return `gp` fitted to all values, and to gradients up to a total of `size` observations.

    `offsets` (n, r) are added to the components, and `trend` is subtracted from them.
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
    """The runs to learn from, most useful first, and how much each matters to the posterior."""

    runs: Runs
    loglik: Array  # (n,), the part of the log density that reads the outputs
    by_outputs: Array  # (n, m), the gradient of `loglik` with respect to the outputs
    deficits: Array  # (n,), how far below the posterior's edge each log density lies
    nugget: Array  # (n,), by how many nats the fit may miss each run
    has_gradients: bool
    is_noisy: bool = False
    is_loglik: bool = False  # whether the only output is a multiple of the log-likelihood
    offsets: Array | None = None  # (n, r), see `regress`

    def head(self, n: int) -> "TrainingSet":
        """Return the training set of the first `n` runs."""
        columns = "loglik", "by_outputs", "deficits", "nugget"
        return replace(self, runs=Runs(self.runs[:n]), **{c: getattr(self, c)[:n] for c in columns})

    def for_size(self, size: int) -> "TrainingSet":
        """Return as many of the first runs as give about `size` observations.

        If there are gradients, half of the runs are counted with theirs.
        """
        return self.head(int(size / (1 + self.has_gradients * len(self.runs[0].inputs) / 2)))

    @property
    def outputs(self) -> Array:
        return imputed(self.runs.outputs)

    @property
    def is_typical(self) -> Array:
        """Return a mask of the runs above the posterior's edge, or of the best fifth if more."""
        return self.deficits <= max(0, np.quantile(self.deficits, 0.2))

    def maps(self, scales: Scales, input_draws: Array) -> tuple[InputMap, OutputMap]:
        """Return the input map and the output map for these `scales`, fitted to the runs."""
        output_map = OutputMap.fit(scales.links, self.outputs, self.by_outputs, self.is_typical)
        input_map = InputMap.fit(scales.warps, input_draws, self.runs.inputs)
        return input_map.along_inputs() if scales.is_along_inputs else input_map, output_map

    def fit(self, gp: GradientGPR, maps: tuple[InputMap, OutputMap], size: int = 0) -> GradientGPR:
        """Return `gp` fitted to these runs through `maps`, as by `regress`."""
        size *= self.has_gradients
        return regress(
            gp, self.runs, maps, self.nugget, size, self.offsets, self.quadratic_mean(maps)
        )

    def quadratic_mean(self, maps: tuple[InputMap, OutputMap]) -> Trend | None:
        """Return a concave, isotropic quadratic as the GP's prior mean for a log-likelihood.

        The curvature is fitted to the runs. With a prior mean of zero, a quadratic that a few runs
        leave undetermined could rise, and walkers and calls would follow it. The mean in VBMC is
        concave too (Acerbi 2018).

        The result is None if the output is not a log-likelihood, or if there are gradients, which
        determine the quadratic.
        """
        if not self.is_loglik or self.has_gradients:
            return None
        X = maps[0](self.runs.inputs)
        weights = 1 / np.hypot(1, 5 * self.nugget)
        design = np.c_[np.ones(len(X)), X, -np.sum(X**2, axis=1) / 2] * weights[:, None]
        curvature = np.linalg.lstsq(design, self.loglik * weights)[0][-1].clip(0.1, 2)
        per_nat = maps[1].reduce.item() / self.by_outputs[0, 0]
        return Trend(np.zeros((X.shape[1], 1)), -curvature * per_nat * np.eye(X.shape[1]))
