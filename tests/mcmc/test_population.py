"""Walkers learn moves that suit the mass, wherever they started."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import Target
from tests.support import SEED

N_EFFECTS = 9


def funnel(positions):
    """The log of the effects' spread is standard normal. The peak is at -9, and holds no mass."""
    log_spread, effects = positions[:, :1], positions[:, 1:]
    pulls = effects * np.exp(-2 * log_spread)
    squares = np.sum(effects * pulls, axis=1, keepdims=True)
    logp = -(log_spread**2 + squares) / 2 - N_EFFECTS * log_spread
    return logp[:, 0], np.c_[squares - log_spread - N_EFFECTS, -pulls]


@pytest.mark.parametrize("seed", range(3))
@sampler_arithmetic()
def test_walkers_leave_the_neck_of_a_funnel(seed):
    rng, target, size = np.random.default_rng(seed), Target(funnel), N_EFFECTS + 1
    bulk = Population.gaussian(np.zeros(size), 0.0, np.eye(size), np.ones(size, bool), rng)
    peak = np.r_[-9.0, np.zeros(N_EFFECTS)]
    neck = target.at(rng.normal(peak, np.r_[0.3, np.full(N_EFFECTS, np.exp(-9))], (128, size)))
    walkers = bulk.mixed_with(neck, 0.35, rng).equilibrated(target, rng)
    assert walkers.dynamics.step_size < 0.01
    walkers = walkers.finalised(target, rng)
    assert walkers.draws.position[:, 0].min() > -6
    assert walkers.dynamics.step_size > 0.05


def sheet(positions):
    """Two uniform parameters, as log odds, whose sum is fixed to 0.1% of its range."""
    shares = expit(positions)
    miss = (shares.sum(axis=1, keepdims=True) - 0.5) / 0.002
    logp = np.log(shares * (1 - shares)).sum(axis=1) - miss[:, 0] ** 2 / 2
    return logp, 1 - 2 * shares - miss / 0.002 * shares * (1 - shares)


@np.errstate(all="ignore")
def test_a_box_flattens_a_sheet_that_log_odds_bend():
    rng = np.random.default_rng(SEED)
    both = np.ones(2, bool)
    share = rng.uniform(0.01, 0.49, 1024)
    draws = Target(sheet).at(logit(np.c_[share, 0.5 - share]))
    start = Population.gaussian(np.zeros(2), 0.0, np.eye(2), both, rng).mixed_with(draws, 1, rng)
    boxed, bent = (start.equilibrated(Target(sheet, bounded=mask), rng) for mask in (both, None))
    assert boxed.dynamics.box
    assert boxed.dynamics.step_size > 3 * bent.dynamics.step_size
    first = expit(boxed.adapted(Target(sheet, bounded=both), 16, 1, rng).draws.position[:, 0])
    assert stats.kstest(first[-128:], stats.uniform(0, 0.5).cdf).pvalue > 1e-3


def walled(positions):
    """A standard normal that turns 25 times as narrow beyond x = 4, where no draws are."""
    beyond = 25 * np.maximum(positions - 4, 0)
    return -np.sum(positions**2 + beyond**2, axis=1) / 2, -positions - 25 * beyond


def test_steps_are_shortened_for_a_stiff_part_that_only_the_walkers_have_reached():
    rng = np.random.default_rng(SEED)
    population = Population.gaussian(np.zeros(1), 0.0, np.eye(1) / 10, np.ones(1, bool), rng)
    population = replace(population, dynamics=population.dynamics._replace(factor=np.eye(1)))
    near, far = (
        population.stabilised(np.full((64, 1), place), Target(walled), rng) for place in (0, 4.5)
    )
    assert near.dynamics.jitter == population.dynamics.jitter < far.dynamics.jitter
