"""Posteriors of posteriordb (github.com/stan-dev/posteriordb), on its data and its draws.

The data and the reference draws are the work of posteriordb's contributors and of the sources named
below. They are read from a copy of that repository, and are no part of this one.
"""

import json
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.signal import lfilter

from tests.benchmarks.problems.base import Problem, Reference
from tests.benchmarks.problems.ode import mass_action


def unzip(path):
    with ZipFile(path) as archive, archive.open(path.stem) as file:
        return json.load(file)


class Published(Problem):
    """Its judged quantities come in the order of the reference draws' columns."""

    has_evidence = False

    @classmethod
    def files(cls, folder):
        database = Path(folder, "posterior_database")
        return (
            database / f"data/data/{cls.dataset}.json.zip",
            database / f"reference_posteriors/draws/draws/{cls.dataset}-{cls.variant}.json.zip",
        )

    def __init__(self, folder):
        data_file, self.draws_file = self.files(folder)
        self.prepare(**{name: np.array(value) for name, value in unzip(data_file).items()})

    def solve(self, rng):
        return Reference(np.hstack([list(chain.values()) for chain in unzip(self.draws_file)]).T)


class LynxHare(Published):
    """Lotka-Volterra, on the pelts that the Hudson's Bay Company collected from 1900 to 1920."""

    dataset, variant, dimension, n_noise = "hudson_lynx_hare", "lotka_volterra", 8, 2

    def prepare(self, N, y_init, y, **_):
        self.n_years, self.observed = int(N), np.log(np.append(y_init, y))
        self.species = np.arange(len(self.observed)) % 2

    def prior(self):
        theta = pm.TruncatedNormal("theta", mu=[1, 0.05] * 2, sigma=[0.5, 0.05] * 2, lower=0)
        z_init = pm.LogNormal("z_init", mu=np.log(10), shape=2)
        x = pt.concatenate([theta, z_init, pm.LogNormal("sigma", mu=-1, shape=2)])
        return x, x

    def simulate(self, x):
        return mass_action(x[:4], x[4:], self.n_years).ravel()

    def scatter(self, predicted, noise, xp):
        return xp.log(predicted), noise[self.species]


class Garch(Published):
    """GARCH(1, 1), with a flat prior over the stationary region. Outputs: mean and volatilities."""

    dataset, variant, dimension = "garch", "garch11", 4

    def prepare(self, y, sigma1, **_):
        self.observed, self.first_variance = y, sigma1**2

    @property
    def n_outputs(self):
        return 1 + len(self.observed)

    def prior(self):
        alpha1, beta1, _ = pm.Dirichlet("persistence", np.ones(3))
        x = pt.stack([pm.Flat("mu"), pm.HalfFlat("alpha0"), alpha1, beta1])
        return x, x

    def simulate(self, x):
        mu, alpha0, alpha1, beta1 = x
        shocks = np.append(self.first_variance, alpha0 + alpha1 * (self.observed[:-1] - mu) ** 2)
        return np.append(mu, np.sqrt(lfilter([1], [1, -beta1], shocks)))

    def scatter(self, predicted, noise, xp):
        return predicted[0], predicted[1:]


class Autoregression(Published):
    """An autoregression of order five, with an intercept."""

    dataset, variant, dimension, n_noise = "arK", "arK", 7, 1

    def prepare(self, K, y, **_):
        lagged = [y[K - lag : -lag] for lag in range(1, K + 1)]
        self.observed, self.design = y[K:], np.column_stack([np.ones(len(y) - K), *lagged])

    def prior(self):
        coefficients = pm.Normal("coefficients", sigma=10, shape=self.design.shape[1])
        x = pt.concatenate([coefficients, [pm.HalfCauchy("sigma", beta=2.5)]])
        return x, x

    def simulate(self, x):
        return self.design @ x

    def scatter(self, predicted, noise, xp):
        return predicted, noise[0]


class EightSchools(Published):
    """Rubin's (1981) coaching experiments, non-centred. The simulator sees eight of ten numbers."""

    dataset, variant, dimension = "eight_schools", "eight_schools_noncentered", 10

    def prepare(self, y, sigma, **_):
        self.observed, self.noise_sd = y, sigma

    def prior(self):
        standardised = pm.Normal("standardised", shape=len(self.observed))
        mu, tau = pm.Normal("mu", sigma=5), pm.HalfCauchy("tau", beta=5)
        theta = mu + tau * standardised
        return theta, pt.concatenate([theta, [mu, tau]])

    def simulate(self, theta):
        return theta


class GaussianProcess(Published):
    """A GP regression's hyperparameters. Outputs: each point's mean and sd, given those before."""

    dataset, variant, dimension = "gp_pois_regr", "gp_regr", 3

    def prepare(self, x, y, **_):
        self.observed, self.squared_distances = y, np.subtract.outer(x, x) ** 2

    @property
    def n_outputs(self):
        return 2 * len(self.observed)

    def prior(self):
        length_scale = pm.Gamma("length_scale", alpha=25, beta=4)
        x = pt.stack([length_scale, pm.HalfNormal("amplitude", 2), pm.HalfNormal("variance", 1)])
        return x, x

    def simulate(self, x):
        """One point at a time, since LAPACK's Cholesky factor would conjugate a complex step."""
        (length_scale, amplitude, variance), n = x, len(self.observed)
        K = amplitude**2 * np.exp(-self.squared_distances / (2 * length_scale**2))
        K, mean, forecasts = K + variance * np.eye(n), np.zeros(n), []
        for i, y in enumerate(self.observed):
            forecasts.append((mean[i], np.sqrt(K[i, i])))
            gain = K[i] / K[i, i]
            mean, K = mean + gain * (y - mean[i]), K - np.outer(gain, K[i])
        return np.ravel(forecasts)

    def scatter(self, predicted, noise, xp):
        return predicted[::2], predicted[1::2]
