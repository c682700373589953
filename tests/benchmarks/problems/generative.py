"""Simulators whose data are drawn afresh from the prior predictive, so they have no reference."""

import numpy as np

from tests.benchmarks.problems.base import Problem


class Growth(Problem):
    """Logistic growth: the logs of its capacity, rate and start, and of the errors' size."""

    dimension, n_noise = 4, 1
    prior_mean, prior_sd = np.array([1.0, 0.0, -2.0, -2.0]), 0.5
    times, observed = np.linspace(0.5, 8, 12), np.zeros(12)

    def simulate(self, x):
        capacity, rate, start = np.exp(x)
        return capacity / (1 + (capacity / start - 1) * np.exp(-rate * self.times))

    def scatter(self, predicted, noise, xp):
        return predicted, xp.exp(noise[0])


class Oscillator(Problem):
    """A damped cosine with Student's errors: the logs of its amplitude, damping and frequency."""

    dimension, nu, noise_sd = 3, 4, 0.15
    prior_mean, prior_sd = np.array([0.0, -1.5, 0.5]), 0.5
    times, observed = np.linspace(0.25, 6, 16), np.zeros(16)

    def simulate(self, x):
        amplitude, damping, frequency = np.exp(x)
        return amplitude * np.exp(-damping * self.times) * np.cos(frequency * self.times)
