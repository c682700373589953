"""Posteriors that are not one round hill: separate modes, heavy tails and a bend."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from pymc_gphmc import GPHMCWarning
from tests.factorised import Factorised, Flat, Normal, explored
from tests.support import (
    LIMIT,
    assert_moments,
    audited,
    free_draws,
    gphmc,
    sample,
    standard_errors,
)


def two_modes(log_odds, **options):
    """Modes at x[0] = -1.5 and 1.5, some 40 standard deviations apart. The prior cancels."""
    prior = Normal(0.0, 1.5)
    left = Normal([-1.5, 0.5], 0.1)
    right = Normal([1.5, -0.5], 0.05)

    def loglik(x):
        log_prior, on_left, on_right = (each(x[None])[0][0] for each in (prior, left, right))
        return np.logaddexp(on_left, on_right + log_odds) - log_prior

    return Factorised(loglik, prior, **options)


def test_every_chain_visits_unequal_modes_in_proportion(caplog):
    surrogate = explored(two_modes(np.log(1 / 4)))
    is_light = sample(gphmc(surrogate), 500).posterior["x"].values[..., 0] > 0
    assert surrogate.n_modes == 2
    assert "found 2 modes" in caplog.text
    assert abs(standard_errors(is_light, 0.2)) < LIMIT
    assert (np.diff(is_light, axis=1).sum(axis=1) > 100).all()


@pytest.mark.slow
def test_a_poor_mode_does_not_trap_a_search_that_starts_in_it():
    surrogate = explored(two_modes(-40, initial=[1.5, -0.5]))
    assert surrogate.n_modes == 1
    assert_moments(free_draws(surrogate, 200), [-1.5, 0.5], 0.1)


@pytest.mark.slow
def test_a_start_on_the_lesser_optimum_hides_no_mode():
    def wells(x):
        [x] = x
        return np.logaddexp(np.log(0.8) - 40 * (x - 1.5) ** 2, np.log(0.2) - 40 * (x + 1.5) ** 2)

    surrogate = explored(Factorised(wells, Normal(0, 3), size=1, initial=[-1.5]))
    assert abs(standard_errors(free_draws(surrogate, 500)[..., 0] > 0, 0.8)) < LIMIT


def four_corners():
    return Factorised(lambda x: -20 * np.sum((np.abs(x) - [1, 2]) ** 2), Normal(0.3, 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
def test_the_search_goes_on_while_it_finds_new_modes():
    assert explored(four_corners()).n_modes == 4


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_calls": 90}, {"starts": 3}], ids=str)
def test_a_search_that_ends_while_it_finds_new_modes_fails_its_audit(limit):
    with pytest.warns(GPHMCWarning, match="(better|best) mode.*max_calls"):
        surrogate = explored(four_corners(), **limit)
    assert not audited(surrogate, 10).passed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_refining_continues_a_search_that_was_cut_short():
    surrogate = explored(four_corners(), max_calls=60)
    assert surrogate.n_modes < 4
    surrogate.refine(max_calls=900, progressbar=False)
    # Walkers that crossed between corners on the first, poor fit count those as one mode.
    shares = expit(0.15 * np.array([1, 2]))
    assert np.abs(standard_errors(free_draws(surrogate, 1000) > 0, shares)).max() < LIMIT
    assert audited(surrogate, 20).passed


def student(rows):
    """A likelihood with three degrees of freedom."""
    return -2 * np.log1p(rows**2 / 3).sum(axis=1), -4 * rows / (3 + rows**2)


def as_simulator(function, likelihood):
    return Factorised(function, Flat(), likelihood)


def as_loglik(function, likelihood):
    return Factorised(lambda x: likelihood(function(x)[None])[0][0], Flat())


@pytest.mark.slow
@pytest.mark.parametrize("form", [as_simulator, as_loglik])
def test_heavy_tails(form):
    x = sample(gphmc(explored(form(np.negative, student))), 600).posterior["x"].values
    assert_moments(stats.norm.ppf(stats.t(3).cdf(x)), 0.0, 1.0, min_ess=300)


@pytest.mark.slow
@pytest.mark.parametrize("form", [as_simulator, as_loglik])
def test_a_bend(form):
    def straighten(x):
        return np.stack([x[..., 0], (x[..., 1] - x[..., 0] ** 2) / 0.3], axis=-1)

    x = sample(gphmc(explored(form(straighten, Normal(0, 1)))), 600).posterior["x"].values
    assert_moments(straighten(x), 0.0, 1.0, min_ess=300)


@pytest.mark.slow
def test_a_ridge_is_followed_after_it_has_turned():
    """Along this helix the first parameter keeps its prior."""

    def misfit(x):
        return x[1:] - [np.cos(1.5 * x[0]), np.sin(1.5 * x[0])]

    helix = Factorised(misfit, Normal(0, 1), Normal(0, 0.05), size=3)
    assert 0.85 < free_draws(explored(helix, max_calls=500))[..., 0].std() < 1.15
