"""The checks that follow a fit cost no calls."""

from copy import copy

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc import GPHMC, EvaluationError, GPHMCWarning, Surrogate, blackbox, explore, plots
from tests.earlier_runs.decay import assert_right, counted, decay, model_of, table
from tests.support import SEED, Counter, gphmc, sample


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    counter = Counter(tmp_path_factory.mktemp("fit") / "counter")
    model = model_of(blackbox(counted(counter), 3))
    surrogate = explore(model, runs=table(60).round(5), max_calls=0)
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
    assert surrogate.n_calls == len(surrogate.exploration.rounds) == 0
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
    mean, sd = fit[1].predict(amounts, [0.45, 0.5])
    assert mean.shape == sd.shape == (3, 2, 3)
    assert_allclose(mean[:2], decay(amounts[:2], [0.45, 0.5]), rtol=1e-3)
    assert (sd[2] > 10 * sd[0]).all()
    with pytest.raises(ValueError, match="takes 2 arguments"):
        fit[1].predict(1.0)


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
