"""Random thin bent ridges of 2 to 30 parameters, whose posteriors are known."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy.special import softmax

from tests.benchmarks.meter import Metered


class Shape(NamedTuple):
    """The data fix `level(u, v)` near `seen`, and `chart(t, level)` gives u and v along it."""

    level: Callable
    seen: float
    chart: Callable
    span: tuple[float, float]  # of t
    prior_sd: float


SHAPES = {
    "corner": Shape(
        np.logaddexp,
        0.0,
        lambda t, level: (level - np.logaddexp(0, t), level - np.logaddexp(0, -t)),
        (-16, 16),
        2.5,
    ),
    "ring": Shape(
        lambda u, v: (u**2 + v**2) / 2,
        1.0,
        lambda t, level: (np.sqrt(2 * level) * np.cos(t), np.sqrt(2 * level) * np.sin(t)),
        (-np.pi, np.pi),
        1.0,
    ),
    "parabola": Shape(
        lambda u, v: v - u**2, -0.5, lambda t, level: (t, level + t**2), (-4, 4), 1.0
    ),
    "wave": Shape(
        lambda u, v: v - np.sin(2 * u), 0.2, lambda t, level: (t, level + np.sin(2 * t)), (-7, 7), 1
    ),
    "product": Shape(
        lambda u, v: (3 + u) * (3 + v) / 3,
        2.0,
        lambda t, level: (t, 3 * level / (3 + t) - 3),
        (-2.7, 6),
        0.6,
    ),
}


class Ridge:
    """The first two parameters lie on a ridge, 0.3% to 3% as wide as a unit of their prior.

    Up to four more are inputs that the simulator returns as they are, and the rest have only their
    standard normal prior.
    """

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.name = list(SHAPES)[seed % len(SHAPES)]
        self.shape = SHAPES[self.name]
        self.dimension = int(np.rint(2 * 15 ** rng.random()))
        self.n_inputs = int(rng.integers(2, min(self.dimension, 6) + 1))
        self.width = 0.003 * 10 ** rng.random()
        self.prior_mean = rng.uniform(-0.4, 0.4, 2) * self.shape.prior_sd

    def simulate(self, x):
        return np.r_[self.shape.level(x[0], x[1]), x[2:]]

    def model(self):
        n_more = self.dimension - 2
        with pm.Model() as model:
            mean = np.r_[self.prior_mean, np.zeros(n_more)]
            x = pm.Normal("x", mean, np.r_[[self.shape.prior_sd] * 2, np.ones(n_more)])
            predicted = Metered(self.simulate, (self.n_inputs - 1,))(x[: self.n_inputs])
            noise = np.r_[self.width, np.ones(self.n_inputs - 2)]
            pm.Normal("y", predicted, noise, observed=np.r_[self.shape.seen, 0 * noise[1:]])
        return model

    @cached_property
    def reference(self):
        """Draws (n, 2) of the first two parameters, by importance resampling along the ridge."""
        rng, n, chart = np.random.default_rng(0), 2_000_000, self.shape.chart
        t, level = rng.uniform(*self.shape.span, n), rng.normal(self.shape.seen, self.width, n)
        points = np.array(chart(t, level))
        along = np.array(chart(t + 1e-6, level)) - points
        across = np.array(chart(t, level + 1e-6)) - points
        area = np.abs(along[0] * across[1] - along[1] * across[0])
        white = (points.T - self.prior_mean) / self.shape.prior_sd
        weights = softmax(np.log(area) - np.sum(white**2, axis=1) / 2)
        return points.T[rng.choice(n, 200_000, p=weights)]
