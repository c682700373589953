"""Each finding is made when its cause is there, and not otherwise."""

from dataclasses import replace

import numpy as np
import pytest

from pymc_gphmc.diagnostics import verdict
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.runs.run import Run
from pymc_gphmc.state.loop_state import SearchStatus
from tests.handwritten import handwritten
from tests.linear import linear_factorised, predict

WELL_MIXED = Mixing(
    n_draws=1000, ess=400, slowest="x", r_hat=1.01, acceptance_rate=0.9, error=0.1, n_divergences=0
)
SLOW = WELL_MIXED._replace(ess=40)
CUT_SHORT = SearchStatus(n_starts=1, is_cut_short=True, is_finding_modes=False)


@pytest.fixture(scope="module")
def sound():
    """An exploration against which nothing speaks."""
    return handwritten(linear_factorised(), predict).exploration


def with_failures(exploration, *causes, at=0.5, phase="explore"):
    runs = [Run(np.full(2, at), None, (), None, cause, 0.0, phase) for cause in causes]
    return exploration.extended(Evaluations(Evaluation(run.inputs, -np.inf, run) for run in runs))


def with_emulator(exploration, **changes):
    density = exploration.q.density
    density = replace(density, emulator=replace(density.emulator, **changes))
    return replace(exploration, q=replace(exploration.q, density=density))


def with_errors(exploration, errors):
    [last] = exploration.validations
    return replace(exploration, validations=[replace(last, actual=last.predicted + errors)])


def stats_of(**changes):
    """The statistics of two chains that never stood still, on a perfect surrogate."""
    lp = np.arange(1000.0).reshape(2, 500)
    return {"lp": lp, "surrogate_error": 0 * lp, "n_failures": 0 * lp, **changes}


def topics(findings):
    return [finding.topic for finding in findings]


def test_nothing_speaks_against_a_sound_run(sound):
    assert verdict.of_trace(sound, WELL_MIXED, stats_of(), {}) == []
    assert verdict.of_trace(sound, None, {}, {"audit_verdict": "", "audit_passed": 1}) == []


@pytest.mark.parametrize(
    ("change", "topic", "words", "is_problem"),
    [
        ({"randomness": "inputs [0]"}, "simulator", "answers for inputs [0]", True),
        ({"search_status": CUT_SHORT}, "search", "cut the search short", True),
        ({"search_status": SearchStatus(5, False, True)}, "search", "ended after 5 starts", True),
        ({"search_status": SearchStatus(0, True, False)}, "search", "ran out on the way", True),
        (
            {"search_status": SearchStatus(0, False, False, True)},
            "search",
            "leave out much of",
            True,
        ),
        ({"gradient_fault": "is zero"}, "gradient", "gradient of function is zero", False),
        ({"validations": []}, "surrogate", "off by an unknown amount", False),
    ],
)
def test_a_flaw_of_the_exploration(sound, change, topic, words, is_problem):
    [finding] = verdict.of_exploration(replace(sound, **change))
    assert (finding.topic, finding.is_problem) == (topic, is_problem)
    assert words in finding.text


def test_tempering_that_was_finished_is_no_flaw(sound):
    assert not [
        *verdict.of_exploration(replace(sound, search_status=SearchStatus(0, False, False)))
    ]


def test_a_poor_surrogate_is_named_with_its_error_and_what_it_assumes(sound):
    poor = with_errors(sound, np.resize([9.0, 0, 0, 0, 0], 40))
    [plain] = verdict.of_exploration(poor)
    [assuming] = verdict.of_exploration(with_emulator(poor, structure="two blocks"))
    assert "off by about 3.6 nats, so" in plain.text
    assert "3.6 nats (it assumes two blocks)" in assuming.text


def test_only_failures_near_the_posterior_are_a_finding(sound):
    assert not [*verdict.of_exploration(with_failures(sound, "OSError", at=9.0))]
    [finding] = verdict.of_exploration(with_failures(sound, "OSError: no mesh\nTraceback"))
    assert finding.is_problem
    assert finding.text.startswith("1 calls failed near the posterior")
    assert "at x[0]=0.5, x[1]=0.5: OSError: no mesh. Look" in finding.text


@pytest.mark.parametrize(
    ("causes", "expected"),
    [
        (["-inf", "sentinel -1e+20"], [(False, "-inf")]),
        (["-inf", "NaN", "timeout"], [(True, "NaN"), (False, "-inf")]),
    ],
)
def test_a_failure_that_is_meant_is_no_problem(sound, causes, expected):
    findings = verdict.of_exploration(with_failures(sound, *causes))
    for finding, (is_problem, example) in zip(findings, expected, strict=True):
        assert finding.is_problem == is_problem
        assert f"0.5: {example}." in finding.text


@pytest.mark.parametrize(("n_crashes", "problems"), [(0, []), (1, ["2 of"]), (3, ["6 of"])])
def test_a_failure_that_is_meant_hides_no_crash_in_the_chains(sound, n_crashes, problems):
    failed_once = np.zeros((2, 500), int)
    failed_once[:, 7] = 1
    stats = stats_of(n_failures=3 * failed_once, n_crashes=n_crashes * failed_once)
    findings = verdict.of_trace(with_failures(sound, "-inf"), WELL_MIXED, stats, {})
    assert [finding.text[:4] for finding in findings if finding.is_problem] == problems
    assert "zero density" in topics(findings)


def test_a_trace_that_does_not_count_crashes_has_every_failure_taken_for_one(sound):
    [finding] = verdict.of_trace(
        sound, WELL_MIXED, stats_of(n_failures=np.eye(2, 500, dtype=int)), {}
    )
    assert finding.is_problem
    assert finding.text.startswith("2 of the chains' calls failed")
    assert "One, at" not in finding.text


@pytest.mark.parametrize("is_problem", [False, True], ids=["scattered", "in a region"])
def test_failed_jobs_are_a_problem_once_they_form_a_region(sound, is_problem):
    draws = sound.q.pooled_draws(80, np.random.default_rng(0))
    is_lost = draws[:, 0] > np.quantile(draws[:, 0], 0.8) if is_problem else np.arange(80) < 16
    jobs = [
        Evaluation(x, -np.inf, Run(x, None, (), None, "NaN", 0.0, "given"))
        if lost
        else sound.evaluations[-1]._replace(run=replace(sound.evaluations[-1].run, inputs=x))
        for x, lost in zip(draws, is_lost, strict=True)
    ]
    [finding] = verdict.of_exploration(replace(sound, evaluations=Evaluations(jobs)))
    assert finding.is_problem == is_problem


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"n_divergences": 10}, []),
        ({"n_divergences": 11}, ["divergences"]),
        ({"unmoved": ["k"]}, ["unmoved"]),
    ],
)
def test_many_divergences_and_a_variable_that_never_moved_are_problems(change, expected):
    findings = verdict.of_trace(None, WELL_MIXED._replace(**change), stats_of(), {})
    assert topics(finding for finding in findings if finding.is_problem) == expected


@pytest.mark.parametrize(("columns", "expected"), [([], []), ([1], ["x"]), ([0, 1], ["x"])])
def test_a_part_of_a_variable_that_should_move_and_does_not(sound, columns, expected):
    x = np.random.default_rng(0).normal(size=(2, 50, 2))
    x[..., columns] = [[[0.1]], [[0.2]]]
    assert Mixing.of({"x": x}, {"acceptance_rate": x[..., 0]}, sound.q).unmoved == expected


@pytest.mark.parametrize(("stay", "expected"), [(1, []), (2, []), (10, ["stuck"])])
def test_with_a_tolerance_the_places_where_chains_wait_must_be_settled(sound, stay, expected):
    stats = stats_of(error_bound=np.zeros((2, 500)), tolerance=np.full((2, 500), 0.01))
    stats["lp"][:, :100] //= stay
    assert topics(verdict.of_trace(sound, WELL_MIXED, stats, {})) == expected


@pytest.mark.parametrize(
    ("noise", "longest_allowed", "cause"),
    [(0.0, 49, "surrogate is poor there"), (1.0, 224, "poor there"), (2.0, 224, "more particles")],
)
def test_a_chain_may_stand_still_for_longer_under_noise(sound, noise, longest_allowed, cause):
    def findings(n_still):
        lp = stats_of()["lp"]
        lp[1, 100 : 100 + n_still] = -1
        return list(verdict.of_chains(lp, 0 * lp, with_emulator(sound, noise=noise)))

    assert findings(longest_allowed) == []
    [finding] = findings(longest_allowed + 1)
    assert f"not moved for {longest_allowed + 1} draws" in finding.text
    assert cause in finding.text


def test_beside_another_step_the_first_log_density_is_read(sound):
    lp = np.stack([np.zeros((2, 500)), stats_of()["lp"]], axis=-1)
    [finding] = verdict.of_trace(sound, WELL_MIXED, stats_of(lp=lp), {})
    assert "not moved for 500 draws" in finding.text


@pytest.mark.parametrize(
    ("error", "noise", "expected"), [(0.9, 0, []), (-1.1, 0, ["surrogate"]), (2.1, 0.5, [])]
)
def test_a_large_error_at_the_proposals_is_named_unless_it_is_noise(sound, error, noise, expected):
    errors = np.resize([error, error, -np.inf, np.nan], (2, 500))
    exploration = with_emulator(sound, noise=noise)
    findings = verdict.of_trace(exploration, WELL_MIXED, stats_of(surrogate_error=errors), {})
    assert topics(findings) == expected


@pytest.mark.parametrize(
    ("spread", "shift", "growth", "n_draws", "drifts"),
    [
        (0.2, 0.0, 1, 400, False),
        (0.2, 0.25, 1, 400, False),
        (0.2, 0.4, 1, 400, True),
        (0.2, 0.4, 1, 198, False),
        (0.2, 0.0, 3, 400, False),
        (0.2, 0.0, 5, 400, True),
        (0.0, 0.04, 1, 400, False),
        (0.0, 0.06, 1, 200, True),
    ],
)
def test_drift_is_a_change_beyond_the_errors_own_spread(
    sound, spread, shift, growth, n_draws, drifts
):
    errors = spread * np.resize([-1.0, 0.0, 1.0], (2, n_draws))
    errors[1, n_draws // 2 :] = shift + growth * errors[1, n_draws // 2 :]
    findings = verdict.of_chains(stats_of()["lp"][:, :n_draws], errors, sound)
    assert topics(findings) == ["simulator"] * drifts


def test_a_new_surrogate_in_a_campaigns_next_round_is_no_drift(sound):
    validations = np.repeat([[4, 7]] * 2, 250, axis=1)
    assert not [*verdict.of_chains(stats_of()["lp"], (validations - 5.5) / 5, sound, validations)]


@pytest.mark.parametrize(("last", "expected"), [(0.015, []), (0.017, ["tolerance"])])
def test_the_chains_last_bounds_are_pooled_and_held_to_the_tolerance(sound, last, expected):
    bounds = np.ones((2, 500))
    bounds[:, -1] = 0.005, last
    stats = stats_of(error_bound=bounds, tolerance=np.full((2, 500), 0.0105))
    assert topics(verdict.of_trace(sound, WELL_MIXED, stats, {})) == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ess": np.nan}, "too short to judge"),
        ({"ess": 399}, "x has an ESS of 399. At this rate, 400 takes about 1,100 draws"),
        ({"ess": 40, "r_hat": 2.0}, "about 10,000 draws"),
        ({"r_hat": 1.011}, "R-hat 1.011"),
    ],
)
def test_chains_that_have_not_mixed(change, words):
    [finding] = verdict.of_trace(None, WELL_MIXED._replace(**change), stats_of(), {})
    assert finding.is_problem
    assert words in finding.text


@pytest.mark.parametrize(
    ("attrs", "words"),
    [({}, "not audited"), ({"audit_verdict": "It failed.", "audit_passed": 0}, "It failed.")],
)
def test_approximate_draws_need_an_audit_that_passed(sound, attrs, words):
    [finding] = verdict.of_trace(sound, None, {}, attrs)
    assert finding.is_problem
    assert words in finding.text


def test_root_causes_come_first_and_silence_the_advice_to_draw_more(sound):
    flawed = replace(sound, gradient_fault="is zero")
    drifting = stats_of(surrogate_error=np.resize(np.repeat([0.0, 1.0], 250), (2, 500)))
    assert topics(verdict.of_trace(flawed, SLOW, stats_of(), {})) == ["gradient", "mixing"]
    assert topics(verdict.of_trace(flawed, SLOW, drifting, {})) == ["simulator", "gradient"]
    assert topics(verdict.of_trace(replace(sound, search_status=CUT_SHORT), None, {}, {})) == [
        "search"
    ]


def test_a_topic_is_raised_once_in_its_first_words(sound):
    stats = stats_of(surrogate_error=np.full((2, 500), 5.0))
    [finding] = verdict.of_trace(replace(sound, validations=[]), WELL_MIXED, stats, {})
    assert "unknown amount" in finding.text


def test_terminal_codes_are_not_printed():
    assert str(verdict.Finding("failures", "too \x1b[2Jstiff")) == "too ?[2Jstiff"
