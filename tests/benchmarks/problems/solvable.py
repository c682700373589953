"""Problems that can be solved in any dimension: a linear one, and rotated products."""

import numpy as np
from scipy import stats

from tests.benchmarks.problems.base import N_REFERENCE, Problem, Reference
from tests.benchmarks.problems.quadrature import integrate


class Gaussian(Problem):
    """Linear regression on correlated predictors, under a prior far wider than the posterior."""

    dimension, prior_sd, noise_sd = 10, 5.0, 0.5

    def __init__(self):
        rng, lags = np.random.default_rng(3), np.arange(self.dimension)
        correlation = 0.9 ** abs(lags - lags[:, None])
        self.design = rng.normal(size=(40, self.dimension)) @ np.linalg.cholesky(correlation).T
        self.observed = rng.normal(self.simulate(rng.normal(size=self.dimension)), self.noise_sd)

    def simulate(self, x):
        return self.design @ x

    def loglik_and_gradient(self, x):
        return self.loglik(x), (self.observed - self.simulate(x)) @ self.design / self.noise_sd**2

    def solve(self, rng):
        A, y, noise, prior = self.design, self.observed, self.noise_sd**2, self.prior_sd**2
        covariance = np.linalg.inv(A.T @ A / noise + np.eye(self.dimension) / prior)
        draws = rng.multivariate_normal(covariance @ A.T @ y / noise, covariance, N_REFERENCE)
        marginal = stats.multivariate_normal(cov=prior * A @ A.T + noise * np.eye(len(y)))
        return Reference(draws, marginal.logpdf(y))


class Rotated(Problem):
    """Each output is `link` of one coordinate of a rotation, so the posterior is a product there.

    No sampler is told so: every output depends on every parameter.
    """

    def __init__(self, dimension):
        rng, self.dimension = np.random.default_rng(4), dimension
        self.rotation = stats.ortho_group.rvs(dimension, random_state=rng)
        self.noise_sd = np.geomspace(*self.noise_range, dimension)
        self.observed = rng.normal(self.simulate(rng.normal(size=dimension)), self.noise_sd)

    def simulate(self, x):
        return self.link(self.rotation @ x)

    def loglik_and_gradient(self, x):
        stepped = self.log_densities(self.link(self.rotation @ x + 1e-30j))
        return stepped.real.sum(), 1e30 * stepped.imag @ self.rotation

    def solve(self, rng):
        axis = self.prior_sd * np.linspace(-8, 8, 50_000)
        log_prior = stats.norm.logpdf(axis, scale=self.prior_sd)
        logliks = self.log_densities(self.link(axis)[:, None]).T
        draws, log_z = zip(*(integrate([axis], log_prior + ll, rng) for ll in logliks), strict=True)
        return Reference(np.hstack(draws) @ self.rotation, sum(log_z))


class HeavyTails(Rotated):
    """Student's t with four degrees of freedom along each axis, under a wide prior."""

    nu, prior_sd, noise_range = 4, 10.0, (0.2, 1.0)

    def __init__(self, dimension=4):
        super().__init__(dimension)

    def link(self, u):
        return u


class Skewed(Rotated):
    """A nonlinear simulator of any size, whose posterior is skewed along every axis."""

    noise_range = (0.02, 0.1)

    def link(self, u):
        return np.exp(u / 3)
