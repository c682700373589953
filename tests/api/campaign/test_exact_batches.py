"""Exact draws from a campaign."""

import shutil

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_gphmc import GPHMC, Campaign, GPHMCWarning, blackbox, report
from pymc_gphmc.api.campaign import exact_batches
from tests.decay import OUTPUTS, answered, assert_right, model_of
from tests.mcmc.battery import mutate
from tests.support import LIMIT, SEED, standard_errors

pytestmark = pytest.mark.filterwarnings("ignore:Draw more")


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """The model and the store of a campaign that is done, and that awaits 1,200 exact runs."""
    model = model_of(blackbox(shape=3))
    campaign = Campaign(model, store=(path := tmp_path_factory.mktemp("done") / "done.db"))
    for _ in range(8):
        if not campaign.done:
            campaign.tell(answered(campaign.ask(40)))
    campaign.ask(1200, exact=True)
    return model, path


@pytest.fixture
def campaign(done, tmp_path):
    return Campaign(done[0], store=shutil.copy(done[1], tmp_path))


def test_the_draws_are_right_and_need_no_further_call(done, campaign):
    n_learnt = campaign.surrogate().n_calls
    results = answered(campaign.pending).sample(frac=1, random_state=0)
    campaign.tell(results[:700])
    campaign.tell(results[700:])
    trace = campaign.sample(random_seed=SEED)
    assert_right(trace)
    assert trace.posterior["predicted"].shape == (4, 300, 3)
    assert "approximate" not in trace.posterior.attrs
    assert set(trace.sample_stats.data_vars) == set(GPHMC.stats_dtypes_shapes) ^ {
        "warning",
        "round",
    }
    result = report(trace, campaign.surrogate())
    assert result.ok
    assert result.total.calls == n_learnt + 1200
    assert campaign.done
    assert campaign.progress.iloc[-1][["told", "verdict"]].tolist() == [1200, "exact"]
    with done[0]:
        pm.compute_log_likelihood(trace, progressbar=False)
        pm.sample_posterior_predictive(trace, progressbar=False)
    assert az.loo(trace, pointwise=True).pareto_k.shape == (3,)


def test_a_second_batch_lengthens_the_chains_even_after_more_learning(campaign):
    campaign.tell(answered(campaign.pending))
    first = campaign.sample(random_seed=SEED).posterior["rate"].values
    n_learnt = campaign.surrogate().n_calls
    campaign.tell(answered(campaign.ask(40)))
    assert campaign.surrogate().n_calls == n_learnt + 1240
    campaign.tell(answered(campaign.ask(400, exact=True)))
    trace = campaign.sample(random_seed=SEED)
    assert np.array_equal(trace.posterior["rate"][:, :300], first)
    assert trace.posterior.sizes["draw"] == 400
    assert report(trace, campaign.surrogate()).total.calls == n_learnt + 1640
    assert_right(trace)


def test_missing_runs_are_named_and_failed_ones_are_rejections(campaign):
    results = answered(campaign.pending)
    campaign.tell(results[2:])
    first, second = results["run"][:2]
    campaign.give_up(first)
    with pytest.raises(ValueError, match=f"bias the draws: {first}, {second}\\."):
        campaign.sample()
    campaign.tell(results[:2].assign(**dict.fromkeys(OUTPUTS, np.nan)))
    with pytest.warns(GPHMCWarning, match="2 of the chains' calls failed"):
        found = campaign.sample().sample_stats
    assert found["n_failures"].sum() == 2
    assert np.all(found["acceptance_rate"][0, :2] == 0)
    assert np.array_equal(found["failed_inputs"][0, :2], results[["amount", "rate"]][:2])


def test_wrong_outputs_in_a_tail_are_named(campaign):
    results = answered(campaign.pending)
    results.loc[results["rate"] > results["rate"].quantile(0.9), OUTPUTS] = 0.0
    campaign.tell(results)
    with pytest.warns(GPHMCWarning, match=r"outputs of \d+ exact runs disagree.*retry"):
        campaign.sample(random_seed=SEED)


def test_a_batch_that_is_given_up_whole_is_left_out(campaign):
    campaign.give_up()
    with pytest.raises(ValueError, match="results of 0 exact runs"):
        campaign.sample()
    campaign.tell(answered(campaign.ask(41, exact=True)))
    assert campaign.sample(chains=2).posterior["rate"].shape == (2, 20)


def test_a_model_that_allows_more_than_the_runs_cover_is_refused(tmp_path):
    def opened(least):
        with pm.Model():
            x = pm.Normal("x", shape=2)
            pm.Potential("bound", pt.switch(x[0] > least, 0, -np.inf))
            pm.Normal("y", blackbox(shape=2)(x), 1, observed=[0, 0])
            return Campaign(store=tmp_path / "campaign.db")

    campaign = opened(0)
    campaign.tell((campaign.ask(40).drop(columns="run").to_numpy(),) * 2)
    with pytest.warns(GPHMCWarning, match="not done"):
        inputs = campaign.ask(200, exact=True).drop(columns="run").to_numpy()
    assert len(inputs) == np.sum(inputs[:, 0] > 0) == 200
    campaign.tell((inputs, inputs))
    with pytest.raises(ValueError, match="other parameters or constraints"):
        opened(-1).sample()


@pytest.fixture(scope="module")
def misled(tmp_path_factory):
    """It learns of one simulator, and its exact runs are of another. No run reads `extra`."""
    with pm.Model():
        x, extra = pm.Normal("x", shape=2), pm.Bernoulli("extra", 0.5)
        pm.Normal("y", blackbox(shape=2)(x), 1, observed=[0, 0])
        pm.Normal("z", extra, 1, observed=1.5)
        campaign = Campaign(store=tmp_path_factory.mktemp("misled") / "campaign.db")
    campaign.tell((campaign.ask(40).drop(columns="run").to_numpy(),) * 2)
    with pytest.warns(GPHMCWarning, match="not done, so expect an acceptance rate"):
        inputs = campaign.ask(2000, exact=True).drop(columns="run").to_numpy()
    campaign.tell((inputs, inputs + 0.8))
    return campaign


def largest_error(trace):
    truth = {"x": -0.4, "extra": stats.logistic.cdf(1)}
    return max(np.abs(standard_errors(trace.posterior[k], mean)).max() for k, mean in truth.items())


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_the_draws_are_exact_on_a_wrong_surrogate_unless_swaps_go_untested(misled, monkeypatch):
    assert largest_error(misled.sample(random_seed=SEED)) < LIMIT
    mutate(monkeypatch, exact_batches._chains, "rng.random()", "0")
    assert largest_error(misled.sample(random_seed=SEED)) > LIMIT
