"""Where the surrogate stays poor and the simulator has a gradient, chains follow the gradient."""

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, stats

from pymc_gphmc import GPHMC, blackbox
from pymc_gphmc.design.exploration import Exploration
from pymc_gphmc.posterior.split_chain import SplitChain
from tests.support import assert_moments, calls_made, sample

pytestmark = [
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore:The surrogate is poor", "ignore:.*calls failed"),
]

PHASES, WALL = np.arange(12.0), -2.5


@pytest.fixture(autouse=True)
def judged_poor(monkeypatch):
    """The last batch of so small a budget judges the surrogate by luck."""
    monkeypatch.setattr(Exploration, "is_poor", True)


def ripples(x):
    return 0.6 * np.cos(3 * x + PHASES)


def rippled_model(counter):
    """Independent inputs, each with ripples that a few calls cannot learn. The first has a wall."""

    @blackbox(gradient=lambda x: -1.8 * np.sin(3 * x + PHASES))
    @counter.counting
    def loglik(x):
        if not np.isfinite(x).all():  # An AssertionError would only count as a failed call.
            pytest.fail("A trajectory that had diverged made a call.")
        return ripples(x).sum() if x[0] > WALL else -np.inf

    with pm.Model() as model:
        pm.Potential("loglik", loglik(pm.Normal("x", shape=12)))
    return model


def moments():
    x = np.linspace(np.where(PHASES == 0, WALL, -7), 7, 2001)
    density = stats.norm.pdf(x) * np.exp(ripples(x))
    mass, first, second = (integrate.simpson(density * x**k, x, axis=0) for k in range(3))
    return first / mass, np.sqrt(second / mass - (first / mass) ** 2)


def fit(counter, draws, **options):
    with rippled_model(counter):
        step = GPHMC(max_calls=40, starts=1, rng=1, progressbar=False, **options)
        trace = sample(step, draws, tune=100)
    assert isinstance(step._chain, SplitChain)
    return step, trace


def test_draws_are_exact_for_one_call_each(counter):
    step, trace = fit(counter, 1000)
    assert_moments(trace.posterior["x"], *moments())
    assert trace.sample_stats["surrogate_error"].where(np.isfinite).std() > 1
    assert trace.sample_stats["acceptance_rate"].mean() > 0.5
    assert len(counter) == calls_made(step, trace) < 40 + 2 * (1000 + 200)


def test_a_store_replays_the_chains(counter, tmp_path):
    _, first = fit(counter, 50, store=tmp_path / "runs.sqlite")
    counter.reset()
    _, second = fit(counter, 50, store=tmp_path / "runs.sqlite")
    assert len(counter) == 1  # the check that the simulator is the same
    assert np.array_equal(first.posterior["x"], second.posterior["x"])
