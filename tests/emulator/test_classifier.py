"""The classifier of failures: its inference, and its doubt where no call has been."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm, ortho_group, skewnorm

from pymc_gphmc.emulator.classifier import fit_classifier, log_chance
from pymc_gphmc.emulator.probit import fit_probit


def chance(classifier, features):
    return np.exp(log_chance(classifier, np.array(features, dtype=float)))


def test_probit_regression_is_exact_for_orthogonal_rows():
    slopes, axes = np.array([0.5, -3.0, 40.0]), ortho_group.rvs(3, random_state=0)
    fit = fit_probit(np.abs(slopes)[:, None] * axes, slopes > 0)
    covariance = axes @ fit.factor @ fit.factor.T @ axes.T
    assert_allclose(axes @ fit.mean, skewnorm.mean(slopes))
    assert_allclose(covariance, np.diag(skewnorm.var(slopes)), atol=1e-7)
    assert_allclose(fit.log_evidence, 3 * np.log(0.5))


@pytest.mark.parametrize("noise", [0, 3], ids=["separable", "overlapping"])
def test_the_probit_mean_and_evidence_agree_with_quadrature(noise):
    rng = np.random.default_rng(0)
    design = rng.normal(0, 3, (30, 2))
    labels = design @ [1, -0.5] + noise * rng.normal(size=30) > 0
    axis, step = np.linspace(-6, 6, 401, retstep=True)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    likelihood = norm.cdf(grid @ design.T * np.where(labels, 1, -1)).prod(axis=1)
    mass = likelihood * norm.pdf(grid).prod(axis=1) * step**2
    sd = np.sqrt(np.diag(np.cov(grid.T, aweights=mass, bias=True)))

    fit = fit_probit(design, labels)
    assert_allclose((fit.mean - mass @ grid / mass.sum()) / sd, 0, atol=0.05)
    assert_allclose(fit.log_evidence, np.log(mass.sum()), atol=0.1)


@pytest.mark.parametrize("is_good", [True, False])
def test_calls_that_are_all_alike_need_no_barrier(is_good):
    assert fit_classifier(np.eye(3), np.full(3, is_good)) is None


@pytest.mark.parametrize("seed", range(5))
def test_a_gap_between_good_and_failed_calls_is_not_fenced_off(seed):
    features = np.random.default_rng(seed).normal(size=(150, 2))
    features = features[np.abs(features[:, 0]) > 0.5]
    classifier = fit_classifier(features, features[:, 0] < 0)
    good, doubtful, failed = chance(classifier, [[-1, 0], [0.2, 0], [1, 0]])
    assert good > 0.95
    assert doubtful > 0.1
    assert failed < 0.05


def test_a_hole_is_fenced_off():
    features = np.random.default_rng(0).normal(size=(200, 2))
    classifier = fit_classifier(features, np.linalg.norm(features, axis=1) > 0.7)
    inside, *around = chance(classifier, [[0, 0], [1.2, 0], [-1.2, 0], [0, 1.2], [0, -1.2]])
    assert inside < 0.05
    assert min(around) > 0.95


def test_failures_with_no_pattern_fence_nothing_off():
    rng = np.random.default_rng(0)
    features, is_good = rng.normal(size=(200, 3)), rng.random(200) < 0.8
    assert fit_classifier(features, is_good) is None
