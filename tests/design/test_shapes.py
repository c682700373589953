"""Posteriors that are not one round hill: separate modes, heavy tails and a bend."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_gphmc import GPHMC, GPHMCWarning, explore, report
from tests.support import LIMIT, Opaque, assert_moments, sample, standard_errors

FORMS = pytest.mark.parametrize("emulate", [None, "loglik"], ids=["simulator", "loglik"])


def two_modes(log_odds):
    """Modes at x[0] = -1.5 and 1.5, some 40 standard deviations apart."""
    centres = np.array([[-1.5, 0.5], [1.5, -0.5]])

    def loglik(x):
        each = stats.norm.logpdf(x, centres, [[0.1], [0.05]]).sum(axis=1)
        return np.logaddexp(each[0], each[1] + log_odds)

    with pm.Model() as model:
        pm.Potential("loglik", Opaque(loglik)(pm.Uniform("x", -3, 3, shape=2)))
    return model


def test_every_chain_visits_unequal_modes_in_proportion(caplog):
    with two_modes(np.log(1 / 4)):
        step = GPHMC(progressbar=False)
        is_light = sample(step, 500).posterior["x"].values[..., 0] > 0
    assert step.surrogate.n_modes == 2
    assert "found 2 modes" in caplog.text
    assert abs(standard_errors(is_light, 0.2)) < LIMIT
    assert (np.diff(is_light, axis=1).sum(axis=1) > 100).all()


def four_corners():
    with pm.Model() as model:
        loglik = Opaque(lambda x: -20 * np.sum((np.abs(x) - [1, 2]) ** 2))
        pm.Potential("loglik", loglik(pm.Normal("x", 0.3, 2, shape=2)))
    return model


@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
def test_the_search_goes_on_while_it_finds_new_modes():
    assert explore(four_corners(), progressbar=False).n_modes == 4


@pytest.mark.parametrize("limit", [{"max_calls": 90}, {"starts": 3}], ids=str)
def test_a_search_that_ends_while_it_finds_new_modes_is_not_ok(limit):
    with pytest.warns(GPHMCWarning, match="(better one|best mode).*max_calls"):
        surrogate = explore(four_corners(), progressbar=False, **limit)
    with pytest.warns(GPHMCWarning, match="audit failed"):
        result = report(surrogate.sample(10, audit=10), surrogate)
    assert not result.ok
    assert "xact" not in " ".join(result.advice)


def test_a_poor_mode_does_not_trap_a_search_that_starts_in_it():
    surrogate = explore(two_modes(-40), initvals={"x": [1.5, -0.5]}, progressbar=False)
    assert surrogate.n_modes == 1
    assert_moments(surrogate.sample(200, random_seed=1).posterior["x"], [-1.5, 0.5], 0.1)


@FORMS
def test_heavy_tails(emulate):
    with pm.Model():
        pm.StudentT("y", 3, mu=Opaque(np.negative, [2])(pm.Flat("x", shape=2)), observed=[0, 0])
        x = sample(GPHMC(emulate=emulate, progressbar=False), 600).posterior["x"].values
    assert_moments(stats.norm.ppf(stats.t(3).cdf(x)), 0.0, 1.0, min_ess=300)


@FORMS
def test_a_bend(emulate):
    def straighten(x):
        return np.stack([x[..., 0], (x[..., 1] - x[..., 0] ** 2) / 0.3], axis=-1)

    with pm.Model():
        pm.Normal("y", Opaque(straighten, [2])(pm.Flat("x", shape=2)), observed=[0, 0])
        x = sample(GPHMC(emulate=emulate, progressbar=False), 600).posterior["x"].values
    assert_moments(straighten(x), 0.0, 1.0, min_ess=300)


def test_a_start_on_the_lesser_optimum_hides_no_mode():
    def wells(x):
        return np.logaddexp(np.log(0.8) - 40 * (x - 1.5) ** 2, np.log(0.2) - 40 * (x + 1.5) ** 2)

    with pm.Model():
        pm.Potential("loglik", Opaque(wells)(pm.Normal("x", 0, 3)))
        draws = explore(initvals={"x": -1.5}, progressbar=False).sample(500, random_seed=1)
    assert abs(standard_errors(draws.posterior["x"] > 0, 0.8)) < LIMIT


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_refining_continues_a_search_that_was_cut_short():
    surrogate = explore(four_corners(), max_calls=60, progressbar=False)
    assert surrogate.n_modes < 4
    surrogate.refine(max_calls=900, progressbar=False)
    assert surrogate.n_modes == 4
    assert surrogate.sample(10, audit=20, random_seed=1).posterior.attrs["audit_passed"]


def test_a_flat_direction_is_followed_to_its_bounds():
    with pm.Model():
        x = pm.Uniform("x", -5, 5, shape=2)
        pm.Normal("y", Opaque(lambda x: x[0] + 0.5 * np.tanh(4 * x[1]))(x), 0.05, observed=0.0)
        x = sample(GPHMC(progressbar=False), 400).posterior["x"].values
    assert_moments(x[..., 1], 0.0, 10 / 12**0.5, min_ess=200)


def test_a_ridge_is_followed_after_it_has_turned():
    """Along this helix the first parameter keeps its prior."""

    def misfit(x):
        return x[1:] - [np.cos(1.5 * x[0]), np.sin(1.5 * x[0])]

    with pm.Model():
        pm.Normal("y", Opaque(misfit, [2])(pm.Normal("x", shape=3)), 0.05, observed=[0, 0])
        draws = explore(max_calls=500, progressbar=False).sample(250, audit=20, random_seed=1)
    assert 0.85 < draws.posterior["x"].values[..., 0].std() < 1.15
