"""A campaign whose surrogate stays poor gives each member a chain."""

import shutil
import warnings

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, stats

from pymc_gphmc import Campaign, GPHMCWarning, blackbox, report
from pymc_gphmc.api.campaign.chains import Chains
from pymc_gphmc.api.campaign.status import CampaignStatus
from tests.mcmc.battery import mutate
from tests.support import LIMIT, SEED

SIZE, NOISE, WIDTH = 4, 0.5, 257


def rippled(x):
    return x + 0.35 * np.sin(9 * x)


def model_of():
    with pm.Model() as model:
        outputs = pm.Deterministic("z", blackbox(rippled, SIZE)(pm.Normal("x", shape=SIZE)))
        pm.Normal("y", outputs, NOISE, observed=pm.Data("data", np.full(SIZE, 0.5)))
    return model


def step(campaign, is_lost=lambda inputs: np.zeros(len(inputs), bool), answer=rippled, **options):
    inputs = campaign.ask(options.pop("n", WIDTH), **options).drop(columns="run").to_numpy()
    inputs = inputs[~is_lost(inputs)]
    campaign.tell((inputs, answer(inputs)))


def finished(campaign, **options):
    for _ in range(150):
        step(campaign, **options)
        with warnings.catch_warnings(action="ignore"):
            if campaign.done:
                return campaign.sample()
    pytest.fail(repr(campaign))


def largest_error(draws):
    """Of the first two moments, pooled over the inputs, by the spread of the superchains."""
    x = np.linspace(-6, 6, 4001)
    density = stats.norm.pdf(x) * stats.norm.pdf(0.5, rippled(x), NOISE)
    mass, *moments = (integrate.simpson(density * x**k, x) for k in range(3))
    draws = np.reshape(draws, (16, -1))
    means = np.array([draws.mean(axis=1), (draws**2).mean(axis=1)])
    return np.abs((means.mean(axis=1) - np.divide(moments, mass)) / stats.sem(means, 1)).max()


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """The model and the store of a campaign that was made to stall early, after its first steps."""
    campaign = Campaign(model := model_of(), store=(path := tmp_path_factory.mktemp("c") / "c.db"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CampaignStatus, "verdict", property(stalling_early))
        while campaign.progress["verdict"].tolist()[-1:] != ["sampling"]:
            step(campaign, n=100)
        step(campaign)
    return model, path


def stalling_early(status):
    is_ready = status.state.validations and status.state.search_status.is_complete
    return "sampling" if is_ready else "learning"


@pytest.fixture
def campaign(begun, tmp_path):
    return Campaign(begun[0], store=shutil.copy(begun[1], tmp_path), rng=SEED)


def test_the_members_are_approximate_until_they_converge_and_then_exact(begun, campaign):
    with pytest.warns(GPHMCWarning, match="approximate.*sum of squared standardised residuals"):
        early = campaign.sample()
    assert early.posterior.attrs["approximate"]
    assert not report(early, campaign.surrogate()).ok
    trace = finished(campaign)
    assert largest_error(trace.posterior["x"].values) < LIMIT
    assert np.array_equal(trace.posterior["z"], rippled(trace.posterior["x"]))
    assert not trace.posterior.attrs["approximate"]
    misfits = np.sum((trace.posterior["z"].values - 0.5) ** 2, axis=-1) / NOISE**2
    assert trace.posterior.attrs["members_misfit"] == pytest.approx(np.median(misfits), rel=0.25)
    result = report(trace, campaign.surrogate())
    progress = campaign.progress
    assert result.ok
    assert result.total.calls == progress["told"].sum()
    assert progress["verdict"].tolist()[-2:] == ["sampling", "done"]
    assert progress["rounds_left"].iloc[-1] == 0
    reopened = Campaign(begun[0], store=campaign._store.path).sample()
    assert np.array_equal(reopened.posterior["x"], trace.posterior["x"])


def test_nothing_adapts_in_the_kept_rounds_and_the_rest_are_forecast(campaign, monkeypatch):
    for module in "diagnostics.nested", "api.campaign.chain_status":
        monkeypatch.setattr(f"pymc_gphmc.{module}.ENOUGH_ESS", 20_000)
    for _ in range(22):
        step(campaign)
    status = campaign._rounds.status()
    numbers = [m.numbers[i] for m in status.chains.members for i in status.kept if m.numbers[i] > 0]
    plans = [status.asked.batches[index].chains for index in set(status.asked.rounds[numbers])]
    assert 100 < status.rounds_left < 2000
    assert f"About {status.rounds_left} more rounds" in repr(campaign)
    assert len(plans) > 1
    assert len({(plan["reach"], plan["key"]) for plan in plans}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("skips", [False, True])
def test_jobs_that_get_lost_on_one_side_bias_no_chain_unless_they_are_skipped(
    campaign, monkeypatch, skips
):
    rng = np.random.default_rng(SEED)
    if skips:
        stay = "member.draws += member.draws[-1:]; member.numbers += member.numbers[-1:]"
        mutate(monkeypatch, Chains._advance, "member.awaited = number", stay)
    for _ in range(90):
        step(campaign, lambda inputs: rng.random(len(inputs)) < 0.6 * (inputs.mean(axis=1) > 0.4))
        campaign.give_up()
    status = campaign._rounds.status()
    assert (largest_error(status.draws(status.kept).positions) > LIMIT) == skips


def test_a_late_result_does_not_undo_the_steps_that_followed_its_stand_in(campaign):
    late = campaign.ask(WIDTH).drop(columns="run").to_numpy()
    campaign.give_up()
    for _ in range(3):
        step(campaign)
    before = campaign._rounds.status().chains.members
    campaign.tell((late, rippled(late)))
    after = campaign._rounds.status().chains.members
    assert [each.place for each in after] == [each.place for each in before]


def test_a_run_that_never_comes_back_is_asked_for_again_and_then_named(campaign):
    lost = campaign.ask(WIDTH).drop(columns="run").to_numpy()[1:]
    campaign.tell((lost[1:], rippled(lost[1:])))
    for _ in range(17):
        step(campaign, lambda inputs: np.isclose(inputs, lost[0]).all(axis=1))
    with pytest.warns(GPHMCWarning, match="No result has come back.*bias"):
        assert not campaign.done


@pytest.mark.slow
@pytest.mark.parametrize("is_random", [True, False])
def test_a_crash_counts_only_if_it_comes_again(campaign, is_random):
    rng = np.random.default_rng(SEED)

    def crashing(x):
        has_crashed = rng.random(len(x)) < 0.01 if is_random else x[:, 0] > 1.4
        return np.where(has_crashed[:, None], np.nan, rippled(x))

    while campaign.progress["verdict"].iloc[-1] == "sampling":
        step(campaign, answer=crashing)
    assert campaign.progress["verdict"].iloc[-1] == ("done" if is_random else "blocked")


def test_a_noisy_simulator_is_found_by_the_repeated_runs(campaign):
    rng = np.random.default_rng(SEED)
    for _ in range(12):
        step(campaign, answer=lambda x: rippled(x) + rng.normal(0, 0.5, x.shape))
    with pytest.warns(GPHMCWarning, match="neither noisy nor rough"):
        assert not campaign.done


def test_the_chains_end_if_the_data_change_and_go_on_if_they_change_back(campaign):
    campaign = Campaign(model := model_of(), store=campaign._store.path)
    for data, has_chains in (1.5, False), (0.5, True):
        pm.set_data({"data": np.full(SIZE, data)}, model)
        with pytest.warns(GPHMCWarning, match="has changed the model"):
            assert (campaign.progress["verdict"].iloc[-1] == "sampling") == has_chains


@pytest.mark.slow
def test_run_goes_on_to_the_draws_that_are_wanted(campaign):
    trace = campaign.run(batch=WIDTH, exact=8000, progressbar=False).sample()
    assert trace.posterior["x"][..., 0].size >= 8000
    assert report(trace, campaign.surrogate()).ok
    assert largest_error(trace.posterior["x"].values) < LIMIT


@pytest.mark.slow
def test_two_modes_and_integers_that_are_read_or_not_get_their_shares(tmp_path, monkeypatch):
    def simulator(inputs):
        x, shift = inputs.T
        return rippled(np.abs(x) + 0.5 * shift)[..., None]

    with pm.Model():
        x, shift = pm.Normal("x", 0.3, 1.5), pm.Bernoulli("shift", 0.4)
        bias = pm.Bernoulli("bias", 0.3)
        pm.Normal("y", blackbox(shape=1)(pm.math.stack([x, shift])) + bias, 0.3, observed=[2.5])
        campaign = Campaign(store=tmp_path / "mixed.db", rng=SEED)
    with monkeypatch.context() as patch:
        patch.setattr(CampaignStatus, "verdict", property(stalling_early))
        while "r_hat" not in campaign.progress:
            step(campaign, answer=simulator, n=513)
    draws = finished(campaign, answer=simulator, n=513).posterior
    x, shift, bias = np.meshgrid(np.linspace(-7, 7, 4001), [0, 1], [0, 1], indexing="ij")
    mean = rippled(np.abs(x) + 0.5 * shift) + bias
    weights = stats.norm.pdf(x, 0.3, 1.5) * stats.norm.pdf(2.5, mean, 0.3)
    weights *= stats.bernoulli.pmf(shift, 0.4) * stats.bernoulli.pmf(bias, 0.3)
    for name, values in {"x": x, "shift": shift, "bias": bias}.items():
        shares = (draws[name].values > 0).reshape(16, -1).mean(axis=1)
        assert abs(shares.mean() - np.average(values > 0, weights=weights)) < LIMIT * stats.sem(
            shares
        )
