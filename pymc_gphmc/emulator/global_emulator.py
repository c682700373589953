"""An emulator that weighs every run alike: for the prior, a forecast, or all the ground explored.

The experts are made to be precise in the likelihood, and give up the runs outside the posterior.
Their links and quadratic trends also extrapolate wildly, so these are plain Gaussian processes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.preprocessing import StandardScaler

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import InputMap, spread_rows
from pymc_gphmc.emulator.outputs import imputed
from pymc_gphmc.emulator.selection import precision_of
from pymc_gphmc.emulator.space_filling import Levels, logarithms, nearest
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.run import Runs

MAX_RUNS = 1000
_N_TUNING_RUNS = 200
_N_TUNING_OUTPUTS = 100
_N_KERNELS = 8  # along the outputs, and as many again for the results


@dataclass(frozen=True)
class Regression:
    """Matern's kernel and a linear trend, from standardised inputs to standardised outputs."""

    input_map: InputMap
    scaler: StandardScaler
    gp: GradientGPR

    @classmethod
    def fit(cls, inputs: Array, outputs: Array) -> "Regression":
        """The first rows tune the kernel, and choose whether the inputs are logged."""
        scaler = StandardScaler().fit(outputs)
        y = scaler.transform(outputs)
        first = slice(max(_N_TUNING_RUNS, 2 * inputs.shape[1]))
        some = y[first, :: 1 + y.shape[1] // _N_TUNING_OUTPUTS]
        logs = logarithms(inputs)
        maps = [InputMap.standardising(kinds, inputs) for kinds in (logs, 0 * logs)]
        fits = [(_tuned(each(inputs[first]), some), each) for each in maps[: 1 + logs.any()]]
        tuned, input_map = max(fits, key=lambda fit: fit[0].log_marginal_likelihood_value_)
        gp = GradientGPR(tuned.kernel_, trend="linear", optimizer=None)
        return cls(input_map, scaler, gp.fit(input_map(inputs), y))

    def mean(self, inputs: Array) -> Array:
        return self.scaler.inverse_transform(self.gp.predictor().mean(self.input_map(inputs)))

    def std(self, inputs: Array) -> Array:
        """In the kernel's units (B, 1), which `deviates` turn into each output's own."""
        noise = np.sqrt(self.gp.kernel_.k1.k2.noise_level)
        return np.hypot(self.gp.latent_std(self.input_map(inputs)), noise)[:, None]

    @cached_property
    def held_out_std(self) -> Array:
        """`std` (n, 1) at each run, from the others alone (Rasmussen and Williams, eq. 5.12)."""
        return np.diag(precision_of(self.gp.L_))[:, None] ** -0.5

    @cached_property
    def deviates(self) -> Array:
        """Each run's held-out errors (n, m), over its `held_out_std`."""
        return self.gp.alpha_ * self.held_out_std * np.sqrt(self.scaler.var_)


@dataclass(frozen=True)
class GlobalEmulator:
    """Neighbouring outputs share a regression, so that a rough one spoils few of the others."""

    runs: Runs
    levels: Levels
    parts: Sequence[Regression]

    @classmethod
    @sampler_arithmetic()
    def fit(cls, runs: Runs, levels: Levels, n_runs: int = _N_TUNING_RUNS) -> "GlobalEmulator":
        """Learn from about `n_runs` good `runs`, spread out so that no crowd of them rules."""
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
        return cls(runs, levels, [Regression.fit(inputs[rows], group) for group in groups])

    def mean(self, inputs: Array) -> Array:
        """The outputs (B, m)."""
        inputs = self.levels.encoded(inputs)
        return np.hstack([part.mean(inputs) for part in self.parts])

    def std(self, inputs: Array) -> Array:
        """Their standard deviations (B, m)."""
        inputs = self.levels.encoded(inputs)
        sizes = [np.sqrt(np.mean(part.deviates**2, axis=0)) for part in self.parts]
        pairs = zip(self.parts, sizes, strict=True)
        return np.hstack([part.std(inputs) * size for part, size in pairs])

    def errors_like(self, inputs: Array, rows: Array) -> Array:
        """Errors (B, m) of the size of `std`, each like that of the held-out run in `rows` (B,)."""
        inputs = self.levels.encoded(inputs)
        return np.hstack([part.std(inputs) * part.deviates[rows] for part in self.parts])

    @sampler_arithmetic()
    def error(self, inputs: Array) -> Array:
        """Each output's root mean square error (m,) over these `inputs`, or what `std` implies.

        The run that is nearest to an input stands for it, and is held out of the fit.
        """
        rows = nearest(inputs, self.runs.inputs, self.levels)
        weights = np.bincount(rows, minlength=len(self.runs))
        errors = np.hstack([part.deviates * part.held_out_std for part in self.parts])
        expected = np.mean(self.std(inputs) ** 2, axis=0)
        return np.sqrt(np.maximum(weights @ errors**2 / len(inputs), expected))


@np.errstate(all="ignore")
def is_constant(outputs: Array) -> Array:
    """A mask (m,) of the `outputs` (n, m) that vary by rounding at most.

    That is in the last of six digits or more or, as in the residual of a balance, by a few
    multiples of a tiny power of two.
    """
    outputs = imputed(outputs)
    span, size = np.ptp(outputs, axis=0), np.abs(outputs).max(axis=0)
    last_digit = rounding(outputs, fewest=6).max(axis=0)
    is_coarse = np.all(outputs % 2 ** np.floor(np.log2(span / 32)) == 0, axis=0)
    is_residual = is_coarse & (span < 2e-6 * np.maximum(size, 1))
    return is_residual | (span <= np.minimum(1e-12 * size + 5 * last_digit, 1e-4 * size))


def _tuned(features: Array, y: Array) -> GradientGPR:
    n_features = features.shape[1]
    lengths = np.sqrt(n_features) * (np.ones(n_features) if n_features <= MAX_DENSE else 1)
    kernel = ConstantKernel() * Matern(lengths, (1e-2, 1e3), nu=2.5) + WhiteKernel(1e-4, (1e-8, 1))
    return GradientGPR(kernel, trend="linear", length_scale_spread=1.0).fit(features, y)
