"""A simulator that draws random numbers gives the posterior with those integrated out."""

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import blackbox, report
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.true_density import Batch, nudged
from pymc_gphmc.sampling.chain import Chain
from tests.factorised import Factorised, Normal, explored
from tests.handwritten import handwritten
from tests.support import (
    LIMIT,
    SEED,
    assert_moments,
    audited,
    calls_made,
    free_draws,
    gphmc,
    sample,
    standard_errors,
)


def noisy(estimate):
    return Factorised(estimate, Normal(0.0, 1.0), size=1, stochastic=True)


def uneven(seen):
    """The posterior is N(0, 1/2). The noise grows with x, which shifts the mean log."""

    def estimate(x, rng):
        sd = 0.8 * np.exp(0.5 * np.tanh(x[0]))
        noise = rng.normal()
        seen.append((x[0], noise))
        return -(x[0] ** 2) / 2 + sd * noise - sd**2 / 2

    return noisy(estimate)


@pytest.mark.slow
def test_draws_are_exact_and_every_place_has_a_new_generator():
    surrogate = explored(uneven(seen := []), max_calls=900)
    step = gphmc(surrogate)
    trace = sample(step, 2400)
    assert_moments(trace.posterior["x"], 0.0, 0.5**0.5, min_ess=400)
    assert len(seen) == calls_made(step, trace)
    places, noises = map(set, zip(*seen, strict=True))
    assert len(noises) == len(places) > 0.9 * len(seen)
    assert "standard deviation 0." in report(trace, surrogate).facts["Noise"]
    log_z, error = surrogate.log_evidence(audit=600, random_seed=SEED)
    assert abs(log_z + np.log(2) / 2) < LIMIT * error < 1


@pytest.mark.slow
def test_the_surrogate_aims_at_the_log_of_the_mean():
    """The mean log has its peak at -0.16. One fit's mean varies by 0.04, so five are judged."""
    surrogates = [explored(uneven([]), max_calls=900, rng=5 * SEED + k) for k in range(5)]
    assert abs(np.mean([free_draws(each, 1000) for each in surrogates])) < 0.08
    assert np.median([audited(each, 600).passed for each in surrogates])


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_chain_is_exact_only_if_it_keeps_its_estimate(is_broken, monkeypatch):
    def estimate(x, rng):
        return -(x[0] ** 2) / 2 + (x[0] > 0) * rng.normal(-1.125, 1.5)

    def redrawing(self, here, *arguments):
        position = nudged(here.position, np.random.default_rng(self._n_draws))
        return advance(self, self._true_density(Batch(position[None], "sample"))[0], *arguments)

    advance = Chain.advance
    monkeypatch.setattr(Chain, "advance", redrawing if is_broken else advance)
    surrogate = handwritten(noisy(estimate), lambda x: -(x**2) / 2, noise=1.0)
    x = sample(gphmc(surrogate), 900).posterior["x"]
    assert (abs(standard_errors(x > 0, 0.5)) > LIMIT) == is_broken


def test_a_run_repeats_and_resumes(tmp_path):
    def run(seen):
        surrogate = explored(uneven(seen), max_calls=60, starts=1, store=tmp_path / "run.db")
        return sample(gphmc(surrogate), 20).posterior["x"].values

    assert np.array_equal(run([]), run(again := []))
    assert len(again) == 1


def test_a_blackbox_has_one_generator_for_each_point():
    op = blackbox(lambda x, rng: rng.normal(), stochastic=True)
    with pm.Model() as model:
        pm.Potential("loglik", op(pm.Normal("x")))
    simulator = Factorisation(model).simulator
    first, again, other = Evaluator(simulator).evaluate([[0.0], [0.0], [1e-9]], "search")
    assert simulator.is_stochastic
    assert first.outputs == again.outputs != other.outputs


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="keyword argument rng"):
        blackbox(lambda x: x, stochastic=True)
    with pytest.raises(ValueError, match="no gradient"):
        blackbox(lambda x, rng: x, stochastic=True, gradient=np.ones_like)
    with pm.Model(), pytest.raises(ValueError, match="continuous variable"):
        blackbox(lambda k, rng: k, stochastic=True)(pm.Poisson("k", 1))


@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
@pytest.mark.parametrize("zero", [-np.inf, -1e300])
def test_an_estimate_of_zero_is_no_failure(zero, caplog):
    def estimate(x, rng):
        if rng.random() < 0.2:
            return zero
        return -(x[0] ** 2) / 2 - np.log(0.8) + rng.normal(-0.02, 0.2)

    surrogate = handwritten(noisy(estimate), lambda x: -(x**2) / 2, noise=0.2)
    trace = sample(gphmc(surrogate), 400)
    assert_moments(trace.posterior["x"], 0.0, 0.5**0.5)
    result = report(trace, surrogate)
    assert result.total.failures == 0
    assert "cut off" not in caplog.text + str(result)
    assert audited(surrogate, 300).passed


@pytest.mark.slow
def test_tempering_carries_a_log_scale_past_zero():
    """Under the wide prior of the means, the log of the data's scale starts out well above zero."""

    def estimate(x, rng):
        squares = 0.15**2 + x[1:] @ x[1:]
        return -100 * (x[0] + squares * np.exp(-2 * x[0]) / 2) + rng.normal(-0.5, 1)

    prior = Normal(np.array([1.0, 0, 0, 0, 0]), np.array([1.5, 10, 10, 10, 10]))
    surrogate = explored(Factorised(estimate, prior, size=5, stochastic=True))
    assert free_draws(surrogate)[..., 0].mean() == pytest.approx(np.log(0.15), abs=0.1)


@pytest.mark.slow
def test_tempering_keeps_the_lighter_of_two_modes():
    """Cooling that outruns the calls loses it one time in three."""

    def estimate(x, rng):
        misses = (x[0] ** 2 - 4) / 0.4, (x[1] - x[0] / 2) / 0.2
        return -np.sum(np.square(misses)) / 2 + rng.normal(-0.5, 1)

    model = Factorised(estimate, Normal(np.array([0.6, 0.0]), 1.5), stochastic=True)
    assert [explored(model, rng=6 * SEED + k).n_modes for k in range(6)] == [2] * 6
