"""The reference step methods are exact, and own up to every call."""

import numpy as np
import pytest

from pymc_gphmc import HMC, MetropolisHastings
from tests.linear import DATA, DESIGN, assert_right, linear_model
from tests.marks import slow
from tests.support import calls_made, sample


@pytest.mark.slow
def test_metropolis_adapts_to_a_narrow_posterior_at_one_call_a_draw(counter):
    with linear_model(counter=counter, noise=0.01, data=DATA / 10):
        step = MetropolisHastings()
        trace = sample(step, 1000, tune=600)
    assert_right(trace, noise=0.01, data=DATA / 10)
    assert len(counter) == calls_made(step, trace) == 2 * (1600 + 1)
    assert 0.15 < trace.sample_stats["acceptance_rate"].mean() < 0.55


@pytest.mark.parametrize("metric", [*slow("unit", "diagonal"), "dense"])
def test_hmc_adapts_and_then_holds_still(counter, metric):
    with linear_model(counter=counter, jacobian=lambda x: DESIGN):
        step = HMC(metric=metric)
        trace = sample(step, 200, tune=150)
    assert_right(trace)
    assert len(counter) == calls_made(step, trace)
    assert not np.ptp(trace.sample_stats["step_size"].values, axis=1).any()
    assert 0.6 < trace.sample_stats["acceptance_rate"].mean() < 0.99


def test_hmc_keeps_a_fixed_step_size_and_number_of_steps(counter):
    with linear_model(counter=counter, jacobian=lambda x: DESIGN):
        trace = sample(HMC(step_size=0.2, n_steps=4, metric="unit"), 150)
    assert_right(trace)
    assert (trace.sample_stats["step_size"] == 0.2).all()
    assert len(counter) == 2 * (160 * 4 + 1)


def test_hmc_refuses_a_model_with_no_gradient():
    with linear_model(), pytest.raises(ValueError, match="needs a gradient"):
        HMC()


@pytest.mark.parametrize("options", [{"metric": "full"}, {"step_size": 0}, {"n_steps": 0}], ids=str)
def test_a_bad_option_is_named(options):
    with linear_model(), pytest.raises(ValueError, match=next(iter(options))):
        HMC(**options)
