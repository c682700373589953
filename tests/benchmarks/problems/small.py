"""Problems of two or three parameters, whose posterior is integrated on a grid."""

from itertools import product

import numpy as np
from scipy import stats

from tests.benchmarks.problems.base import Problem
from tests.benchmarks.problems.ode import mass_action
from tests.benchmarks.problems.quadrature import integrate


class Gridded(Problem):
    """`grid` gives the first point, the last point and the number of points for each parameter."""

    def solve(self, rng):
        axes = [np.linspace(*axis) for axis in self.grid]
        inputs, noises = (product(*part) for part in self.split(axes))
        predicted = np.array([self.simulate(np.array(x)) for x in inputs])
        loglik = np.column_stack([self.log_densities(predicted, s).sum(axis=1) for s in noises])
        points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        log_prior = stats.norm.logpdf(points, self.prior_mean, self.prior_sd).sum(axis=-1)
        return integrate(axes, loglik.reshape(log_prior.shape) + log_prior, rng)


class Curved(Gridded):
    """A saturating curve, seen only as it starts to bend: its height and rate trade off."""

    dimension, noise_sd = 2, 0.04
    grid = ((-1.5, 4.5, 500), (-6.0, 1.5, 500))
    times = np.linspace(0.5, 4, 8)

    def __init__(self):
        errors = self.noise_sd * np.random.default_rng(1).normal(size=len(self.times))
        self.observed = self.simulate(np.log([1.0, 0.3])) + errors

    def simulate(self, x):
        height, rate = np.exp(x)
        return height * (1 - np.exp(-rate * self.times))


class TwoModes(Gridded):
    """A square hides a sign: two modes 40 standard deviations apart, weighted about 3 to 1."""

    dimension, prior_mean, prior_sd = 2, np.array([0.6, 0.0]), 1.5
    observed, noise_sd = np.array([4.0, 0.0]), np.array([0.4, 0.2])
    grid = ((-2.8, 2.8, 500), (-2.6, 2.6, 250))

    def simulate(self, x):
        return np.array([x[0] ** 2, x[1] - x[0] / 2])


class Epidemic(Gridded):
    """The two rates of an SIR model, and the size of the log-normal errors on its prevalence."""

    dimension, n_noise, n_days = 3, 1, 20
    prior_mean, prior_sd = np.array([0.0, -1.0, -1.0]), 0.75
    grid = ((0.0, 0.36, 150), (-1.45, -0.95, 150), (-2.8, -0.3, 80))

    def __init__(self):
        errors = 0.15 * np.random.default_rng(2).normal(size=self.n_days)
        self.observed = np.log(self.simulate(np.log([1.2, 0.3]))) + errors

    def simulate(self, x):
        contact, recovery = np.exp(x)
        rates, start = np.array([0, contact, recovery, contact]), np.array([0.998, 0.002], x.dtype)
        return mass_action(rates, start, self.n_days)[1:, 1]

    def scatter(self, predicted, noise, xp):
        return xp.log(predicted), xp.exp(noise[0])
