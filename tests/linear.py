"""A linear simulator with normal priors and noise, whose posterior and evidence are known."""

import numpy as np
import pymc as pm
from scipy.stats import multivariate_normal

from pymc_gphmc import blackbox
from tests.factorised import Factorised, Normal
from tests.support import Opaque, assert_moments

DESIGN = np.array([[1.0, 0.5], [0.0, 2.0], [1.0, -1.0]])
DATA = np.array([0.4, -0.3, 0.2])


def predict(x):
    """The outputs at one input, or at each row of many."""
    return x @ DESIGN.T


def linear_model(function=predict, *, prior=3.0, noise=1.0, data=DATA, **options):
    """The `options` are those of `Opaque`."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, prior, shape=2)
        pm.Normal("y", Opaque(function, [3], **options)(x), noise, observed=pm.Data("data", data))
    return model


def traced_model(function=predict, *, prior=3.0, noise=1.0, data=DATA, **options):
    """The same with a blackbox, whose outputs the trace records. The `options` are its own."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, prior, shape=2)
        predicted = pm.Deterministic("predicted", blackbox(function, 3, **options)(x))
        pm.Normal("y", predicted, noise, observed=data)
    return model


def linear_factorised(function=predict, *, prior=3.0, noise=1.0, data=DATA, **options):
    """The same in NumPy. The `options` are those of `Factorised`."""
    return Factorised(function, Normal(0.0, prior), Normal(data, noise), **options)


def posterior(*, prior=3.0, noise=1.0, data=DATA):
    covariance = np.linalg.inv(DESIGN.T @ DESIGN / noise**2 + np.eye(2) / prior**2)
    return multivariate_normal(covariance @ DESIGN.T @ data / noise**2, covariance)


def log_evidence(*, prior=3.0, noise=1.0):
    covariance = prior**2 * DESIGN @ DESIGN.T + noise**2 * np.eye(3)
    return multivariate_normal(cov=covariance).logpdf(DATA)


def assert_right(trace, **options):
    assert_right_draws(trace.posterior["x"], **options)


def assert_right_draws(draws, **options):
    truth = posterior(**options)
    assert_moments(draws, truth.mean, np.sqrt(np.diag(truth.cov)))
