"""A campaign on a field answers at any time with its members' real runs."""

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import Campaign, GPHMCWarning, blackbox, forecast, report, sensitivity
from tests.benchmarks.problems.sheet import Sheet
from tests.support import SEED

FIELD = Sheet(70)


def members(campaign):
    with pytest.warns(GPHMCWarning, match="approximate.*members.*squared standardised residuals"):
        return campaign.sample(chains=1, random_seed=SEED)


def test_a_member_whose_job_fails_or_is_lost_stays_where_it_was(tmp_path):
    campaign = Campaign(FIELD.model(), store=tmp_path / "field.db", rng=SEED)
    FIELD.step(campaign, 40)
    before = members(campaign).posterior["x"].values.reshape(-1, FIELD.size)
    inputs = campaign.ask(40).drop(columns="run").to_numpy()
    outputs = FIELD.simulate(inputs)
    outputs[10:20] = np.nan
    campaign.tell((inputs[10:], outputs[10:]))
    trace = members(campaign)
    x = trace.posterior["x"].values
    assert np.allclose(trace.posterior["outputs"], FIELD.simulate(x))
    assert np.isin(inputs[20:, 0], x).all()
    assert not np.isin(inputs[:20, 0], x).any()
    assert 14 <= np.isin(before[:, 0], x).sum() <= 20  # The first round had four probes.


@pytest.fixture(scope="module")
def arrived(tmp_path_factory):
    campaign = Campaign(model := FIELD.model(), store=tmp_path_factory.mktemp("f") / "f.db")
    for _ in range(6):
        FIELD.step(campaign, 100)
    return model, campaign, members(campaign)


@pytest.mark.slow
def test_members_soon_fit_the_data_but_are_not_ok(arrived):
    _, campaign, trace = arrived
    truth = FIELD.exact_draws(1000, np.random.default_rng(SEED))
    misfit = np.median(FIELD.misfit(trace.posterior["x"].values))
    assert misfit < 1.6 * np.median(FIELD.misfit(truth))
    assert trace.posterior.attrs["members_misfit"] == pytest.approx(misfit, rel=0.15)
    result = report(trace, campaign.surrogate())
    assert not result.ok
    assert result.facts["Fit to the data"] == "not yet judged"


@pytest.mark.slow
def test_a_field_is_one_group_and_has_a_contraction_for_each_cell(arrived):
    _, campaign, trace = arrived
    trace = trace.copy()
    trace.posterior["x"].values[:] = np.random.default_rng(SEED).normal(0, 1e-3, (1, 100, 70))
    result = sensitivity(campaign.surrogate(), trace=trace)
    assert result["input"].values.tolist() == ["x"]
    assert result["contraction"].min() > 0.99


def test_a_field_is_forecast_by_real_runs_at_a_fair_sample_of_the_draws(counter):
    """Half of the trace is one point, as if a chain had stuck there."""
    with pm.Model() as model:
        x = pm.Normal("x", shape=70)
        trace = pm.sample_prior_predictive(400, random_seed=SEED)
        pm.Deterministic("total", blackbox(counter.counting(np.sum), ())(x))
    trace["posterior"] = trace.prior
    values = trace.posterior["x"].values[0]
    values[200:] = 1.0
    with pytest.warns(GPHMCWarning, match="too many to emulate.*real runs"):
        result = forecast(trace, model, max_calls=50).predictions
    assert len(counter) == result.attrs["n_runs"] == 50
    assert np.allclose(result["total"][0], values[result["source_draw"]].sum(axis=1))
    assert 0.3 < np.mean(result["total"].values == 70) < 0.7
    asked = forecast(trace, model, max_calls=50, ask=True)
    told = asked.assign(y=asked.drop(columns="run").sum(axis=1))
    with pytest.warns(GPHMCWarning, match="too many to emulate"):
        assert np.allclose(forecast(trace, model, runs=told).predictions["total"], result["total"])
    spoiled = {"are missing": told[told["y"] < 8], "other conditions": told.eval("run = run + 1")}
    for words, table in spoiled.items():
        with pytest.warns(GPHMCWarning) as said:
            forecast(trace, model, runs=table)
        assert words in str(said[0].message)
