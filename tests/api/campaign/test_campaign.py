"""A simulator that Python never calls."""

from concurrent.futures import ThreadPoolExecutor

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
from pymc_gphmc.runs.store import store
from tests.decay import OUTPUTS, SEEN, answered, assert_right, decay, model_of, table
from tests.support import SEED, assert_moments


def reopened(folder):
    return Campaign(model_of(blackbox(shape=3)), store=folder / "campaign.db")


@pytest.mark.slow
def test_a_campaign_ends_in_an_audited_surrogate(tmp_path):
    for _ in range(6):
        if (campaign := reopened(tmp_path)).done:
            break
        results = answered(campaign.ask(30)).sample(frac=1, random_state=0)
        results.to_csv(tmp_path / "results.csv", index=False, float_format="%.6g")
        campaign.tell(tmp_path / "results.csv")
    assert campaign.done
    surrogate = campaign.surrogate()
    trace = surrogate.sample(300, random_seed=SEED)
    assert_right(trace)
    assert trace.posterior.attrs["audit_calls"] >= 25  # the least that gives a Pareto k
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
        ({"y[0]": 1.234}, r"run 0 was told before.*retry\(0\)"),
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
    assert agreed == {True}, campaign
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


def test_a_result_replaces_a_failure_and_fewer_digits_and_the_store_keeps_all(tmp_path):
    campaign = reopened(tmp_path)
    results = answered(campaign.ask(2))[["run", *OUTPUTS]]
    campaign.tell(results.assign(**dict.fromkeys(OUTPUTS, np.nan))[:1])
    for told in results.round(2), results, results.round(3), results[:1].mask(results > 0):
        campaign.tell(told)
    calls = read_store(tmp_path / "campaign.db")
    assert calls["phase"].values.tolist() == ["retracted"] * 3 + ["given"] * 2
    np.testing.assert_array_equal(calls["outputs"][-2:], results[OUTPUTS])


def test_a_conflict_names_its_file_and_retry_resolves_it(tmp_path):
    campaign = reopened(tmp_path)
    results = answered(campaign.ask(3))
    campaign.tell(results[:2].assign(**{"y[0]": 99.123}))
    campaign.give_up()
    results.to_csv(tmp_path / "rerun.csv", index=False)
    with pytest.raises(ValueError, match=r"rerun\.csv.*run 0.*retry"):
        campaign.tell(tmp_path / "rerun.csv")
    campaign.retry([0, 1, 2])
    assert reopened(tmp_path).pending["run"].tolist() == [0, 1, 2]
    campaign.tell(tmp_path / "rerun.csv")
    assert campaign.pending.empty
    assert (read_store(tmp_path / "campaign.db")["outputs"] == 99.123).sum() == 2
    with pytest.raises(ValueError, match="Run 3 was never asked"):
        campaign.retry(3)


def test_two_campaigns_that_ask_at_once_get_different_runs(tmp_path):
    pair = reopened(tmp_path), reopened(tmp_path)
    with ThreadPoolExecutor(2) as threads:
        asked = pd.concat(threads.map(lambda campaign: campaign.ask(10), pair))
    assert sorted(asked["run"]) == list(range(20))
    assert asked["rate"].nunique() == 20


def test_every_batch_keeps_to_a_constraint(tmp_path):
    with model_of(blackbox(shape=3)) as model:
        pm.Potential("slow", pm.math.switch(model["rate"] > 0.5, -np.inf, 0.0))
    campaign = Campaign(model, store=tmp_path / "campaign.db", rng=SEED)
    for _ in range(3):
        batch = campaign.ask(32)
        assert (len(batch), batch["rate"].max() <= 0.5) == (32, True)
        campaign.tell(answered(batch))


@pytest.mark.usefixtures("figures")
def test_progress_says_where_a_campaign_stands_and_a_wrong_result_can_be_taken_back(tmp_path):
    campaign = Campaign(model_of(blackbox(shape=3)), store=tmp_path / "<b>.db", rng=SEED)
    assert campaign.progress.empty
    first = answered(campaign.ask(40))
    assert "40 pending. Run the pending" in repr(campaign)
    campaign.tell(first[:38].assign(**{"y[0]": first["y[0]"][:38].mask(first["run"] == 0, 7.77)}))
    campaign.tell(first[38:39].assign(**dict.fromkeys(OUTPUTS, np.nan)))
    campaign.give_up()
    campaign.tell(answered(campaign.ask(40)))
    campaign.retry(0)
    campaign.tell(first[:1])
    while not campaign.done and len(campaign.progress) < 8:
        campaign.tell(answered(campaign.ask(40)))
    rounds = campaign.progress
    assert rounds.loc[1, ["asked", "told", "failed", "given_up"]].tolist() == [40, 39, 1, 1]
    assert rounds["verdict"].iloc[[0, -1]].tolist() == ["searching", "done"]
    assert rounds["best_logp"].is_monotonic_increasing
    assert rounds["error"].iloc[-1] < 0.1
    assert "It is done" in repr(campaign)
    assert "&lt;b&gt;.db" in campaign._repr_html_()
    assert plots.learning(campaign).lines[0].get_ydata()[-1] == rounds["error"].iloc[-1]


@pytest.mark.slow
@pytest.mark.parametrize("is_region", [False, True], ids=["at random", "in a region"])
def test_jobs_that_never_return_block_a_campaign_only_if_they_gather(tmp_path, is_region):
    campaign = Campaign(model_of(blackbox(shape=3)), store=tmp_path / "campaign.db", rng=SEED)
    rng = np.random.default_rng(SEED)
    for _ in range(6):
        batch = answered(campaign.ask(50))
        campaign.tell(batch[batch["rate"] < 0.5 if is_region else rng.random(50) < 0.7])
        campaign.give_up()
    assert campaign.progress["verdict"].iloc[-1] == ("blocked" if is_region else "done")


@pytest.mark.slow
def test_a_log_likelihood_is_found_in_batches_too_small_for_its_differences(tmp_path):
    with pm.Model():
        pm.Potential("loglik", blackbox()(pm.Normal("x", 0, 2, shape=2)))
        campaign = Campaign(store=tmp_path / "campaign.db", rng=SEED)
    for n in [128, *[3] * 10, *[30] * 20]:
        if not campaign.done:
            x = campaign.ask(n).drop(columns="run").to_numpy()
            campaign.tell((x, -np.sum((x - 1) ** 2, axis=1) / (2 * 0.2**2)))
    assert campaign.done
    draws = campaign.surrogate().sample(300, random_seed=SEED).posterior["x"]
    assert_moments(draws, 100 / 101, 0.2 * (100 / 101) ** 0.5)


@pytest.mark.slow
def test_a_stochastic_campaign_gives_seeds_and_integrates_the_noise_out(tmp_path):
    with pm.Model():
        noisy = blackbox(stochastic=True)(pm.LogNormal("size", 0, 0.5))
        pm.Normal("y", noisy, 0.3, observed=0.4)
        campaign = Campaign(store=tmp_path / "campaign.db", rng=SEED)

        def answer(batch):
            pending = Campaign(store=tmp_path / "campaign.db").pending
            assert batch["seed"].tolist() == pending["seed"].tolist()
            noise = [np.random.default_rng(seed).normal(0, 0.15) for seed in batch["seed"]]
            campaign.tell(batch.assign(level=np.log(batch["size"]) + noise))

        for _ in range(8):
            answer(campaign.ask(80))
        assert campaign.done
        answer(campaign.ask(3000, exact=True))
    logs = np.log(campaign.sample(random_seed=SEED).posterior["size"])
    variance = 1 / (1 / 0.5**2 + 1 / (0.3**2 + 0.15**2))
    assert_moments(logs, variance * 0.4 / (0.3**2 + 0.15**2), np.sqrt(variance), min_ess=800)


def test_results_can_be_declared_anew_until_the_first_is_told(tmp_path):
    batch = reopened(tmp_path).ask(1)
    model = model_of(lambda *args: blackbox(shape={"level": 3, "peak": ()})(*args)["level"])
    results = answered(batch).rename(columns=lambda name: name.replace("y[", "level["))
    Campaign(model, store=tmp_path / "campaign.db").tell(results.assign(peak=9.5))
    assert read_store(tmp_path / "campaign.db")["outputs"].sel(output="peak") == 9.5
