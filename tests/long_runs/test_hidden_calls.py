"""The calls that the sampler owns up to are all the calls there are, on the default backend."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_gphmc import GPHMC, GPHMCWarning, blackbox
from tests.linear import DATA, DESIGN
from tests.long_runs.problem import calibration, fit, positions, posix, solver
from tests.support import Counter, Opaque, calls_made

pytestmark = pytest.mark.filterwarnings("ignore:.*calls failed")


def postprocess(model, trace):
    with model:
        pm.compute_log_likelihood(trace, progressbar=False)
        pm.sample_posterior_predictive(trace, progressbar=False, random_seed=1)


@posix
@pytest.mark.filterwarnings("error:Numba will use object mode")
def test_a_closure_costs_no_call_downstream_however_the_chains_start(counter, caplog):
    draws = []
    for cores, mp_ctx in (1, None), (2, "fork"), (2, "spawn"):
        counter.reset()
        with pm.Model() as model:
            # The trace holds exp(log x), so that later arguments can differ by rounding.
            x = pm.LogNormal("x", 0, 1, shape=2)
            predict = blackbox(counter.counting(lambda x: DESIGN @ x), 3)
            pm.Normal("y", pm.Deterministic("predicted", predict(x / 3)), 1, observed=DATA)
        step, trace = fit(model, cores=cores, mp_ctx=mp_ctx)
        postprocess(model, trace)
        assert len(counter) == calls_made(step, trace)
        np.testing.assert_allclose(trace.posterior["predicted"], positions(trace) / 3 @ DESIGN.T)
        draws.append(positions(trace))
    assert "Could not pickle" not in caplog.text
    # PyMC computes that exponential itself, and a spawned process may round it another way.
    np.testing.assert_allclose(draws[1:], draws[:2], rtol=1e-14)


class TestUncompiled:
    @pytest.mark.parametrize("fail", [None, lambda: 1 / 0], ids=["works", "fails at the start"])
    def test_replayed_calls_cost_nothing_downstream(self, counter, tmp_path, fail):
        for _ in range(2):
            counter.reset()
            model = calibration(counter.counting(solver(fail)))
            postprocess(model, fit(model, store=tmp_path / "run.db")[1])
        assert len(counter) == 1  # The store's spot check.

    def test_a_surrogate_goes_on_with_its_store_for_free(self, counter, tmp_path):
        store, model = tmp_path / "run.db", calibration(counter.counting(solver()))
        surrogate = GPHMC(model=model, max_calls=20, store=store, progressbar=False).surrogate
        with ThreadPoolExecutor(2) as threads:
            step, trace = fit(
                model, max_calls=None, surrogate=surrogate, store=store, executor=threads
            )
        assert len(counter) == calls_made(step, trace)

    def test_another_op_gets_one_warning_whose_remedy_works(self, counter):
        with pm.Model(), warnings.catch_warnings(record=True, action="always") as caught:
            x = pm.Normal("x", 0, 3, shape=2)
            predicted = pm.Deterministic("predicted", Opaque(solver(), [3], counter=counter)(x))
            pm.Deterministic("total", predicted.sum())
            pm.Normal("y", predicted, 1, observed=DATA)
            step = GPHMC(max_calls=30, progressbar=False)
            trace = pm.sample(20, tune=5, step=step, chains=1, var_names=["x"], progressbar=False)
        [message] = [str(each.message) for each in caught if each.category is GPHMCWarning]
        assert all(word in message for word in ("predicted", "total", "blackbox", "var_names"))
        assert len(counter) == calls_made(step, trace)

    def test_the_simulator_is_never_called_where_the_prior_is_zero(self, counter, tmp_path):
        trespasses = Counter(tmp_path / "trespasses")
        trespass = trespasses.counting(lambda: np.nan)

        def guarded(x):
            return DESIGN @ x if (x >= 0).all() and (x <= 2).all() and x.sum() < 2.1 else trespass()

        with pm.Model() as model:
            x = pm.Uniform("x", 0, 2, shape=2, default_transform=None)
            pm.Potential("constraint", pt.switch(x.sum() < 2.1, 0, -np.inf))
            predicted = pm.Deterministic("predicted", blackbox(counter.counting(guarded), 3)(x))
            pm.Normal("y", predicted, 1, observed=DATA)
        step, _trace = fit(model, 100)
        step.surrogate.sample(50, audit=30, random_seed=1)
        assert len(counter) > 200
        assert len(trespasses) == 0
