"""A simulator that Python never calls."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

from pymc_gphmc import Campaign, EvaluationError, blackbox, read_store, report
from pymc_gphmc.io import store
from tests.earlier_runs.decay import OUTPUTS, answered, assert_right, model_of, table
from tests.support import SEED


def reopened(folder):
    return Campaign(model_of(blackbox(shape=3)), store=folder / "campaign.db")


@pytest.mark.slow
def test_a_campaign_ends_in_an_audited_surrogate(tmp_path):
    for _ in range(5):
        if (campaign := reopened(tmp_path)).done:
            break
        results = answered(campaign.ask(30)).sample(frac=1, random_state=0)
        results.to_csv(tmp_path / "results.csv", index=False, float_format="%.6g")
        campaign.tell(tmp_path / "results.csv")
    assert campaign.done
    surrogate = campaign.surrogate()
    trace = surrogate.sample(300, random_seed=SEED)
    assert_right(trace)
    assert trace.posterior.attrs["audit_calls"] == 30
    assert report(trace, surrogate).ok
    with pytest.raises(EvaluationError, match="no function"):
        surrogate.sample(10, audit=10)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_mode_is_asked_about_before_any_run_lies_in_it(tmp_path, seed):
    with pm.Model() as model:
        x = pm.Normal("x", [0.6, 0], 1.5)
        pm.Normal("y", blackbox(shape=2)(x), [0.2, 0.1], observed=[4, 0])
    campaign = Campaign(model, store=tmp_path / "campaign.db", rng=seed)
    inputs = campaign.ask(40).drop(columns="run").to_numpy()
    campaign.tell((inputs, np.c_[inputs[:, 0] ** 2, inputs[:, 1] - inputs[:, 0] / 2]))
    is_negative = campaign.ask(400)["x[0]"] < 0
    assert min(is_negative.mean(), 1 - is_negative.mean()) > 0.18  # The lighter has 0.26.


def test_results_come_in_parts_twice_and_in_any_form(tmp_path):
    campaign = reopened(tmp_path)
    first, second = answered(campaign.ask(3)), answered(campaign.ask(2))
    assert list(first.columns[:3]) == ["run", "amount", "rate"]
    assert not set(first["amount"]) & set(second["amount"])
    campaign.tell(first.loc[[2], ["run", *OUTPUTS]])
    campaign.tell((first.iloc[1:, 1:3].round(4).to_numpy(), first.loc[1:, OUTPUTS].round(3)))
    campaign.tell(second[:1].assign(**dict.fromkeys(OUTPUTS, np.nan)))
    assert reopened(tmp_path).pending["run"].tolist() == [0, 4]
    campaign.give_up(0)
    campaign.tell(table(2))
    assert campaign.pending["run"].tolist() == [4]
    assert read_store(tmp_path / "campaign.db")["failure"].values.tolist() == [
        "",
        "",
        "NaN",
        "",
        "",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y[0]": 1.234}, "told before"),
        ({"run": 9}, "never asked"),
        ({"rate": 77.7}, "other inputs"),
        ({"y[1]": "oops"}, "oops"),
    ],
)
def test_a_bad_table_changes_nothing(change, message, tmp_path):
    campaign = reopened(tmp_path)
    results = answered(campaign.ask(3))
    campaign.tell(results[:1])
    with pytest.raises(ValueError, match=message):
        campaign.tell(pd.concat([results[1:], results[:1].assign(**change)]))
    assert campaign.pending["run"].tolist() == [1, 2]


def test_an_interrupted_tell_keeps_all_earlier_results_and_none_of_its_own(tmp_path, monkeypatch):
    def dying(*arguments):
        insert(*arguments)
        raise KeyboardInterrupt

    campaign, insert = reopened(tmp_path), store._insert
    results = answered(campaign.ask(3))
    campaign.tell(results[:1])
    monkeypatch.setattr(store, "_insert", dying)
    with pytest.raises(KeyboardInterrupt):
        campaign.tell(results)
    assert reopened(tmp_path).pending["run"].tolist() == [1, 2]
