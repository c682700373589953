"""The two properties of leapfrog on which the Metropolis test of a trajectory rests."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pymc_gphmc.mcmc.hamiltonian import Dynamics, Phase, hmc_step, kinetic_energy, leapfrog
from pymc_gphmc.mcmc.target import Target

FACTOR = np.array([[1.0, 0.0], [0.6, 0.5]])


def curved(positions):
    """x is standard normal, and so is y - sin(x)."""
    x, y = positions.T
    residual = y - np.sin(x)
    return -(x**2 + residual**2) / 2, np.c_[residual * np.cos(x) - x, -residual]


def swirling(positions):
    """The same density, with a force that is the gradient of nothing."""
    logp, force = curved(positions)
    return logp, force + 0.3 * positions[:, ::-1] * [1, -1]


def flow(points, density, step_size=0.1, n_steps=20):
    """Rows of (position, momentum), moved along their trajectories."""
    phase = Phase(points[:, :2], points[:, 2:], *density(points[:, :2]))
    for _ in range(n_steps):
        phase = leapfrog(phase, density, FACTOR, step_size)
    return np.c_[phase.position, phase.momentum]


@pytest.fixture
def points():
    return np.random.default_rng(0).normal(size=(20, 4))


@pytest.mark.parametrize("density", [curved, swirling])
class TestForAnyForce:
    def test_leapfrog_is_reversible(self, points, density):
        flip = np.array([1, 1, -1, -1])
        assert_allclose(flow(flow(points, density) * flip, density) * flip, points, atol=1e-10)

    def test_leapfrog_preserves_volume(self, points, density):
        columns = [flow(points + h, density) - flow(points - h, density) for h in 1e-6 * np.eye(4)]
        assert_allclose(np.linalg.det(np.stack(columns, axis=-1) / 2e-6), 1, atol=1e-6)

    def test_a_transition_keeps_the_density(self, density):
        rng, target = np.random.default_rng(1), Target(density)
        x, residual = rng.normal(size=(2, 20_000))
        start = target.at(np.c_[x, residual + np.sin(x)])
        end, trajectory = hmc_step(start, target, Dynamics(FACTOR, 1.2, 3, jitter=1.5), rng)
        assert 0.3 < trajectory.acceptance_rate.mean() < 0.9
        x, y = end.position.T
        assert stats.kstest(np.r_[x, y - np.sin(x)], "norm").pvalue > 1e-4


def test_the_energy_error_is_of_second_order(points):
    def energy(points):
        return kinetic_energy(points[:, 2:]) - curved(points[:, :2])[0]

    errors = [energy(flow(points, curved, 1 / n, n)) - energy(points) for n in (50, 100)]
    assert np.linalg.norm(errors[0]) / np.linalg.norm(errors[1]) == pytest.approx(4, rel=0.02)
