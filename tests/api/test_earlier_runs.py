"""Exploration from runs that were made elsewhere, and from a coarse model."""

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import GPHMC, Surrogate, blackbox, explore, read_store, report
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.true_density import Batch
from tests.decay import OUTPUTS, assert_right, counted, decay, model_of, table
from tests.factorised import Factorised, Normal, explored, true_density_of
from tests.linear import predict
from tests.support import (
    LIMIT,
    SEED,
    Opaque,
    audited,
    calls_made,
    free_draws,
    gphmc,
    sample,
    standard_errors,
)


@pytest.mark.slow
def test_rounded_runs_from_a_file_give_exact_draws(counter, tmp_path):
    frame = table()
    frame.loc[3, OUTPUTS] = np.nan
    frame.to_csv(tmp_path / "runs.csv", float_format="%.4g")
    with model_of(blackbox(counted(counter), 3)):
        step = GPHMC(runs=str(tmp_path / "runs.csv"), starts=2, rng=SEED, progressbar=False)
        trace = sample(step)
    assert_right(trace)
    assert len(counter) == calls_made(step, trace) == report(trace, step.surrogate).total.calls
    assert len(step.surrogate.failures) == 1


@pytest.mark.slow
def test_the_runs_of_a_store(tmp_path):
    store = tmp_path / "run.db"
    explore(model_of(), max_calls=40, starts=1, store=store, rng=SEED, progressbar=False)
    surrogate = explore(model_of(), runs=read_store(store), max_calls=0)
    assert_right(surrogate.sample(200, random_seed=SEED))


def test_runs_of_another_simulator_are_refused(counter):
    frame = table().round(3)
    frame["y[2]"] *= 1.02
    with pytest.raises(ValueError, match=r"do not come from.*output 2"):
        explore(model_of(blackbox(counted(counter), 3)), runs=frame)
    assert len(counter) <= 2


@pytest.mark.slow
def test_runs_around_a_lesser_mode_hide_no_other():
    def wells(x):
        return np.logaddexp(np.log(0.8) - 40 * (x - 1.5) ** 2, np.log(0.2) - 40 * (x + 1.5) ** 2)

    inputs = np.linspace(-1.9, -1.1, 30)
    with pm.Model():
        pm.Potential("loglik", Opaque(wells)(pm.Normal("x", 0, 3)))
        surrogate = explore(runs=(inputs, wells(inputs)), rng=SEED, progressbar=False)
    assert abs(standard_errors(free_draws(surrogate, 500)[..., 0] > 0, 0.8)) < LIMIT


@pytest.mark.slow
def test_a_coarse_model_saves_calls_and_both_kinds_are_counted(counter, tmp_path):
    cheap = []

    def coarse(amount, rate):
        cheap.append(1)
        return 1.1 * decay(amount, rate * (1 - 0.1 * np.tanh(rate)))

    with model_of(blackbox(counted(counter), 3, coarse=coarse)) as model:
        step = GPHMC(rng=SEED, progressbar=False)
        trace = sample(step)
    result = report(trace, step.surrogate)
    assert_right(trace)
    assert step.surrogate.n_calls < explore(model_of(), rng=SEED).n_calls / 2
    assert trace.sample_stats["acceptance_rate"].mean() > 0.9
    assert (result.total.calls, result.coarse_calls) == (len(counter), len(cheap))
    step.surrogate.save(tmp_path / "fit.npz")
    assert Surrogate.load(tmp_path / "fit.npz", model).refine(12, progressbar=False).error < 0.1


@pytest.mark.parametrize(
    ("coarse", "helps"),
    [
        (lambda x: 1.1 * predict(x) + 0.1, True),
        (lambda x: np.ones(3), False),
        (lambda x: 1 / 0, False),
    ],
    ids=["close", "flat", "failing"],
)
def test_a_coarse_model_is_dropped_unless_it_helps(coarse, helps):
    def bent(function):
        return lambda x: np.sinh(function(x) / 2)

    factorised = Factorised(bent(predict), Normal(0, 3), Normal(0, 0.1), coarse=bent(coarse))
    surrogate = explored(factorised, max_calls=70, starts=1)
    assert audited(surrogate, 30).passed
    facts = report(sample(gphmc(surrogate), 10), surrogate).facts
    assert ("dropped" in facts["Coarse calls"]) != helps


@pytest.mark.slow
def test_a_coarse_model_that_lacks_a_mode_does_not_hide_it():
    def coarse(x):
        return np.where(x > -1, x**2, 1 + 0 * x)

    factorised = Factorised(np.square, Normal(0, 2), Normal(4, 0.3), size=1, coarse=coarse)
    assert abs(standard_errors(free_draws(explored(factorised))[..., 0] > 0, 0.5)) < LIMIT


def vectorised_model(sizes):
    """Its simulator notes each batch's size, and fails for one row or for the whole batch."""

    def batched(amount, rate):
        sizes.append(len(amount))
        if (amount > 20).any():
            raise OverflowError
        return np.where(rate[:, None] > 1.2, np.nan, decay(amount, rate))

    return model_of(blackbox(batched, 3, vectorized=True))


def test_a_vectorised_function_takes_a_batch_at_once_and_fails_row_by_row():
    factorisation = Factorisation(vectorised_model(sizes := [])).compile()
    inputs = np.array([[10, 0.5], [10, 2], [9, 0.4], [8, 0.3], [30, 0.5], [7, 0.2]])
    answers = true_density_of(factorisation, workers=4)(Batch(np.log(inputs), "explore"))
    assert sizes[:2] == [4, 2]
    assert [str(each.failure)[:3] for each in answers] == ["Non", "NaN", "Non", "Non", "Ove", "Non"]
    np.testing.assert_allclose(answers[-1].outputs, decay(7, 0.2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*calls failed")
def test_a_vectorised_function_gets_as_many_rows_as_workers():
    with vectorised_model(sizes := []):
        step = GPHMC(workers=8, rng=SEED, progressbar=False)
        trace = sample(step, 320)
    assert_right(trace)
    assert max(sizes) == np.median(sizes) == 8
    assert all(run.inputs[0] > 20 or run.inputs[1] > 1.2 for run in step.surrogate.failures)
    assert {run.failure[:3] for run in step.surrogate.failures} == {"NaN", "Ove"}


@pytest.mark.slow
def test_fractions_that_were_rounded_are_learnt(tmp_path):
    def blend(share):
        return share @ np.array([[8.0, 1.0], [3.0, 6.0], [2.0, 2.0]])

    with pm.Model():
        pm.Normal("y", blackbox(blend, 2)(pm.Dirichlet("share", [4, 4, 4])), 0.3, observed=[4, 3])
        shares = np.random.default_rng(SEED).dirichlet([4, 4, 4], 200)
        shares = shares[np.abs(shares.round(3).sum(axis=1) - 1) > 5e-4][:30]
        explore(runs=(shares.round(3), blend(shares)), max_calls=0).save(tmp_path / "fit.npz")
        mean, _ = Surrogate.load(tmp_path / "fit.npz").predict([0.3, 0.35, 0.35])
    np.testing.assert_allclose(mean, blend(np.array([0.3, 0.35, 0.35])), atol=0.02)
