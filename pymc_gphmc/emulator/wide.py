"""An emulator for all the ground that was explored, which weighs every run alike.

The experts are made to be precise over the posterior, and give up the runs outside it. Their
links and quadratic trends also extrapolate wildly, so this is a plain Gaussian process.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.preprocessing import StandardScaler

from pymc_gphmc._types import Array
from pymc_gphmc.emulator.inputs import LOGARITHM, InputMap, plausible_kinds, spread_rows
from pymc_gphmc.emulator.outputs import imputed
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.simulator.runs import Runs

_N_RUNS = 200
_N_TUNING_OUTPUTS = 100


@dataclass(frozen=True)
class WideEmulator:
    """Matern's kernel and a linear trend, from standardised inputs to standardised outputs."""

    input_map: InputMap
    scaler: StandardScaler
    gp: GradientGPR

    @classmethod
    def fit(cls, runs: Runs) -> "WideEmulator":
        """Learn from good `runs`, spread out so that the crowd at the posterior does not rule."""
        logs = LOGARITHM * plausible_kinds(runs.inputs, runs.inputs)[LOGARITHM]
        features = InputMap.standardising(logs, runs.inputs)(runs.inputs)
        runs = runs.take(dict.fromkeys(spread_rows(features, max(_N_RUNS, 2 * len(logs)))))
        scaler = StandardScaler().fit(outputs := imputed(runs.outputs))
        y = scaler.transform(outputs)
        some = y[:, :: 1 + y.shape[1] // _N_TUNING_OUTPUTS]
        maps = [InputMap.standardising(kinds, runs.inputs) for kinds in (logs, 0 * logs)]
        fits = [(_tuned(each(runs.inputs), some), each) for each in maps[: 1 + logs.any()]]
        tuned, input_map = max(fits, key=lambda fit: fit[0].log_marginal_likelihood_value_)
        gp = GradientGPR(tuned.kernel_, trend="linear", optimizer=None)
        return cls(input_map, scaler, gp.fit(input_map(runs.inputs), y))

    def predict(self, inputs: Array) -> tuple[Array, Array]:
        """The outputs' means and standard deviations (B, m). Each has an amplitude of its own."""
        features = self.input_map(inputs)
        mean = self.scaler.inverse_transform(self.gp.predictor().mean(features))
        amplitudes = np.sqrt(np.mean((self.gp.L_.T @ self.gp.alpha_) ** 2, axis=0))
        std = np.hypot(self.gp.latent_std(features), np.sqrt(self.gp.kernel_.k1.k2.noise_level))
        return mean, np.outer(std, amplitudes * self.scaler.scale_)


def _tuned(features: Array, y: Array) -> GradientGPR:
    n_features = features.shape[1]
    lengths = np.sqrt(n_features) * (np.ones(n_features) if n_features <= MAX_DENSE else 1)
    kernel = ConstantKernel() * Matern(lengths, (1e-2, 1e3), nu=2.5) + WhiteKernel(1e-4, (1e-8, 1))
    return GradientGPR(kernel, trend="linear", length_scale_spread=1.0).fit(features, y)
