"""What `pm.sample` and its users do to a step keeps working."""

import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import softmax

from pymc_gphmc import GPHMC, GPHMCWarning, blackbox, report
from tests.handwritten import handwritten
from tests.linear import (
    DATA,
    assert_right,
    linear_factorised,
    linear_model,
    log_evidence,
    posterior,
    predict,
)
from tests.support import LIMIT, SEED, assert_moments, gphmc, sample, standard_errors


def test_the_seed_alone_decides_the_draws():
    def draws(**options):
        step = gphmc(handwritten(linear_factorised(), predict))
        return sample(step, 20, **options).posterior["x"].values

    first = draws()
    np.testing.assert_array_equal(draws(cores=2), first)
    assert not np.isin(first[0], first[1]).any()
    assert not np.isin(draws(random_seed=SEED + 1), first).any()


def test_a_used_step_pickles(linear):
    step = gphmc(linear.surrogate)
    trace = sample(step, 5)
    copy = pickle.loads(cloudpickle.dumps(step))
    np.testing.assert_allclose(sample(copy, 5).posterior["x"], trace.posterior["x"])


def test_a_zarr_trace_holds_what_the_usual_one_does(linear):
    pytest.importorskip("zarr")
    from pymc.backends.zarr import ZarrTrace

    codecs = pytest.importorskip("numcodecs.pickles")
    if pm.__version__.startswith("5") and not getattr(codecs, "ALLOW_UNSAFE_PICKLE_DECODE", True):
        pytest.skip("PyMC 5's ZarrTrace unpickles every step's state, which this numcodecs refuses")
    step = gphmc(linear.surrogate)
    usual, zarr = (sample(step, 5, trace=each) for each in (None, ZarrTrace()))
    np.testing.assert_array_equal(usual.posterior["x"], zarr.posterior["x"])
    assert usual.sample_stats["failed_inputs"].shape == (2, 5, 2)
    assert zarr.sample_stats["sampler_0__failed_inputs"].shape == (2, 5, 2)


def test_new_data_never_gets_a_stale_answer():
    with linear_model() as model:
        step = gphmc(handwritten(model, predict))
        pm.set_data({"data": DATA + 5})
    with pytest.warns(GPHMCWarning, match="set_data"):
        assert_right(sample(step), data=DATA + 5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_exploring_again_keeps_the_budget(counter):
    with linear_model(counter=counter):
        step = GPHMC(max_calls=15, rng=SEED, progressbar=False)
        pm.set_data({"data": DATA + 3})
        counter.reset()
        trace = sample(step, 5, chains=1)
    assert len(counter) - trace.sample_stats["total_calls"][0, -1] <= 15


@pytest.mark.slow
def test_a_discrete_variable_beside_the_simulator_costs_no_calls(counter):
    noises = np.array([0.3, 1.0, 2.0])
    with pm.Model() as model:
        x = pm.Normal("x", 0, 3, shape=2)
        k = pm.Categorical("k", np.ones(3) / 3)
        predicted = blackbox(counter.counting(predict), 3)(x)
        pm.Normal("y", predicted, pt.constant(noises)[k], observed=DATA)
    step = gphmc(handwritten(model, predict))
    trace = sample(step, 250, tune=20)
    shares = softmax([log_evidence(noise=noise) for noise in noises])
    variance = shares @ [np.diag(posterior(noise=noise).cov) for noise in noises]
    means = np.array([posterior(noise=noise).mean for noise in noises])
    mean = shares @ means
    assert_moments(trace.posterior["x"], mean, np.sqrt(variance + shares @ (means - mean) ** 2))
    is_each = trace.posterior["k"].values[..., None] == np.arange(3)
    assert np.abs(standard_errors(is_each, shares)).max() < LIMIT
    assert len(counter) <= step.surrogate.n_calls + 2 * (1 + 20 + 250)  # a start, and one a step


@pytest.fixture
def fussy():
    """A surrogate that does not know that its simulator fails where k is 1 and x is positive."""
    with pm.Model() as model:
        x = pm.Normal("x")
        k = pm.Bernoulli("k", 0.5)
        predicted = blackbox(lambda x, k: 1 / 0 if k and x > 0 else x)(x, k)
        pm.Normal("y", predicted, 1, observed=0.0)
    return handwritten(model, lambda inputs: inputs[:, 0])


def test_a_step_takes_the_discrete_inputs_or_says_that_it_was_not_given_them(fussy):
    assert {variable.name for variable in gphmc(fussy).vars} == {"x", "k"}
    with pytest.warns(GPHMCWarning, match="reads k, which vars leaves"):
        step = gphmc(fussy, [fussy.true_density.factorisation.model["x"]])
    assert [variable.name for variable in step.vars] == ["x"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_a_step_beside_gibbs_sees_the_same_density(fussy):
    step = gphmc(fussy, [fussy.true_density.factorisation.model["x"]])
    assert abs(standard_errors(sample(step, 300).posterior["x"] > 0, 1 / 3)) < LIMIT


def test_the_calls_of_other_steps_are_counted_once(counter):
    def shifted(abc):
        return predict(abc[..., :2]) + abc[..., 2:]

    with pm.Model() as model:
        a, b, c = (pm.Normal(name) for name in "abc")
        predicted = blackbox(counter.counting(shifted), 3)(pt.stack([a, b, c]))
        pm.Normal("y", predicted, observed=DATA)
        surrogate = handwritten(model, shifted)
        steps = [pm.Metropolis([c]), gphmc(surrogate, [a]), gphmc(surrogate, [b])]
        counter.reset()
        trace = pm.sample(10, tune=10, step=steps, chains=2, cores=1, random_seed=SEED)
    assert trace.sample_stats["total_calls"][:, -1].sum() == len(counter)


@pytest.mark.slow
@pytest.mark.parametrize("is_read", [False, True])
def test_a_discrete_variable_in_vars_moves_though_the_simulator_does_not_read_it(is_read):
    with linear_model() as model:
        k = pm.Categorical("k", np.full(5, 0.2))
        if is_read:
            pm.Normal("other", k, 2, observed=4.0)
    trace = sample(gphmc(handwritten(model, predict), [model["x"], k]), 300)
    shares = softmax(-is_read * (np.arange(5) - 4) ** 2 / 8)
    is_each = trace.posterior["k"].values[..., None] == np.arange(5)
    assert np.abs(standard_errors(is_each, shares)).max() < LIMIT


def test_workers_are_used_beside_another_step_unless_that_moves_the_inputs():
    batches = []

    def predict_many(rows):
        batches.append(len(rows))
        return predict(rows)

    with pm.Model() as model:
        x = pm.Normal("x", 0, 3, shape=2)
        noise = pm.LogNormal("noise", 0, 0.1)
        pm.Normal("y", blackbox(predict_many, 3, vectorized=True)(x), noise, observed=DATA)
    surrogate = handwritten(model, predict)
    batches.clear()
    sample(gphmc(surrogate, [x], workers=8), 40, tune=0, chains=1)
    assert batches.count(8) >= 5
    with pytest.warns(GPHMCWarning, match="leave workers idle: the simulator reads x"):
        gphmc(surrogate, [noise], workers=8)


def test_a_step_follows_its_refined_surrogate_and_old_draws_are_not_vouched_for():
    with pm.Model():
        x = pm.Normal("x", 0, 2)
        pm.Normal("y", blackbox(lambda x: np.array([x * x]), 1)(x), 0.2, observed=[4.0])
        with pytest.warns(GPHMCWarning, match="too narrow"):
            step = GPHMC(max_calls=20, rng=SEED, progressbar=False)
        before = sample(step, 50)
        step.surrogate.refine(max_calls=200, progressbar=False)
        after = sample(step, 400)
    assert "another surrogate" in report(before, step.surrogate).problems[0]
    assert report(after, step.surrogate).ok
    assert abs(standard_errors(after.posterior["x"].values > 0, 0.5)) < LIMIT
