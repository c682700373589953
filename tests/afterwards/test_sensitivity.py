import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import GPHMCWarning, blackbox, plots, report, sensitivity
from tests.handwritten import handwritten
from tests.linear import DESIGN, posterior
from tests.support import SEED, unaudited


def three(x):
    """Of standard normal inputs: a sum, a sum with an interaction, and a constant."""
    a, b, c = x.T
    return np.transpose([a + 2 * b, a + b * c, 1 + 0 * a])


def surrogate_of(prior, function=three):
    with pm.Model() as model:
        outputs = blackbox(lambda x: {"depth": function(x)}, {"depth": 3})(prior())["depth"]
        pm.Normal("y", outputs[0], 0.5, observed=0.0)
    return handwritten(model, three)


def test_a_linear_simulator_needs_no_more_calls(linear, figures):
    indices = sensitivity(linear.surrogate)
    shares = DESIGN**2 / np.sum(DESIGN**2, axis=1, keepdims=True)
    assert not len(linear.counter)
    for order in "first", "total":
        assert indices[order].dims == ("output", "input")
        assert np.allclose(indices[order], shares, atol=0.02)
    assert np.allclose(indices["r2"], 1, atol=1e-3)
    assert np.allclose(indices["contraction"], 1 - np.diag(posterior().cov) / 9, atol=0.02)
    assert np.allclose(plots.sensitivity(indices).flat[0].images[0].get_array().T, indices["total"])


def test_an_interaction_is_in_the_totals_alone(counter):
    surrogate = surrogate_of(lambda: pm.Normal("x", shape=3), counter.counting(three))
    counter.reset()
    with pytest.warns(GPHMCWarning, match=r"depth\[2\] are withheld. The output is the same"):
        indices = sensitivity(surrogate, max_calls=60, random_seed=SEED)
    assert len(counter) == report(unaudited(surrogate), surrogate).costs["sensitivity"].calls == 60
    assert indices["input"].values.tolist() == ["x[0]", "x[1]", "x[2]"]
    mixed = indices.sel(output="depth[1]")
    for order, true in ("first", [0.5, 0, 0]), ("total", [0.5, 0.5, 0.5]):
        assert np.allclose(mixed[order], true, atol=0.05)
        assert np.all((mixed[f"{order}_lower"] <= true) & (true <= mixed[f"{order}_upper"]))
    assert indices["total"].sel(output="depth[2]").isnull().all()
    assert abs(indices["contraction"].sel(parameter="x[2]")) < 0.15


def test_dependent_inputs_have_no_index_and_the_others_keep_theirs():
    covariance = [[1, 0, 0], [0, 1, 0.8], [0, 0.8, 1]]
    surrogate = surrogate_of(lambda: pm.MvNormal("x", np.zeros(3), covariance))
    with pytest.warns(GPHMCWarning) as caught:
        total = sensitivity(surrogate, max_calls=40)["total"].sel(output="depth[0]")
    assert any("x[1], x[2] are withheld. The input depends" in str(w.message) for w in caught)
    assert total.values == pytest.approx([0.2, np.nan, np.nan], abs=0.03, nan_ok=True)


def test_runs_in_the_posterior_alone_support_nothing():
    with pm.Model() as model:
        pm.Normal("y", blackbox(np.sinh, 2)(pm.Normal("x", shape=2)), 0.01, observed=[0.0, 0.0])
    with pytest.warns(GPHMCWarning, match="spread over the prior"):
        indices = sensitivity(handwritten(model, np.sinh))
    assert indices["total"].isnull().all()


def test_a_flat_prior_is_refused():
    with pytest.raises(ValueError, match="that of x cannot be drawn"):
        sensitivity(surrogate_of(lambda: pm.Normal("z", shape=3) + pm.Flat("x")))


def test_a_forecasts_new_data_leave_the_indices_alone_and_new_priors_are_refused():
    with pm.Model() as model:
        x = pm.Normal("x", 0, pm.Data("sd", 1.0), shape=2)
        total = blackbox(np.dot)(x, pm.Data("weights", [1.0, 2.0]))
        pm.Normal("y", total, observed=0.0)
        surrogate = handwritten(model, lambda x: x @ [1.0, 2.0])
        pm.set_data({"weights": [2.0, 1.0]})
        indices = sensitivity(surrogate, max_calls=20)
        assert np.allclose(indices["total"], [[0.2, 0.8]], atol=0.03)
        pm.set_data({"sd": 2.0})
        with pytest.raises(ValueError, match="other priors"):
            sensitivity(surrogate)
