"""A simulator that draws random numbers gives the posterior with those integrated out."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

from pymc_gphmc import GPHMC, blackbox, explore, report
from pymc_gphmc.posterior.chain import Chain
from pymc_gphmc.posterior.exact import Batch, nudged
from tests.support import LIMIT, assert_moments, calls_made, sample, standard_errors

pytestmark = pytest.mark.usefixtures("interpreted")


def uneven_model(seen):
    """The posterior is N(0, 1/2). The noise grows with x, which shifts the mean log."""

    def estimate(x, rng):
        sd = 0.8 * np.exp(0.5 * np.tanh(x))
        seen.append(noise := rng.normal())
        return -(x**2) / 2 + sd * noise - sd**2 / 2

    with pm.Model() as model:
        pm.Potential("loglik", blackbox(estimate, stochastic=True)(pm.Normal("x")))
    return model


@pytest.fixture(scope="module")
def uneven(interpreted):
    with uneven_model(seen := []) as model:
        step = GPHMC(progressbar=False, max_calls=900)
        return model, step, sample(step, 1200), seen[:]


def test_draws_are_exact_and_every_call_has_a_new_generator(uneven):
    _, step, trace, seen = uneven
    assert_moments(trace.posterior["x"], 0.0, 0.5**0.5, min_ess=400)
    assert len(seen) == calls_made(step, trace) < len(set(seen)) + 10
    assert "standard deviation 0." in report(trace, step.surrogate).facts["Noise"]


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_chain_is_exact_only_if_it_keeps_its_estimate(is_broken, monkeypatch):
    def shape(x, rng):
        return -(x**2) / 2 + (x > 0) * rng.normal(-1.125, 1.5)

    def redrawing(self, here, *arguments):
        position = nudged(here.position, np.random.default_rng(self.n_moves))
        return advance(self, self.exact(Batch(position[None], "sample"))[0], *arguments)

    advance = Chain.advance
    monkeypatch.setattr(Chain, "advance", redrawing if is_broken else advance)
    with pm.Model():
        pm.Potential("loglik", blackbox(shape, stochastic=True)(pm.Normal("x")))
        x = sample(GPHMC(progressbar=False, max_calls=200), 900).posterior["x"]
    assert (abs(standard_errors(x > 0, 0.5)) > LIMIT) == is_broken


def test_the_surrogate_aims_at_the_log_of_the_mean(uneven):
    surrogate = uneven[1].surrogate
    trace = surrogate.sample(1000, audit=600, random_seed=1)
    assert abs(trace.posterior["x"].mean()) < 0.08  # The mean log has its peak at -0.16.
    assert trace.posterior.attrs["audit_passed"]
    log_z, error = surrogate.log_evidence(random_seed=1)
    assert abs(log_z + np.log(2) / 2) < LIMIT * error < 1


def test_random_predictions_are_integrated_out():
    with pm.Model():
        predicted = blackbox(lambda x, rng: x + rng.normal(0, 0.6), stochastic=True)(pm.Normal("x"))
        pm.Normal("y", predicted, 0.8, observed=1.0)
        x = sample(GPHMC(progressbar=False), 600).posterior["x"]
    assert_moments(x, 0.5, 0.5**0.5, min_ess=300)


def test_a_particle_filter_agrees_with_the_kalman_filter():
    y = np.array([0.3, 1.1, 1.6, 0.7, 1.4, 0.2, -0.6, -1.3, -0.5, -0.9])

    def particle_filter(memory, rng):
        states, loglik = np.zeros(40), 0.0
        for seen in y:
            states = memory * states + 0.5 * rng.standard_normal(40)
            logs = -2 * (seen - states) ** 2
            loglik += logsumexp(logs)
            states = rng.choice(states, 40, p=softmax(logs))
        return loglik

    memory, mean, variance, loglik = np.linspace(-1, 1, 999), 0.0, 0.0, 0.0
    for seen in y:
        mean, variance = memory * mean, memory**2 * variance + 0.25
        loglik += stats.norm.logpdf(seen, mean, np.sqrt(variance + 0.25))
        gain = variance / (variance + 0.25)
        mean, variance = mean + gain * (seen - mean), (1 - gain) * variance
    centre = softmax(loglik) @ memory
    with pm.Model():
        pm.Potential("loglik", blackbox(particle_filter, stochastic=True)(pm.Uniform("x", -1, 1)))
        x = sample(GPHMC(progressbar=False), 500).posterior["x"]
    assert_moments(x, centre, np.sqrt(softmax(loglik) @ (memory - centre) ** 2), min_ess=100)


def test_a_run_repeats_and_resumes(tmp_path):
    def run(seen):
        with uneven_model(seen):
            step = GPHMC(max_calls=60, starts=1, store=tmp_path / "run.db", progressbar=False)
            return sample(step, 20).posterior["x"].values

    assert np.array_equal(run([]), run(again := []))
    assert len(again) == 1


def test_an_undeclared_random_simulator_is_pointed_to_the_option():
    rng = np.random.default_rng(0)
    with pm.Model():
        pm.Potential("loglik", blackbox(lambda x: rng.normal(-(x**2), 0.1))(pm.Normal("x")))
        with pytest.warns(UserWarning, match="stochastic=True"):
            explore(max_calls=40, starts=1, progressbar=False)


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="keyword argument rng"):
        blackbox(lambda x: x, stochastic=True)
    with pytest.raises(ValueError, match="no gradient"):
        blackbox(lambda x, rng: x, stochastic=True, gradient=np.ones_like)
    with pm.Model(), pytest.raises(ValueError, match="continuous variable"):
        blackbox(lambda k, rng: k, stochastic=True)(pm.Poisson("k", 1))
