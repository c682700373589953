"""Two series are straight lines in the same two inputs. A wave or an offset spoils one."""

import warnings
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import Campaign, GPHMCWarning, blackbox, explore, plots, report
from pymc_gphmc.diagnostics.predictive_check import PredictiveCheck
from pymc_gphmc.diagnostics.verdict import of_exploration
from pymc_gphmc.posterior.evaluations import Evaluation
from pymc_gphmc.state.local_search import LocalSearch, Stage
from pymc_gphmc.state.loop_state import NOT_BEGUN
from tests.benchmarks.suites.misfit import accused, named_among_many
from tests.handwritten import handwritten
from tests.support import SEED, unaudited

TIMES = np.linspace(-1, 1, 30)
DESIGN = np.r_[np.c_[TIMES**0, TIMES], np.c_[TIMES, TIMES**0]]
WAVE = np.sin(7 * TIMES)
NOISE = np.random.default_rng(3).standard_normal((2, 30))


def lines(x):
    return x @ DESIGN.T


def normal(name, mean, errors):
    pm.Normal(name, mean, 0.1, observed=0.1 * errors)


def counts(name, mean, errors):
    pm.Poisson(name, 100 * pm.math.exp(mean), observed=np.rint(100 + 10 * errors))


def unknown_noise(name, mean, errors):
    pm.Normal(name, mean, pm.LogNormal(f"sd_{name}", -2, 1), observed=0.1 * errors)


def heavy_tails(name, mean, errors):
    pm.Cauchy(name, mean, 0.04, observed=0.1 * errors)


def two_series(error, observe=normal, function=lines):
    with pm.Model() as model:
        means = blackbox(function, 60)(pm.Normal("x", shape=2))
        observe("flow", means[:30], NOISE[0])
        observe("depth", means[30:], NOISE[1] + error)
    return model


def reported(model):
    surrogate = handwritten(model, lines)
    return report(unaudited(surrogate), surrogate)


@pytest.mark.parametrize("observe", [normal, counts, unknown_noise, heavy_tails])
def test_only_the_wrong_series_is_named(observe):
    assert reported(two_series(3 * WAVE, observe)).misfits == ["depth"]


def test_a_right_model_is_left_in_peace():
    result = reported(two_series(0))
    assert not result.misfits
    assert result.facts["Fit to the data"] == "consistent, in 2 series"


def test_a_series_that_pulls_the_parameters_takes_all_the_blame():
    assert reported(two_series(8 * (TIMES > 0.3))).misfits == ["depth"]


def test_the_report_says_where_for_no_call_and_stays_ok(counter, figures):
    bump = 40 * (np.abs(np.arange(30) - 21) < 2)
    surrogate = handwritten(two_series(bump, function=counter.counting(lines)), lines)
    trace = surrogate.sample(100, audit=30, random_seed=SEED)
    counter.reset()
    result = report(trace, surrogate)
    assert result.ok
    assert "from depth[20] to depth[22], where the data lie above" in result.advice[0]
    assert "absorbing" in result.advice[0]
    assert "model does not fit" in str(result).splitlines()[0].lower()
    assert "POOR in depth" in repr(result)
    assert "The audit passed, so" not in repr(result)
    [above, _], [below, _] = plots.fit(trace, surrogate)
    assert above.get_title() == "depth does not fit"
    assert 30 < below.lines[-1].get_ydata()[21] < 45
    assert not len(counter)


def test_few_right_models_are_accused_and_most_wrong_ones():
    """The replicates are those of the exact posterior, in NumPy."""
    rng = np.random.default_rng(SEED)
    covariance = np.linalg.inv(DESIGN.T @ DESIGN)

    def is_accused(error):
        data = rng.standard_normal(60) + np.r_[0 * TIMES, error]
        positions = rng.multivariate_normal(covariance @ DESIGN.T @ data, covariance, 501)
        rows = np.r_[[data], rng.normal(lines(positions[1:]))]
        series = dict(zip("ab", np.hsplit(rows, 2), strict=True))
        return bool(accused(series, positions))

    assert sum(is_accused(0 * WAVE) for _ in range(100)) <= 8  # at most 4 are expected
    assert sum(is_accused(3 * WAVE) for _ in range(20)) == 20


@pytest.mark.slow
def test_a_hundred_short_series_keep_the_level_and_the_power():
    seeds = range(100 * SEED, 100 * SEED + 100)
    assert sum(any(named_among_many(False, seed)) for seed in seeds) <= 7  # at most 4 are expected
    assert sum(named_among_many(True, seed)[0] for seed in seeds[:10]) >= 8


def test_a_search_that_has_not_arrived_accuses_nobody():
    surrogate = handwritten(two_series(3 * WAVE), lines)
    surrogate.exploration = replace(surrogate.exploration, search_status=NOT_BEGUN)
    result = report(unaudited(surrogate), surrogate)
    assert not result.misfits
    assert result.facts["Fit to the data"].startswith("poor so far")


def test_a_potential_is_not_checked():
    with pm.Model() as model:
        pm.Potential("loglik", blackbox(lambda x: -(x**2))(pm.Normal("x")))
    surrogate = handwritten(model, lambda x: -(x**2))
    trace = unaudited(surrogate)
    assert report(trace, surrogate).facts["Fit to the data"] == "not checked"
    with pytest.raises(ValueError, match="observed variable"):
        plots.fit(trace, surrogate)


def test_a_narrow_search_does_not_blame_the_model():
    with pytest.warns(GPHMCWarning, match="cut the search short") as caught:
        explore(two_series(30 * WAVE), max_calls=40, rng=SEED, progressbar=False)
    assert not any("does not fit" in str(each.message) for each in caught)


def test_a_campaign_warns_once_as_soon_as_its_search_has_settled(tmp_path):
    campaign = Campaign(two_series(3 * WAVE), store=tmp_path / "run.db", rng=SEED)
    with warnings.catch_warnings(record=True, action="always", category=GPHMCWarning) as caught:
        while not caught:
            inputs = campaign.ask(30).drop(columns="run").values
            campaign.tell((inputs, lines(inputs)))
            assert set(campaign.progress["verdict"][:-2]) <= {"searching"}
        assert "does not fit depth" in repr(campaign)
        campaign.ask(1)
    assert campaign.progress["verdict"].iloc[-3] != "searching"
    assert ["does not fit depth" in str(each.message) for each in caught] == [True]


def test_the_models_own_random_numbers_are_left_alone():
    model = two_series(0)
    draw = pm.compile([], model["flow"], random_seed=1)
    surrogate = handwritten(model, lines)
    noises = []
    for _ in range(2):
        PredictiveCheck.of(surrogate.exploration)
        noises.append(np.diff(draw(), 2))
    assert not np.allclose(*noises)


def test_a_surrogate_for_other_data_does_not_vouch_for_a_trace():
    right, wrong = (handwritten(two_series(error), lines) for error in (0, 3 * WAVE))
    trace = unaudited(wrong)
    assert "another surrogate" in report(trace, right).problems[0]
    assert "another surrogate" not in str(report(trace, wrong).problems)


def test_residuals_next_to_zero_are_no_misfit_whatever_their_signs(monkeypatch):
    check = PredictiveCheck.of(handwritten(two_series(3 * WAVE), lines).exploration)
    assert check.misfits()
    monkeypatch.setattr(PredictiveCheck, "residuals", lambda self, name: 3 * WAVE / 100)
    assert not replace(check).suspects


@pytest.mark.parametrize(
    ("n_best", "n_stalled", "size", "observe", "blamed"),
    [
        (1, 31, 3, unknown_noise, ["search"]),
        (3, 13, 3, normal, ["model"]),
        (1, 31, 0, normal, []),
        (24, 8, 3, normal, ["search"]),
        (24, 8, 3, unknown_noise, ["model"]),
    ],
    ids=["one start", "starts agree", "good fit", "hard search", "hard search, small residuals"],
)
def test_a_bad_fit_is_blamed_on_a_doubtful_search(n_best, n_stalled, size, observe, blamed):
    model = two_series(size * WAVE, observe)
    exploration = handwritten(model, lines).exploration
    run = exploration.evaluations.runs[0]

    def stalled_at(place, logp):
        centre = Evaluation(np.full(2, place), logp, run)
        history = (logp,) * 5
        return LocalSearch(
            centre.position, centre, np.eye(2) / 50, centre.position, 0, Stage.ENDED, 1, history
        )

    searches = [replace(stalled_at(0.0, 0.0), stage=Stage.AWAITS_WALKERS)]
    searches += [stalled_at(0.0, 0.0)] * (n_best - 1)
    searches += [stalled_at(1.0 + i, -100.0 - i) for i in range(n_stalled)]
    exploration = replace(exploration, searches=searches)
    problems = [each.text for each in of_exploration(exploration) if each.is_problem]
    assert any("search may have failed" in each for each in problems) == ("search" in blamed)
    assert bool(PredictiveCheck.of(exploration).misfits()) == ("model" in blamed)
