"""A warning points at the user's line, however deep in our code or PyMC's it arose."""

import linecache
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import GPHMC, Campaign, GPHMCWarning, blackbox, explore
from tests.handwritten import handwritten
from tests.linear import predict, traced_model
from tests.support import SEED

QUIET = {"progressbar": False}
FAR = np.full(2, 1e3)


@contextmanager
def pointing_at(call):
    """Demand a warning, and that each one shows the line of this file that holds `call`."""
    with pytest.warns(GPHMCWarning) as caught:
        yield
    for each in caught:
        if each.category is GPHMCWarning:
            assert each.filename == __file__, each
            assert call in linecache.getline(each.filename, each.lineno)


def wrong(x):
    return predict(x) + 5 * np.sin(3 * x[..., :1])


def test_explore():
    with pointing_at("explore("), ThreadPoolExecutor(2) as threads:
        explore(traced_model(predict), max_calls=20, executor=threads, rng=SEED, **QUIET)


def test_the_step_method():
    with pointing_at("GPHMC("), traced_model(predict):
        GPHMC(max_calls=20, rng=SEED, **QUIET)


def test_the_step_method_inside_pm_sample():
    with pm.Model() as model:
        outputs = blackbox(predict, 3)(pm.Normal("x", shape=2))
        pm.Normal("y", outputs, observed=pm.Data("seen", np.zeros(3)))
        step = GPHMC(surrogate=handwritten(model, predict), **QUIET)
        pm.set_data({"seen": np.ones(3)})
        with pointing_at("pm.sample("):
            pm.sample(10, tune=4, step=step, chains=1, random_seed=SEED, **QUIET)


def test_another_sampler_on_a_blackbox_that_fails():
    with pm.Model():
        pm.Potential("loglik", blackbox(lambda x: 0.0 / int(x < 0.5))(pm.Normal("x")))
        with pointing_at("pm.sample("):
            pm.sample(30, tune=0, step=pm.Metropolis(), chains=1, random_seed=SEED, **QUIET)


def test_a_campaign(tmp_path):
    with pm.Model():
        outputs = blackbox(shape=3)(pm.Normal("x", shape=2))
        pm.Normal("y", outputs, 0.01, observed=[1, -1, -1])
        campaign = Campaign(store=tmp_path / "run.db", rng=SEED)

    def run():
        while not campaign.done:
            inputs = campaign.ask(40).drop(columns="run").values
            campaign.tell((inputs, predict(inputs)))

    with pointing_at("campaign."):
        run()


def test_draws_from_a_surrogate():
    surrogate = handwritten(traced_model(predict), wrong)
    with pointing_at("surrogate.sample("):
        surrogate.sample(100, audit=40, random_seed=SEED)


def test_a_prediction(linear):
    with pointing_at("predict("):
        linear.surrogate.predict(FAR[None])


def test_an_emulated_blackbox(linear):
    logp = linear.model.compile_logp()
    with pointing_at("logp("), linear.surrogate.emulated():
        logp({"x": FAR})


@pytest.mark.slow
@pytest.mark.usefixtures("compiled")
def test_through_scipy_and_compiled_code():
    with pm.Model():
        pm.Potential("loglik", blackbox(lambda x: 5 * float(x) / int(x < 2))(pm.Normal("x")))
        with pointing_at("find_MAP("):
            pm.find_MAP(method="Nelder-Mead", **QUIET)


def test_a_deprecation_on_one_of_our_lines_fails_the_tests():
    with pytest.raises(DeprecationWarning):
        warnings.warn_explicit(
            "old", DeprecationWarning, "x.py", 1, "pymc_gphmc.runs.store.database"
        )
