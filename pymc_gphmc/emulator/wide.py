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
from sklearn.metrics import pairwise_distances_argmin
from sklearn.preprocessing import StandardScaler

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.emulator.inputs import LOGARITHM, InputMap, plausible_kinds, spread_rows
from pymc_gphmc.emulator.outputs import imputed
from pymc_gphmc.emulator.selection import precision_of
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.simulator.runs import Runs

MAX_RUNS = 1000
_N_TUNING_RUNS = 200
_N_TUNING_OUTPUTS = 100
_N_KERNELS = 8  # along the outputs, and as many again for the results
_N_CANDIDATES = 8  # for each call: with many more, the calls would all lie in the far tails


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
        logs = _logs(inputs)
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
class WideEmulator:
    """Neighbouring outputs share a regression, so that a rough one spoils few of the others."""

    runs: Runs
    parts: Sequence[Regression]

    @classmethod
    @own_algebra()
    def fit(cls, runs: Runs, n_runs: int = _N_TUNING_RUNS) -> "WideEmulator":
        """Learn from about `n_runs` good `runs`, spread out so that no crowd of them rules."""
        n_inputs = runs.inputs.shape[1]
        rows = spread_rows(_features(runs.inputs), max(n_runs, 2 * n_inputs))
        runs = runs.take(dict.fromkeys(rows))
        outputs = imputed(runs.outputs)
        ends = np.cumsum(list(map(math.prod, runs[0].shapes)))
        even = np.linspace(0, ends[-1], 1 + _N_KERNELS).astype(int)
        edges = np.union1d(even, ends[:: 1 + len(ends) // _N_KERNELS])[1:-1]
        groups = np.hsplit(outputs, edges if n_inputs <= MAX_DENSE else 1)
        return cls(runs, [Regression.fit(runs.inputs, group) for group in groups])

    def mean(self, inputs: Array) -> Array:
        """The outputs (B, m)."""
        return np.hstack([part.mean(inputs) for part in self.parts])

    def std(self, inputs: Array) -> Array:
        """Their standard deviations (B, m)."""
        sizes = [np.sqrt(np.mean(part.deviates**2, axis=0)) for part in self.parts]
        pairs = zip(self.parts, sizes, strict=True)
        return np.hstack([part.std(inputs) * size for part, size in pairs])

    @own_algebra()
    def error(self, inputs: Array) -> Array:
        """Each output's root mean square error (m,) over these `inputs`, or what `std` implies.

        The run that is nearest to an input stands for it, and is held out of the fit.
        """
        weights = np.bincount(nearest(inputs, self.runs.inputs), minlength=len(self.runs))
        errors = np.hstack([part.deviates * part.held_out_std for part in self.parts])
        expected = np.mean(self.std(inputs) ** 2, axis=0)
        return np.sqrt(np.maximum(weights @ errors**2 / len(inputs), expected))

    @own_algebra()
    def draws(self, inputs: Array, rng: np.random.Generator) -> Array:
        """The `mean`, with errors like those of a random held-out run, so correlated as they are.

        An output stays positive, and under one too, if it was in every run. It is NaN wherever it
        was not finite in the nearest.
        """
        rows = rng.integers(len(self.runs), size=len(inputs))
        errors = np.hstack([part.std(inputs) * part.deviates[rows] for part in self.parts])
        draws = self.mean(inputs) + rng.choice([-1, 1], (len(inputs), 1)) * errors
        low, high = np.quantile(imputed(self.runs.outputs), [0, 1], axis=0)
        top = np.where((low >= 0) & (high <= 1), (1 + high) / 2, np.inf)
        draws = draws.clip(np.where(low >= 0, low / 2, -np.inf), top)
        is_finite = np.isfinite(self.runs.outputs)[nearest(inputs, self.runs.inputs)]
        return np.where(is_finite, draws, np.nan)


def space_filling(candidates: Array, known: Runs, n: int) -> Array:
    """Up to `n` rows of the shuffled inputs `candidates`, apart from each other and the `known`."""
    inputs = np.array([*known.inputs, *candidates[: 1 + _N_CANDIDATES * n]])
    rows = np.array([*dict.fromkeys(spread_rows(_features(inputs), n, len(known)))], int)
    return rows[rows >= len(known)] - len(known)


def nearest(inputs: Array, others: Array) -> Array:
    """For each row of `inputs`, that of `others` which is nearest, in the units of the `inputs`."""
    features = InputMap.standardising(_logs(np.r_[inputs, others]), inputs)
    return pairwise_distances_argmin(features(inputs), features(others))


def _features(inputs: Array) -> Array:
    """The `inputs` (n, d), logged where they keep their sign, and standardised."""
    return InputMap.standardising(_logs(inputs), inputs)(inputs)


def _logs(inputs: Array) -> Array:
    return LOGARITHM * plausible_kinds(inputs, inputs)[LOGARITHM]


def _tuned(features: Array, y: Array) -> GradientGPR:
    n_features = features.shape[1]
    lengths = np.sqrt(n_features) * (np.ones(n_features) if n_features <= MAX_DENSE else 1)
    kernel = ConstantKernel() * Matern(lengths, (1e-2, 1e3), nu=2.5) + WhiteKernel(1e-4, (1e-8, 1))
    return GradientGPR(kernel, trend="linear", length_scale_spread=1.0).fit(features, y)
