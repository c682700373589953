"""Walkers learn moves that suit the mass, wherever they started."""

import numpy as np
import pytest

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.target import Target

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
