"""A linear-normal hierarchy, whose posterior is known in closed form."""

from copy import copy
from types import SimpleNamespace

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc import GPHMC, Surrogate, blackbox, explore, report
from pymc_gphmc.posterior.true_density import Batch
from tests.support import SEED, Counter, assert_moments, calls_made, sample

N_SUBJECTS = 8
DESIGN = np.array([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])  # an intercept and a slope, at three times
SPREAD = 0.3  # of the means' prior, and of the subjects around the means
NOISE = 0.2
DATA = np.random.default_rng(0).normal([0.4, 0.1, -0.2], 0.4, (N_SUBJECTS, 3))


def posterior():
    """The mean and the covariance of the two means, followed by every subject's two deviates."""
    shared = np.tile(DESIGN, (N_SUBJECTS, 1))
    own = SPREAD * np.kron(np.eye(N_SUBJECTS), DESIGN)
    design = np.c_[shared, own] / NOISE
    prior_precision = np.diag(np.r_[np.full(2, SPREAD**-2), np.ones(2 * N_SUBJECTS)])
    covariance = np.linalg.inv(prior_precision + design.T @ design)
    return covariance @ design.T @ DATA.ravel() / NOISE, covariance


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    counter = Counter(tmp_path_factory.mktemp("study") / "counter")
    one_subject = blackbox(counter.counting(lambda own: DESIGN @ own), 3)
    with pm.Model() as model:
        mean = pm.Normal("mean", 0, SPREAD, shape=2)
        own = mean + SPREAD * pm.Normal("z", shape=(N_SUBJECTS, 2))
        pm.Normal("y", pt.vectorize(one_subject, signature="(k)->(t)")(own), NOISE, observed=DATA)
        step = GPHMC(rng=SEED, progressbar=False)
        trace = sample(step, 150)
    return SimpleNamespace(model=model, step=step, trace=trace, n_invocations=len(counter))


def test_the_draws_meet_the_closed_form(study):
    mean, covariance = posterior()
    variables = study.trace.posterior
    draws = np.concatenate([variables["mean"], variables["z"].values.reshape(2, 150, -1)], axis=-1)
    assert_moments(draws, mean, np.sqrt(np.diag(covariance)))
    # The means trade off against the deviates, and only whitened draws show that.
    assert_moments((draws - mean) @ np.linalg.inv(np.linalg.cholesky(covariance)).T, 0.0, 1.0)


def test_it_is_learnt_in_few_calls_and_counted_honestly(study):
    result = report(study.trace, study.step.surrogate)
    assert study.step.surrogate.n_calls < 200
    assert study.trace.sample_stats["acceptance_rate"].mean() > 0.9
    assert result.invocations == study.n_invocations > 7 * calls_made(study.step, study.trace)
    assert "8 blocks" in result.facts["Structure"]


def test_subjects_with_the_same_arguments_count_as_one_invocation(study):
    surrogate = copy(study.step.surrogate)
    initial = surrogate.true_density(
        Batch(surrogate.true_density.factorisation.initial[None], "explore")
    )
    surrogate.exploration = surrogate.exploration.extended(initial)
    assert report(study.trace, surrogate).invocations == study.n_invocations + 1


def test_the_means_of_a_non_centred_population_mix(study):
    means = study.trace.posterior["mean"].values[..., 0]
    assert az.ess(means) > 0.5 * means.size


@pytest.mark.slow
def test_many_subjects_get_a_sparse_metric_which_is_saved(tmp_path):
    data = np.random.default_rng(0).normal(0, 0.4, (40, 3))
    everyone = blackbox(lambda own: own @ DESIGN.T, data.shape)
    with pm.Model():
        own = pm.Normal("mean", 0, SPREAD, shape=2) + SPREAD * pm.Normal("z", shape=(40, 2))
        pm.Normal("y", everyone(own), NOISE, observed=data)
        explore(rng=SEED, progressbar=False).save(tmp_path / "many.npz")
        surrogate = Surrogate.load(tmp_path / "many.npz")
        trace = sample(GPHMC(surrogate=surrogate))
    assert surrogate.exploration.q.modes[0].dynamics.factor.nnz <= 4 * 82
    scatter = SPREAD**2 * DESIGN @ DESIGN.T + NOISE**2 * np.eye(3)
    weights = np.linalg.solve(scatter, DESIGN).T
    covariance = np.linalg.inv(40 * weights @ DESIGN + np.eye(2) / SPREAD**2)
    mean = covariance @ weights @ data.sum(axis=0)
    assert_moments(trace.posterior["mean"], mean, np.sqrt(np.diag(covariance)), min_ess=300)


def test_blocks_are_saved(study, tmp_path):
    study.step.surrogate.save(tmp_path / "study.npz")
    old = study.step.surrogate.exploration.q
    new = Surrogate.load(tmp_path / "study.npz", study.model).exploration.q
    positions = old.modes[0].draws.position[-9:]
    assert_allclose(new.density.value(positions), old.density.value(positions), atol=1e-6)
