"""What a campaign says of itself is true, and can be acted on."""

import warnings

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import Campaign, GPHMCWarning, blackbox, report
from tests.decay import OUTPUTS, answered, model_of
from tests.support import LIMIT, SEED, standard_errors


@pytest.fixture
def campaign(tmp_path):
    return Campaign(model_of(blackbox(shape=3)), store=tmp_path / "campaign.db", rng=SEED)


def finish(campaign, answer=answered, n=40):
    for _ in range(20):
        campaign.tell(answer(campaign.ask(n)))
        if campaign.done:
            return campaign
    pytest.fail(repr(campaign))


@pytest.mark.slow
def test_small_batches_are_pooled_for_the_audit_and_the_advice_is_a_campaigns(campaign):
    surrogate = finish(campaign, n=12).surrogate()
    trace = surrogate.sample(200, random_seed=SEED)
    assert trace.posterior.attrs["audit_calls"] >= 25
    advice = " ".join(report(trace, surrogate).advice)
    assert "ask(n, exact=True)" in advice
    assert not any(words in advice for words in ("GPHMC(", "starts=", "refine", "workers="))


def test_two_runs_that_swapped_their_outputs_are_named(campaign):
    results = answered(finish(campaign).ask(60))
    asked = campaign._rounds.asked()
    is_plain = asked.batches[-1].roles == -5
    low, high = results["amount"][is_plain].agg(["idxmin", "idxmax"])
    results.loc[[low, high], OUTPUTS] = results.loc[[high, low], OUTPUTS].to_numpy()
    campaign.tell(results)
    numbers = sorted(results["run"][[low, high]])
    with pytest.warns(GPHMCWarning, match=rf"disagree.*retry\(\[{numbers[0]}, {numbers[1]}\]\)"):
        assert not campaign.done


@pytest.mark.slow
def test_a_campaign_whose_error_does_not_fall_says_that_it_has_stalled(campaign):
    rng = np.random.default_rng(SEED)
    with warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(30):
            results = answered(campaign.ask(40))
            results[OUTPUTS] += rng.normal(0, 0.3, (40, 3))
            campaign.tell(results)
            if campaign.done or any("stalled" in str(each.message) for each in said):
                break
    assert campaign.progress["verdict"].iloc[-1] == "stalled"


@pytest.mark.slow
def test_an_exact_batch_that_lacks_a_new_mode_is_left_out(tmp_path):
    def done(centre, width):
        with pm.Model():
            pm.Normal(
                "y", blackbox(shape={"z": ()})(pm.Normal("x", centre, width))["z"], 0.1, observed=1
            )
            return finish(Campaign(store=tmp_path / "campaign.db"), answer)

    def answer(table):
        return table.assign(z=table["x"].abs())

    old = done(1, 0.3)
    for _ in range(3):
        old.tell(answer(old.ask(100, exact=True)))
    new = done(0.5, 1)
    with pytest.raises(ValueError, match="do not reach all of the posterior"):
        new.sample()
    new.tell(answer(new.ask(800, exact=True)))
    with pytest.warns(GPHMCWarning, match="are left out"):
        trace = new.sample(random_seed=SEED)
    assert trace.posterior["x"].size == 800
    assert abs(standard_errors(trace.posterior["x"] < 0, 1 / (1 + np.exp(1 / 1.01)))) < LIMIT
