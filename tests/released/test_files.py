"""A store and two surrogates that version 0.1.0 wrote open whole, and their calls are not lost."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pymc_gphmc import GPHMC, Surrogate, explore, plots, read_store, report
from tests.released.models import HERE, MODELS, bend, bend_model, quadrature
from tests.support import assert_moments, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*calls? failed:pymc_gphmc.GPHMCWarning")

FACTS = json.loads((HERE / "facts.json").read_text())
STORED_PHASES = {"check": 1, "explore": 40, "sample": 199, "search": 149, "tune": 10}


@pytest.fixture(params=FACTS)
def name(request):
    return request.param


@pytest.fixture
def model(name, counter):
    return MODELS[name](counter.counting)


@pytest.fixture
def surrogate(name, model):
    return Surrogate.load(HERE / f"{name}.npz", model)


@pytest.fixture
def store(tmp_path):
    return shutil.copy(HERE / "bend.sqlite", tmp_path / "run.db")


def assert_exact(name, step):
    trace = sample(step, 200)
    assert_moments(trace.posterior["x"], *quadrature(name)[:2])
    return trace


@pytest.mark.usefixtures("figures")
def test_a_surrogate_opens_whole_and_for_free(name, surrogate, counter):
    facts = FACTS[name]
    assert (surrogate.n_calls, surrogate.n_modes) == (facts["n_calls"], facts["n_modes"])
    assert surrogate.error == pytest.approx(facts["error"])
    assert [call.phase for call in surrogate.failures] == facts["failures"]
    assert all(call.inputs[1] > 0.8 and "NaN" in call.failure for call in surrogate.failures)
    assert plots.learning(surrogate).has_data()
    assert plots.predictions(surrogate).has_data()
    assert len(counter) == 0


def test_a_surrogate_gives_exact_draws_without_exploring(name, surrogate, model, counter):
    step = GPHMC(surrogate=surrogate, model=model)
    assert len(counter) <= 1  # To check that the simulator is unchanged.
    trace = assert_exact(name, step)
    assert len(counter) <= 1 + trace.sample_stats["total_calls"][:, -1].sum()
    total = report(trace, surrogate).total
    assert FACTS[name]["n_calls"] + len(counter) - total.calls in (0, 1)  # With that check or not.
    assert total.failures >= len(FACTS[name]["failures"])


@pytest.mark.slow
def test_a_surrogate_is_refined_and_saved_again(name, surrogate, model, counter, tmp_path):
    surrogate.refine(max_calls=20, progressbar=False).save(tmp_path / "again.npz")
    assert len(counter) <= 21
    again = Surrogate.load(tmp_path / "again.npz", model)
    assert again.n_calls == surrogate.n_calls == FACTS[name]["n_calls"] + len(counter)
    assert (again.n_modes, again.error) == (FACTS[name]["n_modes"], surrogate.error)
    assert len(again.failures) >= len(FACTS[name]["failures"])
    assert_exact(name, GPHMC(surrogate=again, model=model))


def test_a_surrogate_is_refused_for_another_model():
    with pytest.raises(ValueError, match=r"model|simulator"):
        Surrogate.load(HERE / "decay.npz", bend_model())


def test_the_store_opens_whole(store):
    calls = read_store(store)
    assert dict(zip(*np.unique(calls["phase"], return_counts=True), strict=True)) == STORED_PHASES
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
