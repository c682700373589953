"""A changed study starts from the old trace."""

import shutil

import numpy as np
import pymc as pm
import pytest
import xarray as xr

from pymc_gphmc import GPHMC, Campaign, blackbox, explore
from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.search.screening import N_SCREENED
from pymc_gphmc.state.prior import Prior
from tests.linear import assert_right_draws, posterior, predict, traced_model
from tests.support import SEED, free_draws


def trace_of(**draws):
    arrays = {name: np.asarray(each)[None] for name, each in draws.items()}
    return xr.Dataset({k: (("chain", "draw", f"{k}_dim")[: v.ndim], v) for k, v in arrays.items()})


OLD = trace_of(x=posterior().rvs(200, random_state=0))


@pytest.mark.parametrize("offset", [0, 6], ids=["near", "misleading"])
def test_a_trace_leaves_the_search_as_wide_and_the_posterior_right(offset):
    surrogate = explore(traced_model(), initvals=OLD + offset, rng=SEED, progressbar=False)
    assert surrogate.n_calls > N_SCREENED
    assert_right_draws(free_draws(surrogate))


def test_a_mode_that_the_trace_lacks_is_found():
    with pm.Model():
        pm.Normal("y", blackbox(np.square)(pm.Normal("x", 0, 2)), 0.2, observed=4.0)
        old = trace_of(x=np.linspace(1.9, 2.1))
        step = GPHMC(initvals=old, rng=SEED, progressbar=False)
    assert step.surrogate.exploration.q.shares == pytest.approx([0.5, 0.5], abs=0.1)


def test_variables_go_by_name_and_the_prior_fills_in_the_rest():
    with pm.Model() as model:
        values = pm.LogNormal("kept"), pm.Normal("freed", 50), pm.Uniform("narrowed", 0, 1)
        pm.Normal("y", blackbox(np.sum)(pm.math.stack(values)), observed=0.0)
    old = trace_of(narrowed=[2.0, 3.0], fixed=[0.0, 1.0], kept=np.exp([7.0, 7.0]))
    factorisation = Factorisation(model).compile()
    hints = Prior.of(factorisation, np.random.default_rng(0), old).hints
    assert np.allclose(hints[:, 0], 7)
    assert np.allclose(hints[:, 1], 50, atol=5)
    assert np.isfinite(hints[:, 2]).all()
    with pytest.raises(ValueError, match="They go by name and shape"):
        Prior.of(factorisation, np.random.default_rng(0), OLD)


def test_a_campaign_asks_for_draws_of_the_trace(tmp_path):
    asked = Campaign(traced_model(), store=tmp_path / "run.db", initvals=OLD).ask(30)
    assert np.isin(asked["x[0]"], OLD["x"]).sum() == 6


def longer(name):
    def simulate(x):
        return np.tile(predict(x), 2)

    simulate.__name__ = simulate.__qualname__ = name
    with pm.Model() as model:
        pm.Normal("y", blackbox(simulate, 6)(pm.Normal("x", 0, 3, shape=2)), observed=np.zeros(6))
    return model


def test_a_store_of_another_simulator_points_to_the_trace(tmp_path):
    campaign = Campaign(traced_model(), store=tmp_path / "old.db")
    inputs = campaign.ask(5).drop(columns="run").values
    campaign.tell((inputs, predict(inputs)))
    for opened in explore, Campaign:
        with pytest.raises(StoreError, match="initvals=trace"):
            opened(longer("predict"), store=shutil.copy(tmp_path / "old.db", tmp_path / "copy.db"))


def test_a_surrogate_of_other_results_points_to_the_trace(linear):
    with pytest.raises(ValueError, match=r"not of the shapes.*initvals=trace"):
        GPHMC(model=longer("counted"), surrogate=linear.surrogate)
