"""What the search saves on its way to the posterior, and what it finds beside it."""

from dataclasses import replace

import numpy as np
import pytest

from pymc_gphmc import GPHMCWarning
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.search.local_model import Spline, regression_model
from pymc_gphmc.search.screening import ranked_starts
from pymc_gphmc.state.local_search import LocalSearch
from pymc_gphmc.state.prior import Prior
from tests.benchmarks.problems.wells import PRIOR_SD, Wells
from tests.factorised import Factorised, Normal, explored, true_density_of
from tests.linear import linear_factorised, predict
from tests.support import SEED, assert_moments, free_draws, slopes

COVARIANCE = 0.01 * (0.8 + 0.2 * np.eye(6))


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
@pytest.mark.parametrize(("start", "max_calls"), [(0.1, 70), (4.0, 300)], ids=["typical", "far"])
def test_one_start_is_enough_for_a_log_likelihood(start, max_calls):
    correlated = Factorised(
        lambda x: -x @ np.linalg.solve(COVARIANCE, x) / 2,
        Normal(0, 10),
        size=6,
        initial=start * np.array([1, 0.5, 1, 1.5, 0.3, 1]),
    )
    surrogate = explored(correlated, starts=1, max_calls=max_calls)
    n_searched = sum(run.phase == "search" for run in surrogate.exploration.evaluations.runs)
    # With no climb, it takes the start, the width twice along six axes, and a quadratic's 28 terms.
    assert (n_searched <= 1 + 2 * 2 * 6 + 28) == (start < 1)
    assert_moments(free_draws(surrogate), 0.0, 0.1)


def test_the_initial_point_leads_to_the_only_place_that_works():
    def fussy(x):
        return predict(x - 50) if np.abs(x - 50).max() < 10 else np.full(3, np.nan)

    assert explored(linear_factorised(fussy, prior=10, initial=[51, 49])).error < 0.1


def test_the_least_budget_cuts_the_search_short():
    with pytest.warns(GPHMCWarning, match="cut the search short"):
        assert explored(linear_factorised(), max_calls=10).n_calls == 10


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_the_search_ends_where_nothing_has_a_slope():
    surrogate = explored(Factorised(lambda x: 0.0, Normal(0, 1), size=1))
    assert surrogate.n_calls < 400
    assert_moments(free_draws(surrogate), 0.0, 1.0)


def test_runs_that_crowd_around_one_optimum_do_not_hide_the_foot_of_another():
    tops = np.array([[-1.0, 0.0], [1.0, 0.0]])
    factorised = Factorised(lambda x: -200 * np.sum((x - tops) ** 2, axis=1).min(), Normal(0, 1))
    rng = np.random.default_rng(SEED)
    prior = Prior.of(factorised, rng)
    foot = tops[1] + [0, 0.2]
    near_foot = foot + np.array([0.0, 0.05]) + rng.uniform(0, 0.01, (20, 2))
    positions = np.r_[[tops[0], foot], near_foot, rng.normal(tops[0], 0.05, (600, 2))]
    runs = true_density_of(factorised)(Batch(positions, ["search"] * len(positions)))
    known = replace(LocalSearch.at(tops[0], prior), centre=runs[runs.logp.argmax()])
    assert np.array_equal(ranked_starts(prior, runs, [known])[0].position, foot)


def test_a_spline_is_exact_for_a_linear_function_and_has_its_own_tangent():
    rng = np.random.default_rng(SEED)
    knots = np.r_[np.zeros((1, 3)), rng.normal(size=(30, 3))]
    matrix = rng.normal(size=(3, 2))
    offsets = rng.normal(size=(5, 3))
    weights = rng.uniform(0.1, 1, len(knots))
    straight = Spline.fit(knots, knots @ matrix, weights)
    np.testing.assert_allclose(straight(offsets), offsets @ matrix)
    bent = Spline.fit(knots, np.sin(knots @ matrix), weights)
    np.testing.assert_allclose(bent.tangent()(1e-6 * offsets), bent(1e-6 * offsets), atol=1e-10)


@pytest.mark.parametrize("link", [np.exp, np.negative], ids=["logs", "straight"])
def test_a_local_models_gradient_is_the_slope_of_its_density(link):
    factorised = Factorised(
        lambda x: link(predict(x) + np.sin(x[0]) / 9), Normal(0, 1), Normal(1, 1)
    )
    prior = Prior.of(factorised, np.random.default_rng(SEED))
    runs = true_density_of(factorised)(Batch(prior.draws[:30], "search"))
    model = regression_model(prior, runs[0], runs.runs, has_jacobian=False)
    steps = prior.draws[30:35] / 3
    assert model.in_logs == (link is np.exp)
    assert model(0 * steps)[0] == pytest.approx(runs[0].logp)
    np.testing.assert_allclose(model(steps)[1], slopes(lambda s: model(s)[0], steps), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
@pytest.mark.parametrize("number", range(6))
def test_a_small_budget_finds_every_well_or_says_that_it_may_not_have(number):
    wells = Wells(100 * SEED + number)
    factorised = Factorised(wells.loglik, Normal(0, PRIOR_SD), size=wells.dimension)
    exploration = explored(factorised, max_calls=60 * (wells.dimension + 2)).exploration
    shares = wells.shares(exploration.q.pooled_draws(1000, np.random.default_rng(SEED)))
    is_doubted = (
        exploration.search_status.is_cut_short or exploration.search_status.is_finding_modes
    )
    assert is_doubted or wells.masses[shares == 0].sum() < 0.02
