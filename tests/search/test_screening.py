"""Nothing stands in for the search: not earlier runs, a level's neighbours or a small budget."""

import numpy as np
import pymc as pm
import pytest
from scipy.special import softmax
from scipy.stats import poisson

from pymc_gphmc import GPHMCWarning, blackbox, explore
from pymc_gphmc.common.errors import ResultError
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.search import screening
from pymc_gphmc.state.prior import Prior
from tests.benchmarks.suites import paper
from tests.factorised import Factorised, Normal, explored, true_density_of
from tests.linear import linear_factorised, predict, traced_model
from tests.support import LIMIT, SEED, free_draws, standard_errors


def folded(size):
    """The first parameter has a mode at each of -1.5 and 1.5."""
    return Factorised(lambda x: np.r_[abs(x[0]), x[1:]], Normal(0, 1), Normal(1.5, 0.1), size=size)


def one_sided(size, n):
    inputs = np.random.default_rng(SEED).normal(size=(n, size))
    inputs[:, 0] = np.abs(inputs[:, 0])
    return inputs


@pytest.mark.parametrize("size", [1, 12])
def test_runs_stand_for_draws_only_where_they_cover_the_prior(size):
    prior = Prior.of(folded(size), np.random.default_rng(0))
    uncovered_draws = screening.uncovered_draws(prior, one_sided(size, 2000), 128)
    first = prior.draws[:128, 0]
    assert set(np.flatnonzero(first < -0.1)) <= set(uncovered_draws)
    assert len(uncovered_draws) < 1.2 * np.sum(first < 0)


def test_many_runs_around_one_mode_hide_no_other():
    runs = true_density_of(folded(3))(Batch(one_sided(3, 300), "search")).runs
    draws = free_draws(explored(folded(3), known=runs))
    assert abs(standard_errors(draws[..., 0] > 0, 0.5)) < LIMIT


def test_a_fit_to_runs_alone_says_if_they_leave_out_part_of_the_prior():
    runs = true_density_of(folded(2))(Batch(one_sided(2, 150), "search")).runs
    with pytest.warns(GPHMCWarning, match="leave out much of the prior"):
        explored(folded(2), known=runs, max_calls=0)


@pytest.mark.slow
@pytest.mark.parametrize("order", range(2))
def test_every_category_is_tried_whatever_their_order(order):
    shifts = np.random.default_rng([SEED, order]).permutation([0.1, -0.2, *np.arange(2, 9)])
    chances = np.where(shifts == 0.1, 0.002, 1)  # No draw from the prior is likely to have it.
    with pm.Model():
        inputs = pm.Normal("x"), pm.Categorical("kind", chances / chances.sum())
        predicted = blackbox(lambda x, kind: np.array([x + shifts[int(kind)], x]), 2)(*inputs)
        pm.Normal("y", predicted, 0.04, observed=[0.1, 0.0])
        kinds = np.rint(free_draws(explore(rng=SEED, progressbar=False))[..., 1])
    x = np.linspace(-1, 1, 2001)[:, None]
    masses = chances * softmax(-(x**2) / 2 - ((x + shifts - 0.1) ** 2 + x**2) / 0.0032).sum(axis=0)
    shares = np.bincount(kinds.astype(int).ravel(), minlength=9) / kinds.size
    assert shares == pytest.approx(masses / masses.sum(), abs=0.01)


@pytest.mark.slow
def test_local_searches_step_along_counts_to_modes_that_no_draw_has():
    def total(x, m, n):
        return np.array([2 * m + 3 * n + x / 20, x])

    with pm.Model():
        inputs = pm.Normal("x"), pm.Poisson("m", 9), pm.Poisson("n", 9)
        pm.Normal("y", blackbox(total, 2)(*inputs), 0.1, observed=[45, 0])
        m = np.rint(free_draws(explore(rng=SEED, progressbar=False))[..., 1])
    levels = np.arange(0, 22, 3)
    masses = poisson.pmf(levels, 9) * poisson.pmf(15 - 2 * levels // 3, 9)
    assert [np.mean(m == each) for each in levels] == pytest.approx(masses / masses.sum(), abs=0.06)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_the_papers_case_gives_130_independent_draws_from_200_calls():
    calls, ess, _ = np.transpose([paper.measure(5 * SEED + i) for i in range(5)])
    assert calls.max() <= 200
    assert np.median(ess) >= 130


def test_a_small_budget_buys_a_good_fit_and_says_that_the_search_was_narrow():
    with pytest.warns(GPHMCWarning, match="too narrow to rule out"):
        assert explored(linear_factorised(), max_calls=30).error < 0.1


@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
def test_refining_does_not_make_a_wide_search_narrow():
    surrogate = explored(linear_factorised(), max_calls=130)
    assert surrogate.refine(0, rng=SEED + 1).exploration.search_status.is_complete


def test_a_refusal_hands_back_the_calls_that_came_before_it(counter):
    def stops_early(x):
        return predict(x)[: 3 if len(counter) < 20 else 2]

    with pytest.raises(ResultError, match="shape") as caught:
        explore(traced_model(counter.counting(stops_early)), progressbar=False)
    runs = caught.value.runs.isel(call=slice(19))
    np.testing.assert_allclose(runs["outputs"], predict(runs["inputs"].values))
    assert explore(traced_model(), runs=runs, max_calls=0, starts=1).error < 0.1
