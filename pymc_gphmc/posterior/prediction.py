"""Predict a simulator's outputs at any inputs, with standard deviations, for no call."""

from functools import cached_property

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.global_emulator import GlobalEmulator
from pymc_gphmc.emulator.space_filling import Levels
from pymc_gphmc.model.levels import nominal_inputs
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.runs.run import Runs

FAR_SHARE = 0.05
"""The share of inputs that may be far with no warning: any posterior has a few in its tails."""

_LEAST_FAR_SIGMA = 2.0  # nats of uncertainty in log q, under which an input is not in a gap


class Predictions:
    """A predictor of the simulator's outputs, near the posterior or far from it.

    It uses the emulator of `q` where the posterior lies, and elsewhere a global fit to the `runs`.

    Attributes
    ----------
    typical : ndarray of shape (n, d)
        The inputs at some draws from q.
    """

    @sampler_arithmetic()
    def __init__(self, q: SurrogatePosterior, runs: Runs) -> None:
        self.density = q.density.with_variance(runs)
        self.runs = runs
        self._positions = q.pooled_draws(512, np.random.default_rng(0))
        self.typical = self.density.factorisation.before(self._positions)[0]
        self._confined = self.density.emulator.with_tight_sphere(runs)
        self._usual_sigma = np.median(self.density.emulator.uncertainty(self.typical[:64]))

    @sampler_arithmetic()
    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        """Return the outputs' means and standard deviations (B, m). Warn of many far inputs."""
        is_far = self.is_far(inputs)
        mean = self.density.emulator.predict(inputs).outputs
        sd = self.density.emulator.output_std(inputs, self.runs)
        if is_far.any():
            mean[is_far] = self._global_emulator.mean(inputs[is_far])
            sd[is_far] = self._global_emulator.std(inputs[is_far])
        if is_far.mean() > FAR_SHARE:
            warn(
                f"{is_far.sum()} of {len(inputs)} inputs lie far from the runs around the "
                "posterior. They are predicted from the few runs that were made elsewhere, so the "
                "error may be well above sd. Check them against the simulator."
            )
        return mean, sd

    def is_far(self, inputs: Array) -> Array:
        """Return whether each row lies beyond the runs that the emulator follows, or in a gap."""
        sigma = self.density.emulator.uncertainty(inputs)
        is_beyond = self._confined.predict(inputs).log_penalty < -1
        return is_beyond | (sigma > max(_LEAST_FAR_SIGMA, 5 * self._usual_sigma))

    @cached_property
    def _global_emulator(self) -> GlobalEmulator:
        """Return an emulator that is fitted to all successful runs, wherever they lie."""
        runs = Runs(run for run in self.runs if run.is_real and not run.failure)
        factorisation = self.density.factorisation
        is_category = factorisation.categorical
        # The categories are drawn afresh, since the posterior may hold only one level of each.
        positions = self._positions.copy()
        positions[:, is_category] = np.random.default_rng(0).integers(
            2, size=(512, is_category.sum())
        )
        is_nominal = nominal_inputs(factorisation.before(positions)[0], positions[:, is_category])
        return GlobalEmulator.fit(runs, Levels.of(runs.inputs, is_nominal))
