"""An emulator that weights all runs equally: for the prior, a forecast or the explored region.

The experts are made to be precise in the likelihood, and neglect the runs outside the posterior.
Their links and quadratic trends also extrapolate badly, so this emulator uses plain GPs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from sklearn.gaussian_process.kernels import ConstantKernel, Kernel, Matern, WhiteKernel
from sklearn.metrics import pairwise_distances_argmin

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import InputMap, spread_rows
from pymc_gphmc.emulator.outputs import OutputMap, imputed
from pymc_gphmc.emulator.selection import precision_of
from pymc_gphmc.emulator.space_filling import Levels, logarithms, nearest
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.emulator.trainer import Design, train
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.run import Runs

MAX_RUNS = 1000
_N_TUNING_RUNS = 200
_N_TUNING_OUTPUTS = 100
# The outputs are cut into this many equal groups, each with its own kernel. They are also cut at
# up to this many of the boundaries between the arrays that the simulator returns.
_N_KERNELS = 8


@dataclass(frozen=True)
class Regression:
    """A GP with a Matérn kernel and a linear trend, on standardised inputs and outputs."""

    design: Design
    gp: GradientGPR
    spread: Array  # (m,), each output's standard deviation over the runs

    @classmethod
    def fit(cls, inputs: Array, outputs: Array, shares: Array) -> "Regression":
        """Return a regression of `outputs` (n, m) on `inputs` (n, d).

        Only the first rows are used to tune the kernel, and to choose whether to log the inputs.
        `shares` (d,) are the inputs' weights in the squared distance, before the kernel is tuned.
        """
        n_tuning = max(_N_TUNING_RUNS, 2 * inputs.shape[1])
        some = outputs[:, :: 1 + outputs.shape[1] // _N_TUNING_OUTPUTS]
        logs = logarithms(inputs)
        fits = []
        for kinds in (logs, 0 * logs)[: 1 + logs.any()]:
            input_map = replace(InputMap.standardising(kinds, inputs), axes=np.diag(shares**0.5))
            design = Design(input_map, OutputMap.standardising(some), degree="linear")
            runs = Runs.of(inputs[:n_tuning], some[:n_tuning])
            gp = train(design, runs, np.zeros(len(runs)), _first_kernel(shares), n_tuning=n_tuning)
            fits.append((gp, design))
        gp, design = max(fits, key=lambda fit: fit[0].log_marginal_likelihood_value_)
        design = design._replace(output_map=OutputMap.standardising(outputs))
        gp = train(design, Runs.of(inputs, outputs), np.zeros(len(inputs)), gp.kernel_)
        return cls(design, gp, outputs.std(axis=0))

    def mean(self, inputs: Array) -> Array:
        return self.design.outputs(self.gp, inputs)

    def std(self, inputs: Array) -> Array:
        """Return the predictive standard deviation (B, 1), in the kernel's units.

        Multiplying by `deviates` gives errors in each output's own units.
        """
        noise = np.sqrt(self.gp.kernel_.k1.k2.noise_level)
        return np.hypot(self.gp.latent_std(self.design.points(inputs)), noise)[:, None]

    @cached_property
    def held_out_std(self) -> Array:
        """Return the leave-one-out `std` (n, 1) at each run (Rasmussen and Williams, eq. 5.12)."""
        return np.diag(precision_of(self.gp.L_))[:, None] ** -0.5

    @cached_property
    def deviates(self) -> Array:
        """Return each run's leave-one-out errors (n, m), divided by its `held_out_std`."""
        return self.gp.alpha_ * self.held_out_std * self.spread

    def peers_errors(self, inputs: Array) -> Array:
        """Return errors (B, m) like those of the runs that are as hard to predict as `inputs`."""
        std = self.std(inputs)
        peers = pairwise_distances_argmin(np.log(std), np.log(self.held_out_std))
        return std * self.deviates[peers]


@dataclass(frozen=True)
class GlobalEmulator:
    """An emulator made of one plain regression for each group of neighbouring outputs.

    The groups keep a rough output from spoiling the fit of more than a few others.
    """

    runs: Runs
    levels: Levels
    parts: Sequence[Regression]

    @classmethod
    @sampler_arithmetic()
    def fit(
        cls, runs: Runs, levels: Levels, n_runs: int = _N_TUNING_RUNS, shares: Array | float = 1.0
    ) -> "GlobalEmulator":
        """Return an emulator fitted to about `n_runs` of the `runs`, which must all be good.

        The chosen runs are far apart, so that no cluster of runs dominates the fit. `shares`
        (d,) lets each of the k cells of a field count for 1 / k of an input, so that together they
        do not drown the other inputs.
        """
        inputs = levels.encoded(runs.inputs)
        n_inputs = inputs.shape[1]
        features = InputMap.standardising(logarithms(inputs), inputs)(inputs)
        rows = [*dict.fromkeys(spread_rows(features, max(n_runs, 2 * n_inputs)))]
        runs = runs.take(rows)
        outputs = imputed(runs.outputs)
        outputs = np.where(is_constant(outputs), outputs[0], outputs)
        ends = np.cumsum(list(map(math.prod, runs[0].shapes)))
        even = np.linspace(0, ends[-1], 1 + _N_KERNELS).astype(int)
        edges = np.union1d(even, ends[:: 1 + len(ends) // _N_KERNELS])[1:-1]
        groups = np.hsplit(outputs, edges if n_inputs <= MAX_DENSE else 1)
        ordered = np.delete(shares * np.ones(runs.inputs.shape[1]), levels.nominal)
        shares = np.pad(ordered, (0, n_inputs - len(ordered)), constant_values=1)
        return cls(runs, levels, [Regression.fit(inputs[rows], group, shares) for group in groups])

    def mean(self, inputs: Array) -> Array:
        """Return the predicted outputs (B, m)."""
        inputs = self.levels.encoded(inputs)
        return np.hstack([part.mean(inputs) for part in self.parts])

    def std(self, inputs: Array) -> Array:
        """Return the standard deviations (B, m) of the predicted outputs."""
        inputs = self.levels.encoded(inputs)
        sizes = [np.sqrt(np.mean(part.deviates**2, axis=0)) for part in self.parts]
        pairs = zip(self.parts, sizes, strict=True)
        return np.hstack([part.std(inputs) * size for part, size in pairs])

    def errors_like(self, inputs: Array, rows: Array) -> Array:
        """Return plausible errors (B, m) of the predictions at `inputs`, of the size of `std`.

        Each row is the rescaled leave-one-out error of the run that `rows` (B,) names.
        """
        inputs = self.levels.encoded(inputs)
        return np.hstack([part.std(inputs) * part.deviates[rows] for part in self.parts])

    @sampler_arithmetic()
    def error(self, inputs: Array) -> Array:
        """Return an estimate of each output's root mean square error (m,) over these `inputs`.

        The leave-one-out error of the nearest run stands for the error at each input. In many
        dimensions that run is a central one, and too easy. So if the runs that are as isolated as
        the inputs imply a larger error, that is returned instead.
        """
        rows = nearest(inputs, self.runs.inputs, self.levels)
        weights = np.bincount(rows, minlength=len(self.runs))
        errors = np.hstack([part.deviates * part.held_out_std for part in self.parts])
        encoded = self.levels.encoded(inputs)
        peers = np.hstack([part.peers_errors(encoded) for part in self.parts])
        return np.sqrt(np.maximum(weights @ errors**2, np.sum(peers**2, axis=0)) / len(inputs))


@np.errstate(all="ignore")
def is_constant(outputs: Array) -> Array:
    """Return a mask (m,) of the `outputs` (n, m) that vary by no more than rounding error.

    Such an output varies only in the last of six or more digits. Or, like the residual of a
    conservation law, it varies by a few multiples of a tiny power of two.
    """
    outputs = imputed(outputs)
    span = np.ptp(outputs, axis=0)
    size = np.abs(outputs).max(axis=0)
    last_digit = rounding(outputs, fewest=6).max(axis=0)
    is_coarse = np.all(outputs % 2 ** np.floor(np.log2(span / 32)) == 0, axis=0)
    is_residual = is_coarse & (span < 2e-6 * np.maximum(size, 1))
    return is_residual | (span <= np.minimum(1e-12 * size + 5 * last_digit, 1e-4 * size))


def _first_kernel(shares: Array) -> Kernel:
    """Return the Matérn kernel from which tuning starts."""
    lengths = np.sqrt(shares.sum()) * (np.ones(len(shares)) if len(shares) <= MAX_DENSE else 1)
    return ConstantKernel() * Matern(lengths, (1e-2, 1e3), nu=2.5) + WhiteKernel(1e-4, (1e-8, 1))
