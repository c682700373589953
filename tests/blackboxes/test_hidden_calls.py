"""The calls that the sampler owns up to are all the calls there are."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from scipy.stats import norm

from pymc_gphmc import GPHMCWarning, blackbox
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.true_density import Batch
from tests.factorised import true_density_of
from tests.handwritten import handwritten
from tests.linear import DATA, linear_factorised, linear_model, predict, traced_model
from tests.slanted import fit, solver
from tests.support import SEED, Counter, Opaque, calls_made, gphmc, postprocess, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*calls failed")


@pytest.mark.slow
@pytest.mark.parametrize("fail", [None, lambda: 1 / 0], ids=["works", "fails at the start"])
def test_replayed_calls_cost_nothing_downstream(counter, tmp_path, fail):
    for _ in range(2):
        counter.reset()
        model = traced_model(counter.counting(solver(fail)))
        postprocess(model, fit(model, 20, store=tmp_path / "run.db")[1])
    assert len(counter) == 1  # The store's spot check.


def test_a_surrogate_goes_on_with_its_store_for_free(counter, tmp_path):
    store = tmp_path / "run.db"
    surrogate = handwritten(linear_factorised(counter.counting(predict)), predict, store=store)
    with ThreadPoolExecutor(2) as threads:
        step = gphmc(surrogate, store=store, executor=threads)
        trace = sample(step, 20)
    assert len(counter) == calls_made(step, trace)


def test_another_op_gets_one_warning_whose_remedy_works(counter):
    with pm.Model() as model, warnings.catch_warnings(record=True, action="always") as caught:
        x = pm.Normal("x", 0, 3, shape=2)
        predicted = pm.Deterministic("predicted", Opaque(predict, [3], counter=counter)(x))
        pm.Deterministic("total", predicted.sum())
        pm.Normal("y", predicted, 1, observed=DATA)
        step = gphmc(handwritten(model, predict))
        trace = sample(step, 20, tune=5, chains=1, var_names=["x"])
    [message] = [str(each.message) for each in caught if each.category is GPHMCWarning]
    assert all(word in message for word in ("predicted", "total", "blackbox", "var_names"))
    assert len(counter) == calls_made(step, trace)


@pytest.mark.slow
def test_the_simulator_is_never_called_where_the_prior_is_zero(counter, tmp_path):
    trespasses = Counter(tmp_path / "trespasses")
    trespass = trespasses.counting(lambda: np.nan)

    def guarded(x):
        return predict(x) if (x >= 0).all() and (x <= 2).all() and x.sum() < 2.1 else trespass()

    with pm.Model() as model:
        x = pm.Uniform("x", 0, 2, shape=2, default_transform=None)
        pm.Potential("constraint", pt.switch(x.sum() < 2.1, 0, -np.inf))
        predicted = pm.Deterministic("predicted", blackbox(counter.counting(guarded), 3)(x))
        pm.Normal("y", predicted, 1, observed=DATA)
    step, _trace = fit(model, 100)
    step.surrogate.sample(50, audit=30, random_seed=SEED)
    assert len(counter) > 200
    assert len(trespasses) == 0


def test_a_position_outside_the_prior_has_no_density_and_costs_no_call(counter):
    with linear_model(counter=counter) as model:
        pm.Potential("constraint", pt.switch(model["x"].sum() < 1, 0, -np.inf))
    exact = true_density_of(Factorisation(model).compile())
    outside, inside = exact(Batch(np.array([[1.0, 1.0], [0.0, 0.5]]), "sample"))
    assert (outside.logp, outside.run) == (-np.inf, None)
    assert inside.inputs.tolist() == [0.0, 0.5]
    assert len(counter) == 1


def in_a_map(solver, doses):
    return pt.vectorize(solver, signature="()->()")(doses)


def in_a_scan(solver, doses):
    return pytensor.scan(solver, doses, return_updates=False)


@pytest.mark.parametrize("mode", ["FAST_COMPILE", Mode("py", "fast_run")], ids=["quick", "full"])
@pytest.mark.parametrize("repeated", [in_a_map, in_a_scan])
def test_compiling_makes_no_call_for_constant_arguments(repeated, mode, counter):
    solver = blackbox(counter.counting(lambda dose: 2 * dose))
    with pm.Model() as model:
        control = repeated(solver, 2 * pt.arange(3.0))
        pm.Normal("y", solver(pm.Normal("x")) - control, observed=np.zeros(3))
    logp = model.compile_logp(mode=mode)
    Factorisation(model).compile()
    assert len(counter) == 0
    assert logp({"x": 0.0}) == pytest.approx(norm.logpdf([0, 0, 4, 8]).sum())
