"""Models of the kinds that PyMC users write, and some that invite a wrong posterior."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import softmax

from pymc_gphmc import GPHMC, blackbox, explore
from tests.linear import assert_right, linear_model, predict
from tests.support import LIMIT, SEED, Opaque, assert_moments, calls_made, sample, standard_errors

pytestmark = pytest.mark.slow


def fit(draws=300, **options):
    """The posterior of the enclosing model."""
    return sample(GPHMC(rng=SEED, progressbar=False, **options), draws).posterior


def test_a_simplex_with_dims():
    counts = np.array([6, 2, 12])
    species = ["ash", "elm", "oak"]
    with pm.Model(coords={"species": species}):
        weights = pt.exp(Opaque(np.log, [3])(pm.Dirichlet("shares", np.ones(3), dims="species")))
        pm.Multinomial("seen", 20, weights / weights.sum(), observed=counts)
        shares = fit(starts=2)["shares"]
    truth = stats.dirichlet(counts + 1)
    assert_moments(shares, truth.mean(), np.sqrt(truth.var()))
    assert list(shares["species"]) == species


def test_ordered_and_lkj_variables_with_no_likelihood():
    with pm.Model():
        pm.Normal("pair", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pm.LKJCholeskyCov("chol", n=2, eta=3, sd_dist=pm.LogNormal.dist(0, 0.3))
        draws = fit()
    assert_moments(draws["pair"], np.array([-1, 1]) / np.pi**0.5, (1 - 1 / np.pi) ** 0.5)
    assert_moments(draws["chol_corr"][..., 0, 1], 0.0, 7**-0.5)


def test_a_narrow_posterior_is_found_far_out_in_a_flat_prior():
    centre = np.array([300.0, -0.02])
    width = np.array([0.1, 1e-4])
    with pm.Model():
        loglik = Opaque(lambda x: -np.sum(((x - centre) / width) ** 2) / 2)
        pm.Potential("loglik", loglik(pm.Flat("x", shape=2)))
        assert_moments(fit()["x"], centre, width)


def test_the_surrogate_is_proper_under_flat_priors():
    with pm.Model():
        rate = pm.HalfFlat("rate")
        pm.Normal("y", Opaque(np.log)(rate), pt.constant(0.3), observed=1.0)
        surrogate = explore(rng=SEED, progressbar=False)
    far = surrogate.exploration.q.density.target.logp(np.array([[1.0], [30.0], [100.0], [600.0]]))
    assert (np.diff(far) < -20).all()
    log_rate = np.log(surrogate.sample(300, random_seed=SEED).posterior["rate"])
    assert_moments(log_rate, 1 + 0.3**2, 0.3)


def test_a_flat_direction_is_followed_to_its_bounds():
    with pm.Model():
        x = pm.Uniform("x", -5, 5, shape=2)
        pm.Normal("y", Opaque(lambda x: x[0] + 0.5 * np.tanh(4 * x[1]))(x), 0.05, observed=0.0)
        assert_moments(fit(400)["x"][..., 1], 0.0, 10 / 12**0.5, min_ess=200)


def test_float32():
    with pytensor.config.change_flags(floatX="float32"), linear_model(dtype="float32"):
        trace = sample(GPHMC(rng=SEED, progressbar=False))
    assert trace.posterior["x"].dtype == np.float32
    assert_right(trace)


def test_cheap_parameters_add_no_training_calls():
    def calls(n_cheap):
        with pm.Model():
            predicted = Opaque(predict, [3])(pm.Normal("x", 0, 3, shape=2))
            offsets = pm.Normal("offsets", 0, 0.1, shape=n_cheap)
            pm.Normal("y", predicted[np.arange(n_cheap) % 3] + offsets, observed=np.ones(n_cheap))
            return explore(rng=SEED, progressbar=False).n_calls

    assert calls(200) <= 1.5 * calls(3)


def test_a_discrete_input_moves_with_the_rate_that_it_trades_off_against(counter):
    def delay(n_stages, rate):
        return np.array([n_stages / rate, np.sqrt(n_stages) / rate])

    seen = np.array([2.0, 0.95])
    noise = np.array([0.02, 0.08])
    with pm.Model():
        n = pm.DiscreteUniform("n", 1, 8)
        rate = pm.LogNormal("rate", 1, 1)
        pm.Normal("y", blackbox(counter.counting(delay), 2)(n, rate), noise, observed=seen)
        step = GPHMC(rng=SEED, progressbar=False)
    trace = sample(step, 500)
    counts = np.arange(1, 9)
    rates = np.geomspace(0.1, 10, 5000)
    loglik = stats.norm.logpdf(seen, delay(counts, rates[:, None]).T, noise).sum(axis=-1)
    shares = softmax(loglik + stats.norm.logpdf(np.log(rates), 1)).sum(axis=1)
    is_each = trace.posterior["n"].values[..., None] == counts
    assert np.abs(standard_errors(is_each[..., 2:6], shares[2:6])).max() < LIMIT
    assert np.mean(np.diff(trace.posterior["n"]) != 0) > 0.4
    assert len(counter) == calls_made(step, trace) <= step.surrogate.n_calls + 2 * 505


def test_a_simulator_whose_input_takes_only_a_few_values():
    with pm.Model():
        x = pm.Normal("x")
        pm.Normal("y", blackbox(np.negative)(pm.math.floor(x)), 1e3, observed=0.0)
        assert_moments(fit(200)["x"], 0.0, 1.0)


def test_random_predictions_are_integrated_out():
    with pm.Model():
        predicted = blackbox(lambda x, rng: x + rng.normal(0, 0.6), stochastic=True)(pm.Normal("x"))
        pm.Normal("y", predicted, 0.8, observed=1.0)
        assert_moments(fit(2000)["x"], 0.5, 0.5**0.5, min_ess=300)


def test_a_particle_filter_agrees_with_the_kalman_filter():
    y = np.array([0.3, 1.1, 1.6, 0.7, 1.4, 0.2, -0.6, -1.3, -0.5, -0.9])

    def particle_filter(memory, rng):
        states, loglik = np.zeros(40), 0.0
        for seen in y:
            states = memory * states + 0.5 * rng.standard_normal(40)
            logs = -2 * (seen - states) ** 2
            loglik += np.logaddexp.reduce(logs)
            states = rng.choice(states, 40, p=softmax(logs))
        return loglik

    memory, mean, variance, loglik = np.linspace(-1, 1, 999), 0.0, 0.0, 0.0
    for seen in y:
        mean, variance = memory * mean, memory**2 * variance + 0.25
        loglik += stats.norm.logpdf(seen, mean, np.sqrt(variance + 0.25))
        gain = variance / (variance + 0.25)
        mean, variance = mean + gain * (seen - mean), (1 - gain) * variance
    centre = softmax(loglik) @ memory
    with pm.Model():
        pm.Potential("loglik", blackbox(particle_filter, stochastic=True)(pm.Uniform("x", -1, 1)))
        x = fit(500)["x"]
    assert_moments(x, centre, np.sqrt(softmax(loglik) @ (memory - centre) ** 2), min_ess=100)
