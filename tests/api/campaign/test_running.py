"""A campaign that makes its own runs."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import Campaign, EvaluationError, GPHMCWarning, Slurm, blackbox, read_store, report
from pymc_gphmc.runs.store import database
from tests.linear import DATA, assert_right, predict, traced_model
from tests.marks import posix, slow
from tests.outside import Solver, n_repeats
from tests.support import LIMIT, SEED, standard_errors

QUIET = {"progressbar": False}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def campaign_of(model, **options):
    return Campaign(model, store="study.db", rng=SEED, **options)


def test_one_call_goes_from_nothing_to_exact_draws_and_a_second_costs_nothing(counter, capsys):
    campaign = campaign_of(traced_model(counter.counting(predict)))
    assert_right(campaign.run(batch=40, exact=300).sample(random_seed=SEED))
    assert "Done" in capsys.readouterr().out
    assert campaign.progress["verdict"].tolist()[-2:] == ["done", "exact"]
    assert len(counter) == campaign.progress["told"].sum()
    counter.reset()
    again = campaign_of(traced_model(counter.counting(predict)))
    assert not again.run(exact=300, **QUIET).pending.size + len(counter)
    again.run(exact=320, **QUIET)
    assert len(counter) == 20


def test_the_budget_counts_earlier_runs_and_buys_no_exact_ones(counter):
    campaign = campaign_of(traced_model(counter.counting(predict)))
    campaign.ask(4)
    for _ in range(2):
        with pytest.warns(GPHMCWarning, match="stopped before it was done, and so made no exact"):
            campaign.run(batch=10, max_runs=25, exact=100, **QUIET)
    assert (len(counter), campaign.progress["told"].tolist()) == (25, [4, 10, 10, 1])


def test_a_changed_value_in_a_closure_is_noticed():
    def scaled(gain):
        return campaign_of(traced_model(lambda x: gain * predict(x)))

    scaled(1.0).run(**QUIET)
    with pytest.raises(EvaluationError, match="has changed"):
        scaled(1.1).run(exact=10, **QUIET)


def test_a_slow_run_holds_up_no_round_but_is_waited_for():
    release = threading.Event()
    calls = []

    def solve(x):
        calls.append(x)
        if len(calls) == 5:
            release.wait(120)
            calls.append("released")
        if len(calls) == 70:
            release.set()
        return predict(x)

    with ThreadPoolExecutor(3) as threads:
        campaign = campaign_of(traced_model(solve)).run(batch=40, executor=threads, **QUIET)
    assert [isinstance(each, str) for each in calls].index(True) >= 70
    assert campaign.done
    assert campaign.progress["told"].tolist() == campaign.progress["asked"].tolist()


@posix
def test_a_program_that_ignores_its_inputs_blocks_the_campaign(tmp_path):
    solver = Solver(tmp_path, "echo 0.4 -0.1 > in.txt")
    with pytest.warns(GPHMCWarning, match="same outputs for all inputs"):
        campaign_of(solver.model()).run(exact=100, **QUIET)


def test_a_second_driver_is_refused(monkeypatch):
    monkeypatch.setattr(database, "QUIET_SECONDS", 0.1)
    campaign = campaign_of(traced_model())
    with campaign._store.driven(), pytest.raises(EvaluationError, match="Another process"):
        campaign_of(traced_model()).run(**QUIET)
    assert campaign.progress.empty


def test_nan_is_stored_as_a_failure_from_any_thread():
    model = traced_model(lambda x: np.nan if x[0] > 4 else predict(x))
    with ThreadPoolExecutor(3) as threads:
        assert campaign_of(model).run(executor=threads, **QUIET).done
    calls = read_store("study.db")
    assert set(calls["failure"].values[calls["inputs"].values[:, 0] > 4]) == {"NaN"}


@posix
def test_a_wrong_set_up_spends_no_batch_and_leaves_nothing_behind(tmp_path):
    solver = Solver(tmp_path, "echo 'no licence' >&2; exit 1")
    with pytest.raises(EvaluationError, match="no licence"):
        campaign_of(solver.model()).run(workers=8, **QUIET)
    assert solver.begun()[0].tolist() == [0, 0]
    assert len(solver.begun()) == 3
    solver.rewrite()
    campaign = campaign_of(solver.model()).run(workers=8, **QUIET)
    assert campaign.done
    assert not campaign.progress["failed"].any()


@posix
@pytest.mark.parametrize("workers", slow(None, 4))
def test_lost_runs_are_no_failures_and_exact_draws_wait_for_them(tmp_path, workers):
    limit = tmp_path / "limit"
    solver = Solver(tmp_path, f"if above $a $(cat '{limit}'); then kill -9 $$; fi")
    campaign = campaign_of(solver.model())
    limit.write_text("4")
    with pytest.warns(GPHMCWarning, match="Lost runs: .*retry"):
        assert campaign.run(workers=workers, **QUIET).done
    assert campaign.progress["given_up"].sum() * 3 == np.sum(solver.begun()[:, 0] > 4) > 0
    limit.write_text("0.8")
    with pytest.warns(GPHMCWarning, match="needs every exact run"):
        campaign.run(exact=300, workers=workers, **QUIET)
    with pytest.raises(ValueError, match="would bias"):
        campaign.sample()
    limit.write_text("99")
    assert_right(campaign.run(exact=300, workers=workers, **QUIET).sample(random_seed=SEED))
    assert not campaign.progress["failed"].any()
    assert not n_repeats(solver.ended())


@posix
def test_an_outage_stops_the_campaign_and_a_random_crash_can_be_made_again(tmp_path):
    once = f"test $(wc -l < '{tmp_path}/log') = 5 && exit 2"
    outage = f"test $(wc -l < '{tmp_path}/log') -gt 45 -a ! -e '{tmp_path}/licence' && exit 1"
    campaign = campaign_of(Solver(tmp_path, f"{once}\n{outage}").model())
    with pytest.raises(EvaluationError, match=r"(?s)last 35 failures were taken back.*status 1"):
        campaign.run(batch=40, **QUIET)
    assert (len(campaign.failed), len(campaign.pending)) == (1, 35)
    (tmp_path / "licence").touch()
    campaign.retry(campaign.failed)
    assert campaign.run(batch=40, **QUIET).done
    assert campaign.failed.empty


@posix
def test_an_edit_to_the_model_folder_during_a_run_is_noticed(tmp_path):
    solver = Solver(tmp_path)
    edit = f"test $(wc -l < '{tmp_path}/log') = 60 && echo 0.5 > '{solver.folder}/extra'"
    solver.rewrite(f"echo $a $b $(cat extra) | awk '{{ print $1 + $3, $2 }}' > in.txt\n{edit}")
    (solver.folder / "extra").write_text("0\n")
    with pytest.raises(EvaluationError, match="has changed"):
        campaign_of(solver.model()).run(max_runs=100, **QUIET)


@posix
def test_a_round_that_is_mostly_lost_stops_the_campaign(tmp_path):
    solver = Solver(tmp_path, 'test "$a" = 0.0 || kill -9 $$')
    campaign = campaign_of(solver.model())
    with pytest.raises(EvaluationError, match="Most runs of a round were lost"):
        campaign.run(batch=10, workers=2, **QUIET)
    assert len(campaign.pending) == 9


@posix
@pytest.mark.slow
def test_a_killed_driver_goes_on_and_repeats_only_the_runs_in_flight(tmp_path):
    solver = Solver(tmp_path, "sleep 0.05")

    def script():
        return campaign_of(solver.model()).run(batch=40, exact=300, workers=2, **QUIET)

    for n_ended in 20, 70, 250:
        driver = multiprocessing.get_context("fork").Process(target=script)
        driver.start()
        while len(solver.ended()) < n_ended and driver.is_alive():
            time.sleep(0.01)
        driver.kill()
        driver.join()
    campaign = script()
    assert_right(campaign.sample(random_seed=SEED))
    assert campaign.progress["asked"].iloc[-1] == 300
    assert n_repeats(solver.begun()) <= 3 * 2 * 2  # Each worker has a call, and one being stored.


@pytest.mark.slow
@pytest.mark.parametrize("is_sound", [True, False], ids=["sound", "missing a mode"])
def test_a_coarse_model_is_used_unless_it_misses_a_mode(is_sound):
    def solve(x):
        return np.array([x[0] ** 2, x[1] + 0.1 * x[0] ** 2])

    def coarse(x):
        return 1.05 * solve(x if is_sound else np.array([max(x[0], 0), x[1]]))

    def reopened():
        with pm.Model() as model:
            outputs = blackbox(solve, 2, coarse=coarse)(pm.Normal("x", 0, 2, shape=2))
            pm.Normal("y", outputs, 0.3, observed=[4, 0.4])
        return campaign_of(model)

    with pytest.warns(GPHMCWarning, match="stopped before"):
        reopened().run(batch=20, max_runs=20, **QUIET)
    campaign = reopened().run(batch=30, max_runs=600, exact=1000, **QUIET)
    trace = campaign.sample(random_seed=SEED)
    assert abs(standard_errors(trace.posterior["x"].values[..., 0] > 0, 0.5)) < LIMIT
    assert ("dropped" not in report(trace, campaign.surrogate()).facts["Coarse calls"]) == is_sound


def test_starts_sets_the_width_of_a_campaigns_search():
    with pm.Model() as model:
        pm.Normal("y", blackbox(predict, 3)(pm.Normal("x", 0, 3, shape=2)), observed=DATA)
    campaign = campaign_of(model, starts=1).run(batch=12, **QUIET)
    assert campaign.done
    assert campaign.surrogate().exploration.search_status.n_starts == 1
    assert np.sum(np.abs(read_store("study.db")["inputs"].values).max(axis=1) > 3) <= 12


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (None, {}, "no function"),
        (predict, {"queue": "slurm"}, "must be a scheduler"),
        (predict, {"queue": Slurm(), "workers": 2}, "leave out workers="),
        (predict, {"batch": 0}, "batch must be"),
        (predict, {"exact": 10**6}, "the limit is"),
    ],
)
def test_bad_options_are_refused(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        campaign_of(traced_model(function)).run(**options)
