"""A store and two surrogates of each released format open whole, and their calls are not lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pymc_gphmc import (
    GPHMC,
    Campaign,
    EvaluationError,
    GPHMCWarning,
    Surrogate,
    blackbox,
    explore,
    plots,
    read_store,
    report,
)
from tests.released.models import (
    MODELS,
    bend,
    bend_model,
    chained_model,
    quadrature,
    queued_model,
    queued_results,
)
from tests.support import assert_moments, sample

FORMAT_2 = Path(__file__).with_name("format_2")

pytestmark = pytest.mark.filterwarnings("ignore:.*calls? failed:pymc_gphmc.GPHMCWarning")


@pytest.fixture(params=["format_1", "format_2", "format_3"])
def folder(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture(params=["two_peaks", "decay"])
def name(request):
    return request.param


@pytest.fixture
def facts(folder, name):
    return json.loads((folder / "facts.json").read_text())[name]


@pytest.fixture
def model(name, counter):
    return MODELS[name](counter.counting)


@pytest.fixture
def surrogate(folder, name, model):
    return Surrogate.load(folder / f"{name}.npz", model)


@pytest.fixture
def store(folder, tmp_path):
    return shutil.copy(folder / "bend.sqlite", tmp_path / "run.db")


def assert_exact(name, step):
    trace = sample(step, 200)
    assert_moments(trace.posterior["x"], *quadrature(name)[:2])
    return trace


@pytest.mark.usefixtures("figures")
def test_a_surrogate_opens_whole_and_for_free(facts, surrogate, counter):
    assert (surrogate.n_calls, surrogate.n_modes) == (facts["n_calls"], facts["n_modes"])
    assert surrogate.error == pytest.approx(facts["error"])
    assert [call.phase for call in surrogate.failures] == facts["failures"]
    assert all(call.inputs[1] > 0.8 and "NaN" in call.failure for call in surrogate.failures)
    assert plots.learning(surrogate).has_data()
    assert plots.predictions(surrogate).has_data()
    assert len(counter) == 0


def test_a_surrogate_gives_exact_draws_without_exploring(name, facts, surrogate, model, counter):
    step = GPHMC(surrogate=surrogate, model=model)
    assert len(counter) <= 1  # To check that the simulator is unchanged.
    trace = assert_exact(name, step)
    assert len(counter) <= 1 + trace.sample_stats["total_calls"][:, -1].sum()
    total = report(trace, surrogate).total
    assert facts["n_calls"] + len(counter) - total.calls in (0, 1)  # With that check or not.
    assert total.failures >= len(facts["failures"])


@pytest.mark.slow
def test_a_surrogate_is_refined_and_saved_again(name, facts, surrogate, model, counter, tmp_path):
    surrogate.refine(max_calls=20, progressbar=False).save(tmp_path / "again.npz")
    assert len(counter) <= 21
    again = Surrogate.load(tmp_path / "again.npz", model)
    assert again.n_calls == surrogate.n_calls == facts["n_calls"] + len(counter)
    assert (again.n_modes, again.error) == (facts["n_modes"], surrogate.error)
    assert len(again.failures) >= len(facts["failures"])
    assert_exact(name, GPHMC(surrogate=again, model=model))


def test_a_surrogate_is_refused_for_another_model(folder):
    with pytest.raises(ValueError, match=r"model|simulator"):
        Surrogate.load(folder / "decay.npz", bend_model())


def test_the_store_opens_whole(folder, store):
    phases = json.loads((folder / "facts.json").read_text())["bend"]
    calls = read_store(store)
    assert dict(zip(*np.unique(calls["phase"], return_counts=True), strict=True)) == phases
    assert_allclose(calls["outputs"], bend(calls["inputs"].values.T).T, atol=1e-12)
    assert (calls["failure"] == "").all()


@pytest.mark.slow
def test_stored_calls_are_used_and_not_paid_for_again(store, counter):
    stored, asked = read_store(store)["inputs"].values, []
    model = bend_model(lambda function: lambda x: asked.append(tuple(x)) or function(x))
    # Another seed, so that the saving cannot come from walking the same path again.
    options = {"rng": 7, "starts": 3, "progressbar": False}
    step = GPHMC(model=model, store=store, **options)
    explore(bend_model(counter.counting), **options)
    assert len(asked) < len(counter)
    assert_exact("bend", step)
    # One call checks that the simulator is unchanged, and one that it is not random.
    assert len(set(asked) & set(map(tuple, stored))) <= 2
    assert_array_equal(read_store(store)["inputs"][: len(stored)], stored)


def test_runs_that_lack_what_one_blackbox_handed_to_another_are_used(counter, tmp_path):
    store = shutil.copy(FORMAT_2 / "chained.sqlite", tmp_path)
    model = chained_model(counter.counting)
    surrogate = Surrogate.load(FORMAT_2 / "chained.npz", model, store=store)
    assert len(counter) == 1
    assert_allclose(surrogate.predict([0.4, 0.5])[0], bend([0.5, 0.4]), atol=0.05)
    assert_exact("bend", GPHMC(surrogate=surrogate, model=model))
    counter.reset()
    explore(model, max_calls=20, starts=1, store=store, progressbar=False)
    assert len(counter) <= 21


@pytest.mark.parametrize("folder", ["format_2", "format_3"], indirect=True)
def test_a_campaign_is_judged_again_and_goes_on_with_its_pending_runs(folder, tmp_path):
    store = shutil.copy(folder / "campaign.sqlite", tmp_path)
    before = read_store(store)
    campaign = Campaign(queued_model(), store=store)
    pd.testing.assert_frame_equal(campaign.pending, pd.read_csv(folder / "pending.csv"))
    if pm.__version__.startswith("5."):  # Fits are kept by the model's graph, as PyMC 5 wrote it.
        assert campaign.done == (folder == FORMAT_2)  # The other's audit has only 20 runs.
    campaign.tell(queued_results(campaign.pending))
    after = read_store(store)
    assert campaign.pending.empty
    assert after["input"].values.tolist() == ["width", "angle"]
    assert_array_equal(after["outputs"][:-3], before["outputs"])
    assert_allclose(after["outputs"], bend(after["inputs"].values.T).T)


def test_a_campaign_that_kept_no_names_refuses_its_keywords_in_another_order(tmp_path):
    with pm.Model():
        x = pm.Normal("x", 0, 2, shape=2)
        pm.Normal("y", blackbox(shape=2)(angle=x[1], cells=64, width=x[0]), observed=[0.8, 0.1])
        with pytest.raises(EvaluationError, match="arguments in another order"):
            Campaign(store=shutil.copy(FORMAT_2 / "campaign.sqlite", tmp_path))


@pytest.mark.slow
def test_a_campaign_takes_a_store_of_any_format(store):
    with pytest.warns(GPHMCWarning, match="not audited"):
        trace = Campaign(bend_model(), store=store).surrogate().sample(100, random_seed=1)
    assert_moments(trace.posterior["x"], *quadrature("bend")[:2])


def test_a_campaigns_surrogate_predicts_by_position_and_by_name():
    surrogate = Surrogate.load(FORMAT_2 / "campaign.npz", queued_model())
    for mean, _ in surrogate.predict(0.5, 64, 0.4), surrogate.predict(angle=0.4, width=0.5):
        assert_allclose(mean, bend([0.5, 0.4]), atol=0.02)
