"""Every way of failing means zero density there, and nothing else."""

import os
import signal
import time
import warnings

import numpy as np
import pymc as pm
import pytest
from scipy.integrate import solve_ivp

from pymc_gphmc import GPHMCWarning, blackbox, explore, read_store
from pymc_gphmc.common.errors import EvaluationError, ResultError
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.true_density import Batch
from tests.factorised import Factorised, Normal, true_density_of
from tests.linear import DATA, linear_factorised, predict, traced_model
from tests.marks import posix, slow
from tests.slanted import NORMAL, OFFSET, assert_exact, ess, fit, positions, solver
from tests.support import SEED, assert_moments, calls_made

FAILURES = {
    "NaN": lambda: np.nan,
    "-inf": lambda: -np.inf,
    "sentinel -1e+16": lambda: -1e16,
    "sentinel -1e+300": lambda: -1e300,
    "ZeroDivisionError": lambda: 1 / 0,
    "timeout": lambda: time.sleep(600),
    "process died": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def as_predictions(fail, counter):
    return linear_factorised(counter.counting(solver(fail)))


def as_log_likelihood(fail, counter):
    def log_likelihood(x):
        return fail() if NORMAL @ x > OFFSET else -np.sum((predict(x) - DATA) ** 2) / 2

    return Factorised(counter.counting(log_likelihood), Normal(0, 3))


def isolated(fail, counter):
    return traced_model(counter.counting(solver(fail)), timeout=0.2)


def test_a_blackbox_names_the_cause_of_each_failure():
    causes = ["NaN", "-inf", "sentinel -1e+300", "ZeroDivisionError"]
    model = traced_model(lambda x: FAILURES[causes[int(x[0])]]() if x[1] else predict(x))
    true_density = true_density_of(Factorisation(model).compile())
    [good] = true_density(Batch(np.zeros((1, 2)), "search"))
    failed = true_density(Batch(np.c_[range(4), np.ones(4)], "search"))
    assert np.isfinite(good.logp)
    assert (failed.logp == -np.inf).all()
    assert all(map(str.startswith, [each.failure for each in failed], causes))


@pytest.mark.parametrize(
    ("cause", "build", "cores"),
    [
        ("ZeroDivisionError", as_predictions, 1),
        pytest.param("NaN", as_predictions, 1, marks=pytest.mark.slow),
        pytest.param("-inf", as_log_likelihood, 1, marks=pytest.mark.slow),
        pytest.param("sentinel -1e+16", as_log_likelihood, 1, marks=pytest.mark.slow),
        pytest.param("sentinel -1e+300", as_predictions, 1, marks=pytest.mark.slow),
        pytest.param("timeout", isolated, 2, marks=[pytest.mark.slow, posix]),
        pytest.param("process died", isolated, 1, marks=[pytest.mark.slow, posix]),
    ],
)
def test_a_cut_gaussian_matches_rejection_sampling(counter, caplog, cause, build, cores):
    with pytest.warns(GPHMCWarning, match="calls failed.*cut off") as caught:
        step, trace = fit(build(FAILURES[cause], counter), 250, cores=cores, max_calls=100)
    assert_exact(trace, is_cut=True)
    assert ess(trace) >= 0.3 * len(counter)
    assert len(counter) == calls_made(step, trace)

    beyond = [call for call in step.surrogate.failures if NORMAL @ call.inputs > OFFSET]
    assert {call.failure[: len(cause)] for call in beyond} == {cause}
    failed = trace.sample_stats["n_failures"].values > 0
    assert np.isfinite(trace.sample_stats["failed_inputs"].values[failed].tolist()).all()
    assert failed.mean() < 0.25  # Half of the uncut posterior lies there.
    assert any(cause in str(each.message) for each in caught)
    assert "cut off" not in caplog.text, "the chains need not say it again"


def test_a_function_that_always_fails_stops_the_run_with_its_first_traceback(counter):
    def broken(x):
        raise KeyError(f"mesh {len(counter)}")

    with pytest.raises(ValueError, match=r"(?s)KeyError: 'mesh 1'.*Traceback.*in broken"):
        fit(traced_model(counter.counting(broken)), max_calls=None)
    assert len(counter) <= 20


def test_a_wrong_shape_stops_the_run_at_once(counter):
    with pytest.raises(ResultError, match=r"shape \(2,\), but shape \(3,\).*times\.shape\.$"):
        fit(traced_model(counter.counting(np.sin)))
    assert len(counter) == 1


@pytest.mark.parametrize("timeout", [None, *slow(60)])
def test_a_simulator_can_stop_the_run_without_storing_a_failure(tmp_path, timeout):
    def unplugged():
        raise EvaluationError("No licence.")

    with pytest.raises(EvaluationError, match=r"^No licence.$"):
        fit(traced_model(solver(unplugged), timeout=timeout), store=tmp_path / "run.db")
    assert read_store(tmp_path / "run.db").sizes["call"] == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
def test_the_jagged_likelihood_of_an_adaptive_solver_is_learnt_as_noise(counter):
    times = np.linspace(1, 12, 12)

    def infected(x, rtol=1e-3):
        def rates(_, state):
            infections = x[0] * state[0] * state[1] / 763
            return -infections, infections - x[1] * state[1]

        return solve_ivp(rates, (0, 12), [762, 1], t_eval=times, rtol=rtol).y[1]

    observed = infected([1.7, 0.5], rtol=1e-8)

    def log_likelihood(x):
        return -np.sum((infected(x) - observed) ** 2) / (2 * 5**2)

    with pm.Model() as model:
        x = pm.Uniform("x", [1, 0.2], [3, 1])
        pm.Potential("y", blackbox(counter.counting(log_likelihood))(x))
    _, trace = fit(model, 250, max_calls=400)

    axes = np.linspace(1.66, 1.74, 25), np.linspace(0.475, 0.525, 25)
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    weights = np.exp([log_likelihood(x) for x in grid])
    mean = np.average(grid, axis=0, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, axis=0, weights=weights))
    assert_moments(positions(trace), mean, sd)
    assert ess(trace) >= 0.3 * len(counter)


@pytest.mark.parametrize(("code", "is_read"), [(-9999.0, True), (-9999.0, False), (9.97e36, True)])
def test_a_fill_value_gives_a_warning_only_if_it_cuts_the_posterior_off(code, is_read):
    def with_code(x):
        has_code = x[0] > 0.2
        return np.where([is_read and has_code, False, has_code], code, [*x, 0.0])

    with pm.Model(), warnings.catch_warnings(record=True, action="always") as said:
        outputs = blackbox(with_code, 3)(pm.Normal("x", shape=2))
        pm.Normal("y", outputs[:2], 0.5, observed=[0.0, 0.0])
        explore(rng=SEED, progressbar=False)
    assert any(f"sentinel {code:g}" in str(each.message) for each in said) == is_read
