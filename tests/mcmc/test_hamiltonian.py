"""The properties of a step on which the Metropolis test of a trajectory rests."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc.mcmc.hamiltonian import Dynamics, PhasePoint, energy, rotation
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.target import Target
from tests.mcmc.battery import FACTOR, curved, swirling


def flow(points, density, step_size=0.1, n_steps=20):
    """Rows of (position, momentum), moved along their trajectories."""
    phase = PhasePoint(points[:, :2], points[:, 2:], *density(points[:, :2]))
    for _ in range(n_steps):
        phase = rotation(phase, density, FACTOR, step_size)
    return np.c_[phase.position, phase.momentum]


@pytest.fixture
def points():
    return np.random.default_rng(0).normal(size=(20, 4))


@pytest.mark.parametrize("density", [curved, swirling])
class TestForAnyForce:
    def test_it_is_reversible(self, points, density):
        flip = np.array([1, 1, -1, -1])
        assert_allclose(flow(flow(points, density) * flip, density) * flip, points, atol=1e-10)

    def test_it_preserves_volume(self, points, density):
        columns = [flow(points + h, density) - flow(points - h, density) for h in 1e-6 * np.eye(4)]
        assert_allclose(np.linalg.det(np.stack(columns, axis=-1) / 2e-6), 1, atol=1e-6)


def test_it_is_exact_for_the_normal_of_its_metric(points):
    whiten = np.linalg.inv(FACTOR)

    def normal(positions):
        white = positions @ whiten.T
        return -np.sum(white**2, axis=1) / 2, -white @ whiten

    assert_allclose(flow(points, normal, 2 * np.pi / 5, n_steps=5), points, atol=1e-12)


def test_the_energy_error_is_of_second_order(points):
    def total(points):
        return energy(PhasePoint(points[:, :2], points[:, 2:], *curved(points[:, :2])))

    errors = [total(flow(points, curved, 1 / n, n)) - total(points) for n in (50, 100)]
    assert np.linalg.norm(errors[0]) / np.linalg.norm(errors[1]) == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(
    ("step_size", "jitter", "bonus", "is_reported"),
    [(1.0, 2, 0, True), (1.0, 512, 0, False), (1.0, 2, 5000, False)],
    ids=["all steps too long", "short steps are stable", "walkers that only a reshaping holds"],
)
def test_a_divergence_is_reported_only_if_it_shows_a_barrier(step_size, jitter, bonus, is_reported):
    def narrow(positions):
        return -np.sum((100 * positions) ** 2, axis=1) / 2, -(100**2) * positions

    target = Target(narrow, lambda positions, logp: logp + bonus)
    dynamics = Dynamics(np.eye(2), step_size, 6, jitter)
    kernel = TransitionKernel(target, [dynamics], None, 0, np.zeros(0, int))
    rng = np.random.default_rng(0)
    starts = rng.normal(0, 0.01, (200, 2))
    assert kernel.sweep(target.at(starts), rng)[1].diverging.mean() > 0.3
    assert kernel.move(starts, rng).diverging.any() == is_reported
