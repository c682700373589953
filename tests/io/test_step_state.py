"""A step and its statistics survive the places that PyMC sends them to."""

import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import GPHMC, blackbox
from tests.linear import DATA, linear_model, predict
from tests.support import sample

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.fixture(scope="module")
def step(interpreted):
    return GPHMC(model=linear_model(), starts=2, progressbar=False)


def test_a_used_step_pickles(step):
    trace = sample(step, 5, model=step.model)
    copy = pickle.loads(cloudpickle.dumps(step))
    np.testing.assert_allclose(
        sample(copy, 5, model=copy.model).posterior["x"], trace.posterior["x"]
    )


def test_a_zarr_trace_holds_what_the_usual_one_does(step):
    pytest.importorskip("zarr")
    from pymc.backends.zarr import ZarrTrace

    codecs = pytest.importorskip("numcodecs.pickles")
    if pm.__version__.startswith("5") and not getattr(codecs, "ALLOW_UNSAFE_PICKLE_DECODE", True):
        pytest.skip("PyMC 5's ZarrTrace unpickles every step's state, which this numcodecs refuses")
    usual, zarr = (sample(step, 5, model=step.model, trace=each) for each in (None, ZarrTrace()))
    np.testing.assert_array_equal(usual.posterior["x"], zarr.posterior["x"])
    assert usual.sample_stats["failed_inputs"].shape == (2, 5, 2)
    assert zarr.sample_stats["sampler_0__failed_inputs"].shape == (2, 5, 2)


@pytest.mark.parametrize("sizes", [{"draws": 10**12}, {"chains": 10**5}, {"audit": 100_001}])
def test_absurd_sizes_cost_no_calls(step, sizes):
    n_calls = step.surrogate.n_calls
    with pytest.raises(ValueError, match="the limit is"):
        step.surrogate.sample(**sizes)
    assert step.surrogate.n_calls == n_calls


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_exploring_again_keeps_the_budget(counter):
    with linear_model(counter=counter):
        step = GPHMC(max_calls=15, progressbar=False)
        pm.set_data({"data": DATA + 3})
        counter.reset()
        trace = sample(step, 5, chains=1)
    assert len(counter) - trace.sample_stats["total_calls"][0, -1] <= 15


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_the_calls_of_other_steps_are_counted_once(counter):
    with pm.Model():
        a, b, c = (pm.Normal(name) for name in "abc")
        solver = blackbox(counter.counting(lambda a, b, c: predict(np.array([a, b])) + c), 3)
        pm.Normal("y", solver(a, b, c), observed=DATA)
        first = GPHMC([a], starts=2, progressbar=False)
        steps = [pm.Metropolis([c]), first, GPHMC([b], surrogate=first.surrogate)]
        counter.reset()
        trace = sample(steps, 10)
    assert trace.sample_stats["total_calls"][:, -1].sum() == len(counter)
