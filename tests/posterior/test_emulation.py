"""The checks that follow a fit cost no calls."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc import GPHMC, EvaluationError, GPHMCWarning, Surrogate, blackbox, explore, plots
from tests.decay import assert_right, counted, decay, model_of, table
from tests.handwritten import handwritten
from tests.support import SEED, Counter, gphmc, sample


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    counter = Counter(tmp_path_factory.mktemp("fit") / "counter")
    model = model_of(blackbox(counted(counter), 3))
    surrogate = explore(model, runs=table(60).round(5), max_calls=0, starts=1)
    assert len(counter) == 0
    return model, surrogate, counter


@pytest.fixture
def fit(fitted):
    """With a copy of the surrogate, as an audit adds to its record."""
    model, surrogate, counter = fitted
    return model, copy(surrogate), counter


def loglik(trace, model):
    return pm.compute_log_likelihood(
        trace, model=model, extend_inferencedata=False, progressbar=False
    )["y"]


def test_a_fit_to_given_runs_costs_no_call_and_is_saved_and_sampled(fit, tmp_path):
    model, surrogate, _ = fit
    assert surrogate.n_calls == len(surrogate.exploration.validations) == 0
    assert surrogate.error < 0.1
    surrogate.save(tmp_path / "fit.npz")
    assert_right(sample(gphmc(Surrogate.load(tmp_path / "fit.npz", model)), 150))


@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
def test_predictions_and_log_likelihoods_are_free_and_close(fit):
    model, surrogate, counter = fit
    trace = surrogate.sample(25, audit=10, random_seed=SEED)
    counter.reset()
    with model, surrogate.emulated():
        pm.sample_posterior_predictive(trace, progressbar=False)
        emulated = loglik(trace, model)
    assert len(counter) == 0
    assert_allclose(emulated, loglik(trace, model), atol=0.02)
    assert len(counter) > 50, "emulated answers must not be remembered"


def test_far_inputs_get_one_warning(fit):
    model, surrogate, _ = fit
    with pytest.warns(GPHMCWarning, match="far from the runs") as caught, surrogate.emulated():
        pm.sample_prior_predictive(200, model=model, random_seed=SEED)
    assert sum("far from" in str(each.message) for each in caught) == 1


def test_predict_broadcasts_and_knows_its_error(fit):
    amounts = np.array([[9.0], [10.0], [60.0]])
    with pytest.warns(GPHMCWarning, match="2 of 6 inputs lie far"):
        mean, sd = fit[1].predict(amounts, [0.45, 0.5])
    assert mean.shape == sd.shape == (3, 2, 3)
    assert_allclose(mean[:2], decay(amounts[:2], [0.45, 0.5]), rtol=1e-3)
    assert (sd[2] > 10 * sd[0]).all()
    with pytest.raises(ValueError, match="takes 2 arguments"):
        fit[1].predict(1.0)


def test_predict_takes_keywords_in_any_order(fit):
    expected = fit[1].predict(9.0, 0.5)
    assert_allclose(fit[1].predict(rate=0.5, amount=9.0), expected)
    assert_allclose(fit[1].predict(9.0, rate=0.5), expected)
    with pytest.raises(ValueError, match=r"amount of shape \(\), rate of shape.*'dose'"):
        fit[1].predict(dose=9.0, rate=0.5)


def kinked(x):
    return np.stack([np.minimum(x[..., 0], 0.5) + x[..., 1], np.sin(2 * x[..., 1]) - x[..., 0]], -1)


def test_predictions_over_the_prior_are_honest_and_beat_a_line():
    """The posterior is a fiftieth as wide as the prior, and sees neither the kink nor the wave."""
    with pm.Model():
        pm.Normal("y", blackbox(kinked, 2)(pm.Normal("x", shape=2)), 0.02, observed=[0, 0])
        rng = np.random.default_rng(SEED)
        known = np.r_[rng.normal(size=(60, 2)), rng.normal(0, 0.03, (30, 2))]
        surrogate = explore(runs=(known, kinked(known)), max_calls=0)
    x = rng.normal(size=(500, 2))
    with pytest.warns(GPHMCWarning, match="far from the runs"):
        mean, sd = surrogate.predict(x=x)
    misses = np.abs(mean - kinked(x))
    line = np.linalg.lstsq(np.c_[np.ones(len(x)), x], kinked(x))[1] / len(x)
    assert np.mean(misses < 1.645 * sd) > 0.75
    assert (np.mean(misses**2, axis=0) < line / 4).all()


def test_predict_and_emulated_refuse_other_data_however_small():
    old = np.array([1e-9, 2e-9])
    with pm.Model() as model:
        rate = pm.Normal("rate")
        level = blackbox(lambda rate, seconds: rate * seconds * 1e9, 2)(rate, pm.Data("t", old))
        pm.Normal("y", level, observed=pm.Data("seen", np.zeros(2)))
        surrogate = handwritten(model, lambda rate: rate * [1, 2])
        pm.set_data({"seen": np.ones(2)})
        for means, _ in surrogate.predict(0.5), surrogate.predict(seconds=old, rate=0.5):
            assert means.tolist() == [0.5, 1]
        with pytest.raises(ValueError, match="other data in 'seconds'"):
            surrogate.predict(0.5, 5 * old)
        pm.set_data({"t": 5 * old})
        with pytest.raises(ValueError, match="set_data has changed the data"):
            surrogate.predict(0.5)
        assert surrogate.predict(0.5, old)[0].tolist() == [0.5, 1]
        with surrogate.emulated(), pytest.raises(EvaluationError, match="other data"):
            level.eval({rate: 0.5})


@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
@pytest.mark.parametrize("is_observed", [False, True], ids=["inner", "observed too"])
def test_where_one_blackbox_feeds_another_both_are_emulated(is_observed, counter):
    def concentration(rate):
        return np.exp(-rate * np.array([0.5, 1.0, 2.0]))

    def effect(dose, half):
        return dose / (half + dose)

    with pm.Model():
        rate = pm.LogNormal("rate", 0, 0.1)
        half = pm.LogNormal("half", 0, 0.1)
        level = blackbox(counter.counting(concentration), 3)(rate)
        response = blackbox(counter.counting(effect), 3)(2 * level, half)
        pm.Normal("y", response, 0.03, observed=[0.55, 0.42, 0.21])
        if is_observed:
            pm.Normal("measured", level, 0.1, observed=concentration(1))
        surrogate = explore(max_calls=40, starts=1, rng=SEED, progressbar=False)
    counter.reset()
    true = concentration(1.05)
    with surrogate.emulated():
        assert_allclose(level.eval({rate: 1.05}), true, rtol=1e-2)
        for given in {rate: 1.05}, {level: true}:  # PyMC may take a Deterministic from the trace.
            assert_allclose(response.eval(given | {half: 0.9}), effect(2 * true, 0.9), rtol=1e-2)
    assert len(counter) == 0


def test_other_threads_are_emulated_and_a_saved_model_does_not_stay_so(fit):
    model, surrogate, counter = fit
    counter.reset()
    with surrogate.emulated(), ThreadPoolExecutor(1) as thread:
        thread.submit(model["predicted"].eval, {"amount": 9.1, "rate": 0.5}).result()
        saved = cloudpickle.dumps(model["predicted"])
    assert len(counter) == 0
    pickle.loads(saved).eval({"amount": 9.1, "rate": 0.5})
    assert len(counter) == 1


@pytest.mark.slow
def test_chains_in_spawned_processes_are_emulated(counter):
    """On a fresh model, as PyMC 5's steps fail on one that has had a posterior predictive."""
    model = model_of(blackbox(counted(counter), 3))
    surrogate = explore(model, runs=table(60), max_calls=0)
    with model, surrogate.emulated():
        options = {"cores": 2, "mp_ctx": "spawn", "progressbar": False, "random_seed": SEED}
        trace = pm.sample(2000, tune=500, chains=2, step=pm.DEMetropolisZ(), **options)
    assert len(counter) == 0
    assert_right(trace)


@pytest.mark.slow
def test_error_bars_allow_for_the_components_that_were_dropped():
    """Forty smooth outputs need few components, and the rest is most of the error."""
    times = np.linspace(0.1, 4, 40)

    def curve(x):
        return x[0] * np.sin(x[1] * times)

    with pm.Model():
        x = pm.Normal("x", 1, 0.05, shape=2)
        pm.Normal("y", blackbox(curve, 40)(x), 0.2, observed=curve([1, 1]))
        surrogate = explore(max_calls=80, starts=1, rng=SEED, progressbar=False)
    draws = surrogate.sample(50, audit=10, random_seed=SEED).posterior["x"].values.reshape(-1, 2)
    mean, sd = surrogate.predict(draws)
    scores = np.abs(mean - [*map(curve, draws)]) / sd
    assert np.mean(scores < 1.645) > 0.85
    assert np.median(scores) > 0.1


@pytest.mark.usefixtures("figures")
def test_the_plot_of_coverage(fit):
    shares = plots.coverage(fit[1]).lines[0].get_ydata()
    assert len(shares) == 3
    assert min(shares) >= 0.5


def test_a_field_and_a_loop_with_data_are_emulated(counter):
    simulator = blackbox(counter.counting(lambda field, place: field[place] ** 2))
    with pm.Model():
        field = 2 + pm.Normal("slope", 0, 0.3) * np.linspace(-1, 1, 5)
        place = pm.Data("place", np.int64(0))
        predicted = pt.stack([simulator(field, place), simulator(field, 4)])
        pm.Normal("y", predicted, 0.5, observed=[3, 5])
        surrogate = explore(max_calls=30, starts=1, rng=SEED, progressbar=False)
        counter.reset()
        with surrogate.emulated():
            assert_allclose(predicted.eval({"slope": 0.2}), [1.8**2, 2.2**2], rtol=1e-3)
            pm.set_data({"place": np.int64(1)})
            with pytest.raises(EvaluationError, match="other data"):
                predicted.eval({"slope": 0.2})
    assert len(counter) == 0


def test_a_new_blackbox_answers_from_the_store(fit, counter, tmp_path):
    fit[1].save(tmp_path / "fit.npz")
    models = [model_of(blackbox(counted(counter), 3)) for _ in range(2)]
    with models[0]:
        trace = sample(
            GPHMC(surrogate=Surrogate.load(tmp_path / "fit.npz", store=tmp_path / "run.db")), 30
        )
    Surrogate.load(tmp_path / "fit.npz", models[1], store=tmp_path / "run.db")
    counter.reset()
    assert np.isfinite(loglik(trace, models[1])).all()
    assert len(counter) <= 1  # PyMC tries the initial point.
