"""The runs that one GP learns from, as arrays."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from sklearn.gaussian_process.kernels import Kernel

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import InputMap
from pymc_gphmc.emulator.outputs import Compression, Link, OutputMap, imputed
from pymc_gphmc.emulator.trainer import Design, train
from pymc_gphmc.emulator.trend import Polynomial
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.runs.run import Runs

_HEADROOM = 3.0  # the fewest nats by which the ceiling lies above the best run


class Scales(NamedTuple):
    """The kinds of the inputs' warps (d,) and the outputs' links (m,), and the choice of axes."""

    warps: Array
    links: Array | int  # One kind may stand for all the outputs.
    is_along_inputs: bool = False


@dataclass(frozen=True)
class TrainingSet:
    """The runs to learn from, most useful first, and how much each matters to the posterior."""

    runs: Runs
    draws: Array  # posterior draws of the inputs, over which the features are whitened
    loglik: Array  # (n,), the part of the log density that reads the outputs
    by_outputs: Array  # (n, m), the gradient of `loglik` with respect to the outputs
    deficits: Array  # (n,), how far below the posterior's edge each log density lies
    nugget: Array  # (n,), by how many nats the fit may miss each run
    has_gradients: bool
    is_noisy: bool = False
    is_loglik: bool = False  # whether the only output is a multiple of the log-likelihood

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

    @property
    def ceiling(self) -> float:
        """Return a bound on the log-likelihood, which leaves a fit little room to invent a peak.

        In many dimensions even the best run is far under the true peak, and far above the next
        best runs, so the bound rises with that gap.
        """
        high, highest = np.quantile(self.loglik[self.is_typical], [0.9, 1])
        return float(highest + _HEADROOM + 2 * (highest - high))

    def n_features(self, warps: Array) -> int:
        """Return the number of features that the inputs have after these kinds of warp."""
        return InputMap.fit(warps, self.draws, self.runs.inputs).n_features

    def design(self, scales: Scales, output_map: OutputMap | None = None) -> Design:
        """Return the design for these `scales`. Its maps are fitted to the runs unless given."""
        output_map = output_map or self.output_map(Link.of(scales.links, self.outputs))
        input_map = InputMap.fit(scales.warps, self.draws, self.runs.inputs)
        if scales.is_along_inputs:
            input_map = input_map.along_inputs()
        return Design(input_map, output_map, self._quadratic_mean(input_map, output_map))

    def output_map(self, link: Link | Compression) -> OutputMap:
        return OutputMap.fit(link, self.outputs, self.by_outputs, self.is_typical)

    def fit(
        self, design: Design, kernel: Kernel | None, size: int = 0, *, tunes: bool = False
    ) -> GradientGPR:
        """Return a GP that has learnt from these runs, as by `train`."""
        n_tuning = tunes * len(self.runs)
        size *= self.has_gradients
        return train(design, self.runs, self.nugget, kernel, n_tuning=n_tuning, size=size)

    def _quadratic_mean(self, input_map: InputMap, output_map: OutputMap) -> Polynomial | None:
        """Return a concave, isotropic quadratic as the GP's prior mean for a log-likelihood.

        The curvature is fitted to the runs. With a prior mean of zero, a quadratic that a few runs
        leave undetermined could rise, and walkers and calls would follow it. The mean in VBMC is
        concave too (Acerbi 2018).

        The result is None if the output is not a log-likelihood, or if there are gradients, which
        determine the quadratic.
        """
        if not self.is_loglik or self.has_gradients:
            return None
        X = input_map(self.runs.inputs)
        weights = 1 / np.hypot(1, 5 * self.nugget)
        design = np.c_[np.ones(len(X)), X, -np.sum(X**2, axis=1) / 2] * weights[:, None]
        curvature = np.linalg.lstsq(design, self.loglik * weights)[0][-1].clip(0.1, 2)
        per_nat = output_map.reduce.item() / self.by_outputs[0, 0]
        return Polynomial(np.zeros((X.shape[1], 1)), -curvature * per_nat * np.eye(X.shape[1]))
