"""Bad input is refused early, with its cause."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import GPHMC, blackbox
from pymc_gphmc.state.loop_state import SearchStatus
from pymc_gphmc.state.validation import Validation
from tests.linear import linear_model
from tests.support import Opaque


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_calls": 5}, ValueError, "too small.*at least 10"),
        ({"max_calls": 20.5}, ValueError, "max_calls"),
        ({"starts": 0}, ValueError, "starts"),
        ({"starts": 10**9}, ValueError, "starts.*limit"),
        ({"workers": 4000}, ValueError, "workers.*limit is 1,024"),
        ({"initvals": [0.1, 0.2]}, TypeError, "initvals"),
        ({"emulate": "x"}, ValueError, "not a Deterministic"),
        ({"emulate": "y"}, ValueError, "not a Deterministic"),
        ({"emulate": "nothing"}, ValueError, "not in the model"),
        ({"surrogate": "run.npz"}, TypeError, r"Surrogate\.load"),
        ({"vars": ["x"]}, TypeError, "variables of the model"),
        ({"store": True}, TypeError, "path"),
        ({"budget": 100}, TypeError, "budget"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_bad_option_costs_no_call(counter, options, error, message):
    with linear_model(counter=counter), pytest.raises(error, match=message):
        GPHMC(**options)
    assert len(counter) == 0


def test_discrete_vars():
    with linear_model(), pytest.raises(ValueError, match=r"discrete k.*out of `vars`"):
        GPHMC([pm.Poisson("k", 3)])


@pytest.mark.parametrize(("n_inputs", "n_cheap", "limit"), [(1001, 1, 1000), (2, 1199, 1200)])
def test_a_model_past_the_limits(counter, n_inputs, n_cheap, limit):
    with pm.Model():
        pm.Potential("loglik", Opaque(np.sum, counter=counter)(pm.Normal("x", shape=n_inputs)))
        pm.Normal("cheap", shape=n_cheap)
        with pytest.raises(ValueError, match=f"limit is {limit}.*NUTS"):
            GPHMC()
    assert len(counter) == 0


@pytest.mark.parametrize(("n_inputs", "most_calls"), [(1001, 8), (5001, 0)])
def test_only_a_population_may_be_larger(counter, n_inputs, most_calls):
    with pm.Model():
        outputs = Opaque(lambda x: x[:2] + x.sum(), [2], counter=counter)
        pm.Normal("y", outputs(pm.Normal("x", shape=n_inputs)), observed=[0, 0])
        with pytest.raises(ValueError, match="limit is 1000, or 5000 for a population"):
            GPHMC(progressbar=False)
    assert len(counter) <= most_calls


def test_too_many_outputs():
    with pm.Model():
        pm.Potential("loglik", blackbox(pytest.fail, shape=(2000, 2000))(pm.Normal("x")).sum())
        with pytest.raises(ValueError, match="4,000,000 outputs"):
            GPHMC()


def test_no_finite_start(counter):
    with pm.Model():
        rate = Opaque(np.exp, counter=counter)(pm.Normal("x"))
        pm.Exponential("y", rate, observed=-1.0)
        with pytest.raises(ValueError, match=r"No finite start.*Check the data.*initvals"):
            GPHMC(progressbar=False)
    assert len(counter) <= 20


@pytest.mark.parametrize(("shortfall", "is_refused"), [(500.0, True), (np.inf, False)])
def test_a_model_on_which_tempering_is_lost_is_refused(linear, monkeypatch, shortfall, is_refused):
    """A batch of failures, or of estimates that are zero, says nothing against the surrogate."""
    last = Validation(0, np.zeros(8), np.full(8, -shortfall), np.ones(8, bool))
    surrogate = linear.surrogate
    surrogate.exploration = replace(
        surrogate.exploration, validations=[last], search_status=SearchStatus(0, False, False)
    )
    monkeypatch.setattr("pymc_gphmc.api.steps.gphmc.explore", lambda *_, **__: surrogate)
    refusal = pytest.raises(ValueError, match=r"No surrogate.*NUTS.*surrogate=explore")
    with refusal if is_refused else nullcontext():
        GPHMC(model=linear.model)
    assert GPHMC(model=linear.model, surrogate=surrogate).surrogate.error == np.inf
