"""Algebraic laws, over random sizes, hyperparameters and patterns of observed gradients."""

from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pymc_gphmc.gp import Predictor
from pymc_gphmc.gp.covariance import Locations, PriorCovariance
from pymc_gphmc.gp.posterior import Observations, Posterior

law = settings(derandomize=True, deadline=None, max_examples=40)
positive = st.floats(0.3, 3.0)


@st.composite
def cases(draw):
    """Draw a prior, two sets of observations and some query points."""
    d, r = draw(st.integers(1, 5)), draw(st.integers(1, 3))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    prior = PriorCovariance(
        length_scale=np.array(draw(st.lists(positive, min_size=d, max_size=d))),
        matern=draw(st.booleans()),
        constant_value=draw(positive),
        noise_level=draw(positive) / 10,
        amplitudes=tuple(draw(st.lists(positive, max_size=3))),
    )

    def observations():
        has_gradient = np.array(draw(st.lists(st.booleans(), min_size=1, max_size=6)))
        n = len(has_gradient)
        X, y, gradients = (rng.normal(size=size) for size in [(n, d), (n, r), (n, r, d)])
        gradients[~has_gradient, -1, -1] = np.nan
        return Observations.stack(X, y, gradients, rng.uniform(size=n), 0.0)

    return prior, observations(), observations(), rng.normal(size=(3, d))


@law
@given(cases())
def test_covariance_is_symmetric_and_positive(case):
    prior, data, _, _ = case
    K = prior.covariance(data.locations, data.locations)
    assert_allclose(K, K.T, atol=1e-12)
    assert np.linalg.eigvalsh(K).min() > -1e-10


@law
@given(cases())
def test_gradient_rows_differentiate_the_value_row(case):
    prior, data, _, X = case
    x, steps = X[:1], 1e-6 * np.eye(X.shape[1])
    ahead, behind = (prior.covariance(Locations.at(x + h), data.locations) for h in (steps, -steps))
    rows = prior.covariance(Locations.at(x, gradients=True), data.locations)
    assert_allclose(rows[1:], (ahead - behind) / 2e-6, atol=1e-6)


@law
@given(cases())
def test_contraction_differentiates_the_covariance(case):
    prior, data, _, X = case
    W, direction = np.tril(np.outer(data.targets[:, 0], data.noise)), X[0]
    ahead, behind = (
        replace(prior, length_scale=prior.length_scale * np.exp(h * direction))
        for h in (1e-5, -1e-5)
    )
    both = data.locations, data.locations
    expected = np.sum(W * (ahead.covariance(*both) - behind.covariance(*both))) / 2e-5
    slopes = prior.contract(W, data.locations)
    assert_allclose(slopes["length_scale"] @ direction, expected, atol=1e-6, rtol=1e-6)
    # The covariance is linear in the amplitudes, so their log derivatives sum to it.
    total = slopes["constant_value"].sum() + slopes["amplitudes"].sum()
    assert_allclose(total, np.sum(W * prior.covariance(*both)), atol=1e-10)


@law
@given(cases())
def test_extending_equals_conditioning_in_the_other_order(case):
    prior, first, second, X = case
    extended = Posterior.condition(prior, first).extend(second)
    direct = Posterior.condition(prior, second.join(first))
    assert_allclose(extended.mean(X), direct.mean(X), atol=1e-8)
    assert_allclose(extended.covariance(X), direct.covariance(X), atol=1e-8)
    assert_allclose(extended.log_marginal_likelihood(), direct.log_marginal_likelihood())


@law
@given(cases())
def test_observations_never_add_uncertainty(case):
    prior, first, second, X = case
    posterior = Posterior.condition(prior, first)
    assert np.all(posterior.extend(second).std(X) <= posterior.std(X) + 1e-10)


@law
@given(cases())
def test_predictor_equals_the_posterior_mean(case):
    prior, data, _, X = case
    posterior = Posterior.condition(prior, data)
    expected = posterior.mean(X, gradients=True)
    cotangent = np.ones(expected[:, 0].shape)
    mean, pullback = Predictor.from_posterior(posterior)(X)
    gradient = pullback(cotangent)
    assert_allclose(mean, expected[:, 0], atol=1e-9)
    assert_allclose(gradient, expected[:, 1:].sum(axis=-1), atol=1e-9)
