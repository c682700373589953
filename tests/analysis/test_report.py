import io
from copy import copy, deepcopy
from dataclasses import replace

import arviz as az
import numpy as np
import pymc as pm
import pytest
from rich.console import Console

from pymc_gphmc import GPHMC, GPHMCWarning, MetropolisHastings, Surrogate, report
from pymc_gphmc.state.exploration import Exploration

QUICK = {"tune": 10, "chains": 2, "cores": 1, "random_seed": 2, "progressbar": False}


def words(result):
    return " ".join(str(result).split())


def edited(trace, **stats):
    trace = deepcopy(trace)
    for name, value in stats.items():
        trace.sample_stats[name].values[:] = value
    return trace


def changed(surrogate, **changes):
    surrogate = copy(surrogate)
    surrogate.exploration = replace(surrogate.exploration, **changes)
    return surrogate


@pytest.fixture
def no_failures(monkeypatch):
    """As if none of the exploration's failures had lain near the posterior."""
    monkeypatch.setattr(Exploration, "failures_near_posterior", lambda self: ())


def test_calls_and_failures_match_an_outside_count(bent):
    before = len(bent.counter)
    result = report(bent.exact, bent.surrogate)
    calls = {phase: cost.calls for phase, cost in result.costs.items()}
    assert calls["search"] + calls["exploration"] == bent.calls["explore"]
    assert calls["audit"] == bent.calls["audit"]
    assert calls["tuning"] + calls["sampling"] == bent.calls["chains"]
    assert calls["sampling"] == 600
    assert f"total {sum(bent.calls.values())} {result.total.failures} " in words(result)
    assert 0 < bent.n_failed - calls["tuning"] <= result.total.failures <= bent.n_failed
    assert not result.ok
    assert "Look at the failures" in result.problems[0]
    assert len(bent.counter) == before


def test_ess_per_call_is_the_smallest_ess_over_every_call(bent):
    both = az.ess(bent.exact), az.ess(bent.exact, method="tail", prob=(0.05, 0.95))
    smallest = min(float(ess.min()) for each in both for ess in each.data_vars.values())
    expected = smallest / sum(bent.calls.values())
    assert report(bent.exact, bent.surrogate).ess_per_call == pytest.approx(expected)


def test_time_is_split_between_model_and_sampler(bent):
    slow = report(edited(bent.exact, model_seconds=12.0, step_seconds=12.5), bent.surrogate)
    assert slow.costs["sampling"][-2:] == (7200, 300)
    assert "2.0 h 5.0 min" in words(slow)
    assert "workers=" in words(slow)
    assert "NUTS" not in words(slow)
    quick = report(edited(bent.exact, model_seconds=1e-5, step_seconds=1e-3), bent.surrogate)
    assert "NUTS" in words(quick)
    assert "workers=" not in words(quick)


@pytest.mark.parametrize("is_approximate", [False, True])
def test_a_clean_report_leads_with_the_verdict_and_fits_one_screen(linear, is_approximate):
    if is_approximate:
        trace = linear.surrogate.sample(300, random_seed=1)
    else:
        step = GPHMC(surrogate=linear.surrogate, model=linear.model)
        trace = pm.sample(800, step=step, model=linear.model, **QUICK)
    result = report(trace, linear.surrogate)
    lines = str(result).splitlines()
    assert lines[0].startswith("OK: ")
    assert lines[1:3] == [result.title, "What to do next:"]
    assert result.advice[0][:40] in lines[3]
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80


def test_users_text_is_never_markup(bent):
    trace = deepcopy(bent.exact)
    trace.posterior["[red]noise $^$"].values.sort(axis=1)  # which makes it the slowest to mix
    result, terminal = report(trace, bent.surrogate), io.StringIO()
    Console(file=terminal, force_terminal=True, width=200).print(result)
    for text in (words(result), terminal.getvalue()):
        assert "ValueError: [bold]too stiff[/red] <b>" in text
        assert "Draw more: [red]noise $^$ has an ESS" in text
        assert "\x1b[2J" not in text
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    assert max(map(len, str(result).splitlines())) <= 80


@pytest.mark.usefixtures("no_failures")
def test_good_chains_are_approved_and_a_poor_surrogate_is_named(bent):
    rng, good = (
        np.random.default_rng(0),
        edited(bent.exact, acceptance_rate=0.95, diverging=False, n_failures=0, n_crashes=0),
    )
    for name in good.posterior.data_vars:
        good.posterior[name].values[:] = rng.standard_normal(good.posterior[name].shape)
    assert report(good, bent.surrogate).ok
    assert "mixed well" in report(good, bent.surrogate).advice[0]
    assert words(report(good, bent.surrogate)).startswith("OK: ")
    assert "refine" not in words(report(good, bent.surrogate))
    poor = edited(good, acceptance_rate=0.2, surrogate_error=rng.normal(0, 2, 300), diverging=True)
    assert words(report(poor, bent.surrogate)).startswith("NOT OK: ")
    assert "only 20% of the proposals" in words(report(poor, bent.surrogate))
    assert "600 draws diverged" in report(poor, bent.surrogate).problems[-1]
    assert "use these draws" not in words(report(edited(good, diverging=True), bent.surrogate))


def test_modes_and_a_search_cut_short_are_reported(bent):
    q, search_status = bent.surrogate.exploration.q, bent.surrogate.exploration.search_status
    two = changed(bent.surrogate, q=replace(q, modes=2 * q.modes, shares=np.array([0.75, 0.25])))
    assert "Modes found 2 (75.0%, 25.0%)" in words(report(bent.exact, two))
    own = edited(bent.exact, surrogate_id=two.exploration.surrogate_id)
    assert "starts=" in words(report(own, two))
    starved = changed(
        bent.surrogate, validations=[], search_status=search_status._replace(is_cut_short=True)
    )
    assert "larger max_calls" in words(report(bent.exact, starved))
    assert "Surrogate error not measured" in words(report(bent.exact, starved))


@pytest.mark.usefixtures("no_failures")
@pytest.mark.parametrize(("passed", "expected"), [(1, "The audit passed"), (0, "Do not rely")])
def test_approximate_draws_are_marked_and_judged_by_their_audit(bent, passed, expected):
    trace = deepcopy(bent.approximate)
    trace.posterior.attrs["audit_passed"] = passed
    result = report(trace, bent.surrogate)
    assert "APPROXIMATE" in result.title
    assert result.total.calls == bent.calls["explore"] + bent.calls["audit"]
    assert np.isnan(result.ess_per_call)
    assert result.advice[0].startswith(expected)
    assert result.ok == passed
    assert f"error of {bent.surrogate.last_audit.error:.2g} nats" in result.facts["Audit"]


@pytest.mark.usefixtures("no_failures")
def test_unaudited_draws_are_not_vouched_for(bent):
    with pytest.warns(GPHMCWarning):
        trace = bent.surrogate.sample(10, audit=0)
    assert "not audited" in report(trace, bent.surrogate).advice[0]


def test_compound_steps_add_up_their_calls(bent):
    theta, noise = bent.model.free_RVs
    with bent.model:
        steps = [GPHMC([noise], surrogate=bent.surrogate), MetropolisHastings([theta])]
        before = len(bent.counter)
        trace = pm.sample(30, step=steps, **QUICK)
    costs = report(trace, bent.surrogate).costs
    assert costs["tuning"].calls + costs["sampling"].calls == len(bent.counter) - before


def test_a_reference_step_needs_no_surrogate_and_a_short_chain_is_no_error(bent):
    with bent.model:
        step, before = MetropolisHastings(), len(bent.counter)
        trace = pm.sample(3, step=step, **QUICK | {"chains": 1})
    result = report(trace)
    assert result.total.calls == len(bent.counter) - before
    assert "too short" in words(result)


def test_calls_from_a_store_are_told_apart_but_still_count_against_ess(bent, tmp_path):
    with bent.model:
        step = GPHMC(surrogate=bent.surrogate, store=tmp_path / "run.db")
        first, again = (report(pm.sample(30, step=step, **QUICK), step.surrogate) for _ in "12")
    assert first.costs["sampling"].calls > 50
    assert again.costs["sampling"][:2] == (0, 60)
    assert "From store" in words(again)
    assert "From store" not in words(report(bent.exact, bent.surrogate))
    assert again.ess_per_call == pytest.approx(first.ess_per_call, rel=0.1)


def test_a_loaded_surrogate_reports_the_same(bent, tmp_path):
    bent.surrogate.save(tmp_path / "surrogate")
    loaded = Surrogate.load(tmp_path / "surrogate", bent.model)
    assert str(report(bent.exact, loaded)) == str(report(bent.exact, bent.surrogate))


def test_bad_arguments_name_the_remedy(bent):
    with pytest.raises(TypeError, match=r"pm\.sample returns"):
        report(bent.surrogate, bent.exact)
    with pytest.raises(TypeError, match=r"step\.surrogate"):
        report(bent.exact)
    foreign = deepcopy(bent.exact)
    del foreign.sample_stats["total_calls"]
    with pytest.raises(ValueError, match="no call counts"):
        report(foreign, bent.surrogate)
