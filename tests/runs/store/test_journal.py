"""A run resumes from what is stored, even where it would now compute something else."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_array_equal

from pymc_gphmc import blackbox, explore, read_store, report
from pymc_gphmc.api import explorer
from pymc_gphmc.common.errors import EvaluationError, StoreError
from pymc_gphmc.learning import stopping
from tests.factorised import Factorised, explored
from tests.linear import DATA, assert_right, assert_right_draws, linear_factorised, predict
from tests.marks import slow
from tests.support import SEED, free_draws, gphmc, sample

SPOT_CHECK = 1


class Solver:
    """Logs its inputs, and stops the run at call `last`."""

    def __init__(self, last=None):
        self.inputs, self.last = [], last

    def __call__(self, x):
        if len(self.inputs) == self.last:
            raise EvaluationError("stopped")
        self.inputs.append(x.copy())
        return predict(x)


def fit(solver, store, draws=30, random_seed=SEED, cores=1, **options):
    step = gphmc(
        explored(linear_factorised(solver), store=store, max_calls=60, starts=2, **options)
    )
    return step, sample(step, draws, random_seed=random_seed, cores=cores)


def draws(trace):
    return trace.posterior["x"].values


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.db"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "run.db"
    return path, draws(fit(Solver(), path)[1])


@pytest.fixture
def round_differently(monkeypatch):
    """From then on, every cheap part of a model errs in its last digits."""

    def perturbed(function):
        return lambda *arguments: [each * (1 + 4e-16) for each in function(*arguments)]

    def begin():
        for name in "before", "pullback", "after":
            monkeypatch.setattr(Factorised, name, perturbed(getattr(Factorised, name)))

    return begin


def test_a_finished_run_is_free_on_any_machine(finished, store, round_differently):
    shutil.copy(finished[0], store)
    round_differently()
    with ThreadPoolExecutor(3) as threads:
        step, trace = fit(solver := Solver(), store, executor=threads)
    assert len(solver.inputs) == SPOT_CHECK
    assert_array_equal(draws(trace), finished[1])
    total = report(trace, step.surrogate).total
    assert (total.calls, total.reused) == (0, step.surrogate.n_calls + 60)


@pytest.mark.parametrize("phase", [*slow("search"), "explore", *slow("sample")])
def test_a_stopped_run_loses_no_call_on_another_machine(finished, store, round_differently, phase):
    phases = read_store(finished[0])["phase"].values
    last = int(np.quantile(np.flatnonzero(phases == phase), 0.7))
    with pytest.raises(EvaluationError, match="stopped"):
        fit(Solver(last), store)
    round_differently()
    with ThreadPoolExecutor(2) as threads:
        step, trace = fit(solver := Solver(), store, 200, executor=threads)
    in_chains = int(trace.sample_stats["total_calls"][:, -1].sum())
    explored = step.surrogate.exploration.evaluations.runs
    assert sum(run.replayed for run in explored) == min(last, len(explored))
    assert len(solver.inputs) == SPOT_CHECK + max(0, len(explored) - last) + in_chains
    assert in_chains <= 2 * (200 + 6) - max(0, last - len(explored))
    assert_right(trace)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
@pytest.mark.parametrize("growth", [0.1, 1.5])
def test_rounds_of_another_size_lose_no_call(store, monkeypatch, growth):
    def curved(solver):
        return linear_factorised(lambda x: 0.8 * np.sin(2 * solver(x)) + 2 * predict(x), noise=3)

    options = {"store": store, "max_calls": 90, "starts": 1}
    with pytest.raises(EvaluationError):
        explored(curved(Solver(60)), **options)
    monkeypatch.setattr(stopping, "_GROWTH", growth)
    surrogate = explored(curved(solver := Solver()), **options)
    assert sum(run.replayed for run in surrogate.exploration.evaluations.runs) == 60
    assert len(solver.inputs) <= SPOT_CHECK + 90 - 60


@pytest.mark.slow
def test_a_release_that_plans_otherwise_inherits_every_call(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(EvaluationError):  # noqa: PT012
        patch.setattr(explorer, "_METHOD", 0)
        explored(linear_factorised(first := Solver(25)), store=store)
    runs = explored(linear_factorised(Solver()), store=store).exploration.evaluations.runs
    assert {x.tobytes() for x in first.inputs} <= {run.inputs.tobytes() for run in runs}
    explored(linear_factorised(third := Solver()), store=store)
    assert len(third.inputs) == SPOT_CHECK


@pytest.mark.parametrize("cores", [1, *slow(2)])
def test_unseeded_runs_resume_in_turn(store, cores):
    def script():
        step, first = fit(Solver(), store, 5, None, cores)
        second = sample(step, 5, random_seed=None, cores=cores)
        return np.concatenate([draws(first), draws(second)])

    before, n_calls = script(), read_store(store).sizes["call"]
    assert len(np.unique(before[:, -1, 0])) == 4
    assert_array_equal(script(), before)
    assert read_store(store).sizes["call"] == n_calls


@pytest.mark.slow
def test_a_model_with_the_same_key_gets_its_own_surrogate(store):
    for data in DATA, DATA[::-1]:
        factorised = linear_factorised(data=data)
        factorised.key = "the same"
        surrogate = explored(factorised, store=store, starts=2)
    assert_right_draws(free_draws(surrogate), data=data)


@pytest.mark.slow
def test_new_data_in_an_argument_adds_to_the_store(store, counter):
    options = {"store": store, "starts": 2, "progressbar": False}
    with pm.Model():
        solver = blackbox(counter.counting(lambda x, dose: dose * predict(x)), 3)
        y = solver(pm.Normal("x", shape=2), pm.Data("dose", 1.0))
        pm.Normal("y", y, observed=DATA)
        for dose in 1.0, 2.0, 1.0:
            counter.reset()
            pm.set_data({"dose": dose})
            for run in explore(**options).exploration.evaluations.runs:
                np.testing.assert_allclose(run.outputs, dose * predict(run.inputs))
    assert len(counter) == SPOT_CHECK
    assert len(set(read_store(store)["data_key"].values)) == 2


@pytest.mark.parametrize(
    "damage", ["plans SET plan = replace(plan, '1', '2')", "surrogates SET file = zeroblob(99)"]
)
def test_a_damaged_entry_is_refused(finished, store, damage):
    with closing(sqlite3.connect(shutil.copy(finished[0], store))) as db, db:
        db.execute(f"UPDATE {damage}")
    with pytest.raises(StoreError, match="damaged"):
        fit(Solver(), store)
