"""What NUTS reports about its trajectories."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.nuts import MAX_DEPTH, nuts_step
from pymc_gphmc.mcmc.target import Target
from tests.mcmc.battery import FACTOR, PASSES, build_kernel, curved, exact_draws, move_all, wrong

DYNAMICS = Dynamics(np.eye(2), 0.5, 1)


def normal(positions):
    return -np.sum(positions**2, axis=1) / 2, -positions


def funnel(positions):
    """v has a standard deviation of 3, and x has one of exp(v)."""
    v, x = positions.T
    precision = np.exp(-2 * v)
    logp = -(v**2) / 18 - v - x**2 * precision / 2
    return logp, np.c_[x**2 * precision - v / 9 - 1, -x * precision]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_trajectories_diverge_in_the_neck_of_a_funnel(rng):
    start = np.c_[np.full(1000, -5.0), np.exp(-5) * rng.normal(size=1000)]
    with np.errstate(all="ignore"):
        end, logp, trajectory = nuts_step(start, Target(funnel), DYNAMICS, rng)
    assert trajectory.diverging.mean() > 0.95
    assert np.isfinite(np.c_[end, logp, trajectory.kinetic]).all()


def test_no_trajectory_diverges_on_a_normal(rng):
    *_, trajectory = nuts_step(rng.normal(size=(10_000, 2)), Target(normal), DYNAMICS, rng)
    assert not trajectory.diverging.any()


def test_a_trajectory_that_ends_at_a_wall_has_not_diverged(rng):
    def half_normal(positions):
        logp, force = normal(positions)
        return np.where(positions[:, 0] > 0, logp, -np.inf), force

    start = np.abs(rng.normal(size=(1000, 2)))
    with np.errstate(all="ignore"):
        end, _, trajectory = nuts_step(start, Target(half_normal), DYNAMICS, rng)
    assert (end[:, 0] > 0).all()
    assert not trajectory.diverging.any()


def test_resampling_does_not_clear_a_divergence(rng):
    kernel = build_kernel(lambda positions: tuple(1e4 * each for each in normal(positions)))
    ends = move_all(kernel, kernel.stay(exact_draws(200, rng)), rng)
    assert all(end.diverging for end in ends)


@pytest.mark.parametrize(
    "target", [Target(curved), Target(wrong, lambda position, logp: curved(position)[0])]
)
def test_the_energy_is_that_of_the_state_drawn(target, rng):
    end, logp, trajectory = nuts_step(exact_draws(20_000, rng), target, Dynamics(FACTOR, 1, 1), rng)
    assert_allclose(logp, curved(end)[0])
    assert stats.kstest(2 * trajectory.kinetic, stats.chi2(2).cdf).pvalue > PASSES


def test_the_kinetic_energy_is_what_the_trajectory_left(rng):
    """A fresh chi-squared would pass the test above, but could not pay for the climb."""
    start = exact_draws(2000, rng)
    _, logp, trajectory = nuts_step(start, Target(curved), Dynamics(FACTOR, 0.05, 1), rng)
    at_launch = trajectory.kinetic - logp + curved(start)[0]
    assert stats.kstest(2 * at_launch, stats.chi2(2).cdf).pvalue > PASSES


def test_a_trajectory_that_never_turns_stops_at_the_greatest_depth(rng):
    calls = []

    def flat(positions):
        calls.append(len(positions))
        return np.zeros(len(positions)), np.zeros_like(positions)

    *_, trajectory = nuts_step(np.zeros((3, 2)), Target(flat), DYNAMICS, rng)
    assert list(trajectory.n_steps) == [2**MAX_DEPTH - 1] * 3
    assert calls == [3] * 2**MAX_DEPTH
