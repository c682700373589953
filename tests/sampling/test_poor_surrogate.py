"""Where the surrogate is poor, chains make trajectories of their own."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, stats

from pymc_gphmc import report
from pymc_gphmc.sampling.chain import Chain
from tests.factorised import Factorised, Normal
from tests.handwritten import handwritten
from tests.support import assert_moments, calls_made, gphmc, sample

PHASES = np.arange(12.0)
WALL = -2.5


def ripples(x):
    return 0.6 * np.cos(3 * x + PHASES)


def loglik(x):
    """Independent inputs, each with ripples. The first has a wall."""
    if not np.isfinite(x).all():  # An AssertionError would only count as a failed call.
        pytest.fail("A trajectory that had diverged made a call.")
    return ripples(x).sum() if x[0] > WALL else -np.inf


def slope(x):
    return -1.8 * np.sin(3 * x + PHASES)


def good(x):
    return ripples(x).sum(axis=1)


def poor(x):
    """Hollows where the crests are."""
    return -0.5 * good(x)


def surrogate_of(function, emulator, **options):
    return handwritten(Factorised(function, Normal(0.0, 1.0), size=12, **options), emulator)


def moments():
    x = np.linspace(np.where(PHASES == 0, WALL, -7), 7, 2001)
    density = stats.norm.pdf(x) * np.exp(ripples(x))
    mass, first, second = (integrate.simpson(density * x**k, x, axis=0) for k in range(3))
    return first / mass, np.sqrt(second / mass - (first / mass) ** 2)


@pytest.mark.parametrize(("emulator", "follows"), [(poor, True), (good, False)])
def test_chains_ask_for_gradients_only_if_swaps_do_badly(counter, emulator, follows):
    surrogate = surrogate_of(loglik, emulator, jacobian=counter.counting(slope))
    sample(gphmc(surrogate), 5, tune=110, chains=1)
    assert (len(counter) > 0) == follows


@pytest.mark.slow
@pytest.mark.parametrize(("jacobian", "n_draws"), [(slope, 1500), (None, 12_000)])
def test_draws_are_exact_with_a_gradient_or_without(counter, jacobian, n_draws):
    step = gphmc(surrogate_of(counter.counting(loglik), poor, jacobian=jacobian))
    trace = sample(step, n_draws, tune=400)
    assert_moments(trace.posterior["x"], *moments())
    assert trace.sample_stats["surrogate_error"].where(np.isfinite).std() > 1
    assert trace.sample_stats["acceptance_rate"].mean() > 0.3
    assert len(counter) == calls_made(step, trace)


def test_a_store_replays_the_chains(counter, tmp_path):
    surrogate = surrogate_of(counter.counting(loglik), poor, jacobian=slope)
    first = sample(gphmc(surrogate, store=tmp_path / "run.db"), 10, tune=110, chains=1)
    counter.reset()
    second = sample(gphmc(surrogate, store=tmp_path / "run.db"), 10, tune=110, chains=1)
    assert len(counter) == 1  # the check that the simulator is the same
    assert np.array_equal(first.posterior["x"], second.posterior["x"])


def test_workers_share_the_calls_of_rasmussens_move(caplog, monkeypatch):
    sizes = []
    evaluate = Chain._evaluate

    def recording(chain, key, plan, batch):
        sizes.extend([len(batch.positions)] * ("offers" in plan))
        return evaluate(chain, key, plan, batch)

    monkeypatch.setattr(Chain, "_evaluate", recording)
    with ThreadPoolExecutor(1) as thread:
        step = gphmc(surrogate_of(loglik, poor), executor=thread, workers=4)
        sample(step, 100, tune=110, chains=1)
    assert np.mean(sizes) > 3.5
    assert 10 < len(sizes) < 70
    assert "idle" not in caplog.text


def test_workers_that_the_true_gradient_leaves_idle_get_a_warning(caplog):
    with ThreadPoolExecutor(1) as thread:
        step = gphmc(surrogate_of(loglik, poor, jacobian=slope), executor=thread, workers=2)
        sample(step, 5, tune=110, chains=1)
    assert "leave workers idle: they follow the true gradient" in caplog.text


def test_the_change_of_move_in_tuning_is_not_taken_for_drift(caplog):
    sample(gphmc(surrogate_of(loglik, lambda x: -2 * good(x))), 5, tune=320, chains=1)
    assert "may drift" not in caplog.text
    assert "has not moved" not in caplog.text


def test_one_bad_call_in_a_tail_does_not_cost_the_bulk_its_swaps():
    surrogate = surrogate_of(loglik, good)
    [last] = surrogate.exploration.validations
    is_tail = np.arange(len(last.actual)) == np.argmax(last.actual)
    last = replace(last, predicted=last.predicted - 12 * is_tail, is_typical=~is_tail)
    surrogate.exploration = replace(surrogate.exploration, validations=[last])
    assert surrogate.error > 1.5
    trace = sample(gphmc(surrogate), 300, tune=110, chains=1)
    assert trace.sample_stats["acceptance_rate"].mean() > 0.7


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_a_chain_starts_at_the_best_run_if_the_surrogate_offers_only_failures():
    model = Factorised(lambda x: 0.0 if abs(x[0]) < 0.01 else np.nan, Normal(0.0, 1.0), size=1)
    surrogate = handwritten(model, lambda x: -200 * (x - 5) ** 2, centres=[[5.0]])
    trace = sample(gphmc(surrogate), 20)
    assert np.abs(trace.posterior["x"]).max() < 0.01
    assert not report(trace, surrogate).ok
