"""Strongly curved log-likelihoods, which a surrogate cannot learn to within several nats.

In each, a parameter is normal given those before it, so that exact draws are easy.
"""

import numpy as np

from tests.benchmarks.problems.base import N_REFERENCE, Problem, Reference


class Bent(Problem):
    """A subclass gives `conditionals`: each parameter's mean and scale, from those before it."""

    prior_sd = 10.0

    def loglik(self, x):
        mean, scale = self.conditionals(x)
        return -np.sum(((x - mean) / scale) ** 2 / 2 + np.log(scale), axis=-1)

    def loglik_and_gradient(self, x):
        return self.loglik(x), 1e30 * self.loglik(x + 1e-30j * np.eye(len(x))).imag

    def solve(self, rng):
        x = np.zeros((N_REFERENCE, self.dimension))
        for i in range(self.dimension):
            x[:, i] = rng.normal(*(each[:, i] for each in self.conditionals(x)))
        is_kept = rng.random(len(x)) < np.exp(-np.sum((x / self.prior_sd) ** 2, axis=1) / 2)
        return Reference(x[is_kept])


class Hierarchy(Bent):
    """Ten effects around a wave, with its height, its phase and the log of their spread."""

    dimension = 13

    def conditionals(self, x):
        height, phase, spread = x[..., :1], x[..., 1:2], x[..., 2:3]
        wave = (1.5 + height / 2) * np.sin(1.2 * phase + np.arange(10)) + height**2 / 3
        is_effect = np.arange(self.dimension) >= 3
        mean = np.concatenate([0 * x[..., :3], wave], axis=-1)
        return mean, np.where(is_effect, 0.3 * np.exp(0.3 * spread), 1.0)


class Map(Bent):
    """The states of a noisy sine map."""

    dimension = 40

    def conditionals(self, x):
        is_later = np.arange(self.dimension) > 0
        return is_later * 0.9 * np.sin(1.5 * np.roll(x, 1, axis=-1) + 1), 0.3 + 0 * x


class Bananas(Bent):
    """Fifteen parameters, each of which follows a square and a product of fifteen others."""

    dimension = 30

    def conditionals(self, x):
        free = x[..., :15]
        bends = 0.5 * free**2 + 0.5 * free * np.roll(free, 1, axis=-1)
        return np.concatenate([0 * free, bends], axis=-1), np.repeat([1.0, 0.4], 15) + 0 * x
