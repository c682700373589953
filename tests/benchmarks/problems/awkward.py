"""Posteriors that a mixture of a few components fits badly."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

from tests.benchmarks.problems.base import N_REFERENCE, Problem, Reference
from tests.benchmarks.problems.quadrature import integrate


class Funnel(Problem):
    """Nine weakly observed effects and the log of their spread: a centred hierarchical model."""

    dimension, n_noise, noise_sd = 10, 1, 1.0

    def __init__(self):
        rng, n_effects = np.random.default_rng(5), self.dimension - 1
        self.rotation = stats.ortho_group.rvs(n_effects, random_state=rng)
        self.observed = rng.normal(self.simulate(rng.normal(size=n_effects)), self.noise_sd)

    def prior(self):
        log_spread = pm.Normal("log_spread", shape=1)
        effects = pm.Normal("effects", 0, pt.exp(log_spread), shape=self.dimension - 1)
        parameters = pt.concatenate([effects, log_spread])
        return parameters, parameters

    def simulate(self, x):
        return self.rotation @ x

    def solve(self, rng):
        """The spread by quadrature. Given it, the effects are normal."""
        axis, noise = np.linspace(-7, 4, 50_000), self.noise_sd**2
        scale = np.sqrt(np.exp(2 * axis) + noise)
        loglik = stats.norm.logpdf(self.observed[:, None], scale=scale).sum(axis=0)
        log_spread, log_z = integrate([axis], stats.norm.logpdf(axis) + loglik, rng)
        shrinkage = 1 / (1 + noise * np.exp(-2 * log_spread))
        effects = rng.normal(shrinkage * self.observed, np.sqrt(shrinkage * noise)) @ self.rotation
        return Reference(np.c_[effects, log_spread], log_z)


class Ridge(Problem):
    """The data tie four parameters to a helix along the first, about 50 times as long as wide."""

    dimension, noise_sd, observed = 5, 0.04, np.zeros(4)

    def helix(self, t):
        return np.stack([np.cos(t), np.sin(t), np.cos(1.5 * t), np.sin(1.5 * t)], axis=-1)

    def simulate(self, x):
        return x[1:] - self.helix(x[0])

    def solve(self, rng):
        """The helix keeps its distance from the axis, so the first parameter keeps its prior."""
        t, variance = rng.standard_normal(N_REFERENCE), 1 + self.noise_sd**2
        rest = rng.normal(self.helix(t) / variance, self.noise_sd / np.sqrt(variance))
        log_z = stats.norm.logpdf(self.helix(0.0), scale=np.sqrt(variance)).sum()
        return Reference(np.c_[t, rest], log_z)
