"""What PyMC users do keeps working under GPHMC."""

import sys

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import softmax

from pymc_gphmc import GPHMC, GPHMCWarning, blackbox
from tests.linear import DATA, assert_right, linear_model, log_evidence, posterior, predict
from tests.support import LIMIT, Opaque, assert_moments, calls_made, sample, standard_errors

pytestmark = pytest.mark.usefixtures("interpreted")


def gphmc(*args, **options):
    return GPHMC(*args, progressbar=False, **options)


def test_a_draw_costs_one_call_and_its_statistics_are_true(counter, caplog):
    with linear_model(counter=counter) as model:
        step = gphmc()
        assert len(counter) == step.surrogate.n_calls
        trace = sample(step, tune=1000)
    assert_right(trace)
    assert len(counter) == calls_made(step, trace) <= step.surrogate.n_calls + 2 * (300 + 5)
    assert caplog.text.count("GPHMC emulates the outputs of Opaque (2 inputs).") == 1
    recorded = trace.sample_stats
    assert (recorded["n_calls"] == 1).all()
    assert (recorded["n_steps"] > 0).all()
    assert (recorded["step_size"] > 0).all()
    assert not recorded["diverging"].any()
    assert recorded["acceptance_rate"].mean() > 0.9
    logp = model.compile_logp()
    expected = [logp({"x": x}) for x in trace.posterior["x"].values[0]]
    np.testing.assert_allclose(recorded["lp"][0], expected)


def test_the_seed_alone_decides_the_draws():
    def draws(**options):
        with linear_model():
            return sample(gphmc(), 20, **options).posterior["x"].values

    first = draws()
    np.testing.assert_array_equal(draws(cores=2), first)
    assert not np.isin(first[0], first[1]).any()
    assert not np.isin(draws(random_seed=2), first).any()


def test_both_progress_bars_show_the_calls(capsys, monkeypatch):
    monkeypatch.setattr("pymc.progress_bar.rich_progress.stderr", sys.stderr)  # bound on import
    with linear_model():
        step = GPHMC()
        exploring = "".join(capsys.readouterr())
        sample(step, 20, progressbar=True)
    assert all(word in exploring for word in ("calls", "best", "error"))
    assert "Calls" in "".join(capsys.readouterr())


def test_a_simplex_with_dims():
    counts, coords = np.array([6, 2, 12]), {"species": ["ash", "elm", "oak"]}
    with pm.Model(coords=coords):
        shares = pm.Dirichlet("shares", np.ones(3), dims="species")
        pm.Multinomial("seen", 20, softmax_of(Opaque(np.log, [3])(shares)), observed=counts)
        trace = sample(gphmc(starts=2))
    truth = stats.dirichlet(counts + 1)
    assert_moments(trace.posterior["shares"], truth.mean(), np.sqrt(truth.var()))
    assert list(trace.posterior["shares"]["species"]) == coords["species"]


def softmax_of(logits):
    return pt.exp(logits) / pt.exp(logits).sum()


def test_ordered_and_lkj_variables_with_no_likelihood():
    with pm.Model():
        pm.Normal("pair", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pm.LKJCholeskyCov("chol", n=2, eta=3, sd_dist=pm.LogNormal.dist(0, 0.3))
        trace = sample(gphmc())
    assert_moments(trace.posterior["pair"], np.array([-1, 1]) / np.pi**0.5, (1 - 1 / np.pi) ** 0.5)
    assert_moments(trace.posterior["chol_corr"][..., 0, 1], 0.0, 7**-0.5)


def test_a_narrow_posterior_is_found_far_out_in_a_flat_prior():
    centre, width = np.array([300.0, -0.02]), np.array([0.1, 1e-4])
    with pm.Model():
        loglik = Opaque(lambda x: -np.sum(((x - centre) / width) ** 2) / 2)
        pm.Potential("loglik", loglik(pm.Flat("x", shape=2)))
        assert_moments(sample(gphmc()).posterior["x"], centre, width)


def test_float32():
    with pytensor.config.change_flags(floatX="float32"), linear_model(dtype="float32"):
        trace = sample(gphmc())
    assert trace.posterior["x"].dtype == np.float32
    assert_right(trace)


def test_new_data_never_gets_a_stale_answer():
    with linear_model():
        step = gphmc()
        pm.set_data({"data": DATA + 5})
        with pytest.warns(GPHMCWarning, match="set_data"):
            assert_right(sample(step), data=DATA + 5)


def test_a_discrete_variable_beside_the_simulator_costs_no_calls(counter):
    noises = np.array([0.3, 1.0, 2.0])
    with pm.Model():
        x, k = pm.Normal("x", 0, 3, shape=2), pm.Categorical("k", np.ones(3) / 3)
        predicted = blackbox(counter.counting(predict), 3)(x)
        pm.Normal("y", predicted, pt.constant(noises)[k], observed=DATA)
        step = gphmc(starts=2)
        trace = sample(step, 250, tune=20)
    shares = softmax([log_evidence(noise=noise) for noise in noises])
    variance = shares @ [np.diag(posterior(noise=noise).cov) for noise in noises]
    means = np.array([posterior(noise=noise).mean for noise in noises])
    mean = shares @ means
    assert_moments(trace.posterior["x"], mean, np.sqrt(variance + shares @ (means - mean) ** 2))
    is_each = trace.posterior["k"].values[..., None] == np.arange(3)
    assert np.abs(standard_errors(is_each, shares)).max() < LIMIT
    assert len(counter) <= step.surrogate.n_calls + 2 * (250 + 20)


def test_cheap_parameters_add_no_training_calls():
    def calls(n_cheap):
        with pm.Model():
            predicted = Opaque(predict, [3])(pm.Normal("x", 0, 3, shape=2))
            offsets = pm.Normal("offsets", 0, 0.1, shape=n_cheap)
            pm.Normal("y", predicted[np.arange(n_cheap) % 3] + offsets, observed=np.ones(n_cheap))
            return gphmc().surrogate.n_calls

    assert calls(200) <= 1.5 * calls(3)
