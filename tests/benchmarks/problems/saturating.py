"""A drug in one compartment, with first-order absorption and Michaelis-Menten elimination."""

from itertools import product

import numba
import numpy as np
import pymc as pm
from scipy import stats

from tests.benchmarks.problems.base import Problem
from tests.benchmarks.problems.quadrature import integrate

DOSE, INTERVAL, N_SAMPLES, _STEPS = 15.0, 0.5, 20, 8

BACKGROUND = 0.01
"""What the assay reads with no drug. It keeps the logarithm finite under every prior draw."""


@numba.njit(cache=True, error_model="numpy")
def concentrations(k_a, K_m, V_max):
    """Solve c' = k_a DOSE exp(-k_a t) - V_max c / (K_m + c) from c = 0, at each sampling time.

    The priors' tails make it stiff, so each step is backward Euler: the positive root of a
    quadratic, in whichever form does not cancel. The arguments may be complex.
    """
    h, c = INTERVAL / _STEPS, 0 * k_a
    curve, unabsorbed, kept = np.full(N_SAMPLES, c), DOSE + c, np.exp(-k_a * h)
    for sample in range(N_SAMPLES):
        for _ in range(_STEPS):
            supply, unabsorbed = c + unabsorbed * (1 - kept), unabsorbed * kept
            b = K_m + h * V_max - supply
            root = np.sqrt(b * b + 4 * supply * K_m)
            c = 2 * supply * K_m / (root + b) if b.real > 0 else (root - b) / 2
        curve[sample] = c
    return curve


class Saturating(Problem):
    """k_a, K_m, V_max and the size of log-normal errors, each with a standard half-Cauchy prior.

    The data hardly constrain K_m: below the concentrations seen it has no effect, and above them
    only V_max / K_m matters. So the posterior is a plateau that bends into a ridge.
    """

    dimension, n_noise = 4, 1
    typical_concentration = 7.0
    grid = ((-1.2, 2.0, 80), (-13.0, 9.0, 88), (-3.0, -1.68, 72), (-2.25, -0.45, 40))

    def __init__(self):
        errors = 0.15 * np.random.default_rng(3).normal(size=N_SAMPLES)
        self.observed = self.simulate(np.array([0.8, 2.0, 1.2])) + errors

    def prior(self):
        x = pm.HalfCauchy("x", beta=1, shape=self.dimension)
        return x, x

    def simulate(self, x):
        return np.log(concentrations(x[0], x[1], x[2]) + BACKGROUND)

    def scatter(self, predicted, noise, xp):
        return predicted, noise[0]

    def solve(self, rng):
        axes = [np.linspace(*axis) for axis in self.grid]
        inputs, sigma = self._from_grid(np.array(list(product(*axes[:3])))), np.exp(axes[3])
        squares = np.sum((np.array([self.simulate(x) for x in inputs]) - self.observed) ** 2, 1)
        loglik = -squares[:, None] / (2 * sigma**2) - N_SAMPLES * np.log(sigma * np.sqrt(2 * np.pi))
        log_density = loglik + _log_prior(inputs).sum(axis=1)[:, None] + _log_prior(sigma)
        reference = integrate(axes, log_density.reshape([*map(len, axes)]), rng)
        return reference._replace(draws=self._from_grid(reference.draws))

    def _from_grid(self, points):
        """The grid is in logs, sheared to straighten the ridge, which leaves volumes unchanged."""
        x = np.exp(points)
        x[:, 2] *= x[:, 1] + self.typical_concentration
        return x


def _log_prior(x):
    """The density of log x."""
    return stats.halfcauchy.logpdf(x) + np.log(x)
