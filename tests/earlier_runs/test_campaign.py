"""A simulator that Python never calls."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

from pymc_gphmc import (
    Campaign,
    EvaluationError,
    GPHMCWarning,
    Surrogate,
    blackbox,
    plots,
    read_store,
    report,
)
from pymc_gphmc.io import store
from tests.earlier_runs.decay import OUTPUTS, SEEN, answered, assert_right, decay, model_of, table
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


def by_keyword(order=1, shape=None):
    """Its arguments, among them data, and its results are declared in this `order`."""
    with pm.Model() as model:
        named = {
            "amount": pm.LogNormal("a", 2, 0.5),
            "hours": 2.0,
            "rate": pm.LogNormal("r", -0.5, 0.5),
            "cells": 64,
        }
        solver = blackbox(shape=dict([*(shape or {"early": 2, "late": ()}).items()][::order]))
        results = solver(**dict([*named.items()][::order]))
        pm.Normal("y", results["early"], 0.3, observed=SEEN[:2])
        pm.Normal("z", results["late"], 0.3, observed=SEEN[2])
    return model


def named_results(batch):
    columns = dict(zip(OUTPUTS, ["early[0]", "early[1]", "late"], strict=True))
    return answered(batch).rename(columns=columns).assign(seconds=612.5).iloc[:, ::-1]


def test_a_store_serves_the_same_names_in_another_order(tmp_path):
    path = tmp_path / "campaign.db"
    first = Campaign(by_keyword(), store=path)
    batch = first.ask(3)
    first.tell(named_results(batch[:1]))
    second = Campaign(by_keyword(order=-1), store=path)
    pd.testing.assert_frame_equal(second.pending, batch[1:].reset_index(drop=True))
    second.tell(named_results(second.pending))
    calls = read_store(path)
    amount, rate = calls["inputs"].sel(input=["amount", "rate"]).T.values
    assert amount.tolist() == batch["amount"].tolist()
    np.testing.assert_allclose(calls["outputs"].sel(output="late"), decay(amount, rate)[:, 2])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: by_keyword(shape={"early": 1, "late": ()}), r"shapes \(\(2,\), \(\)\), not"),
        (lambda: by_keyword(shape={"early": 2, "late": (), "peak": ()}), "results .*'peak'"),
        (lambda: model_of(lambda a, r: blackbox(shape=3)(dose=a, rate=r)), "inputs .*'dose'"),
    ],
)
def test_a_store_is_refused_for_other_names_or_shapes(model, message, tmp_path):
    campaign = Campaign(by_keyword(), store=(path := tmp_path / "campaign.db"))
    campaign.tell(named_results(campaign.ask(2)))
    before = path.read_bytes()
    with pytest.raises(EvaluationError, match=f"campaign.db belongs to another.*{message}"):
        Campaign(model(), store=path)
    assert path.read_bytes() == before


def test_the_first_tables_columns_are_kept_in_the_store(tmp_path):
    runs = table(4).set_axis(["amount", "rate", "early", "middle", "late"], axis=1)
    with pytest.raises(ValueError, match="oops"):
        reopened(tmp_path).tell(table(1).assign(rate="oops"))
    reopened(tmp_path).tell(runs[:2])
    reopened(tmp_path).tell(runs[2:].assign(seconds=9.5).iloc[:, ::-1])
    stored = read_store(tmp_path / "campaign.db")["outputs"].to_pandas()
    np.testing.assert_array_equal(stored[["early", "middle", "late"]], runs.iloc[:, 2:])


def test_round_numbers_are_not_taken_for_a_run_that_was_asked_for(tmp_path):
    campaign = reopened(tmp_path)
    own = answered(campaign.ask(1).round({"amount": 0, "rate": 1}))
    with pytest.raises(ValueError, match="too few digits"):
        campaign.tell(own.drop(columns="run"))
    campaign.tell(own.assign(run=np.nan))
    assert campaign.pending["run"].tolist() == [0]
    np.testing.assert_array_equal(read_store(tmp_path / "campaign.db")["inputs"], own.iloc[:, 1:3])


def verdicts(campaign):
    surrogate = campaign.surrogate()
    trace = surrogate.sample(50, random_seed=SEED)
    result = report(trace, surrogate)
    return {campaign.done, bool(trace.posterior.attrs["audit_passed"]), result.ok}, result


@pytest.mark.slow
@pytest.mark.usefixtures("figures")
def test_a_named_campaign_that_loses_a_job_passes_and_its_file_keeps_all(tmp_path):
    campaign = Campaign(by_keyword(), store=tmp_path / "campaign.db", rng=SEED)
    campaign.tell(named_results(campaign.ask(30)))
    results = named_results(campaign.ask(40))
    campaign.tell(results.assign(late=results["late"].mask(results.index == 20)))
    for _ in range(3):
        if not campaign.done:
            campaign.tell(named_results(campaign.ask(40)))
    agreed, result = verdicts(campaign)
    assert agreed == {True}
    assert (result.total.failures, result.facts["Failures"]) == (1, "1 x NaN")
    assert "early, late, in 2 inputs (amount, rate)" in result.facts["Emulated"]

    campaign.surrogate().save(tmp_path / "fit.npz")
    loaded = Surrogate.load(tmp_path / "fit.npz", by_keyword(order=-1))
    trace = loaded.sample(300, random_seed=SEED)
    assert trace.posterior.attrs["audit_verdict"] == campaign.surrogate().last_audit.verdict
    assert np.isfinite(loaded.log_evidence(random_seed=SEED)).all()
    mean, sd = loaded.predict(rate=0.5, amount=[9.0, 10.0])
    assert (mean["early"].shape, sd["late"].shape) == ((2, 2), (2,))
    np.testing.assert_allclose(mean["late"], decay([9.0, 10.0], 0.5)[:, 2], rtol=1e-2)
    assert [label.get_text() for label in plots.coverage(loaded).get_xticklabels()] == [*mean]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These draws are approximate")
def test_a_campaign_that_fails_over_part_of_its_posterior_is_not_done_and_says_why(tmp_path):
    campaign = Campaign(model_of(blackbox(shape=3)), store=tmp_path / "campaign.db", rng=SEED)
    for _ in range(4):
        results = answered(campaign.ask(60))
        results.loc[results["rate"] > 0.5, OUTPUTS] = np.nan
        campaign.tell(results)
    with pytest.warns(GPHMCWarning, match="not done.*failed near the posterior"):
        assert verdicts(campaign)[0] == {False}


def test_results_can_be_declared_anew_until_the_first_is_told(tmp_path):
    batch = reopened(tmp_path).ask(1)
    model = model_of(lambda *args: blackbox(shape={"level": 3, "peak": ()})(*args)["level"])
    results = answered(batch).rename(columns=lambda name: name.replace("y[", "level["))
    Campaign(model, store=tmp_path / "campaign.db").tell(results.assign(peak=9.5))
    assert read_store(tmp_path / "campaign.db")["outputs"].sel(output="peak") == 9.5
