"""What the search saves on its way to the posterior, and what it finds beside it."""

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import explore
from pymc_gphmc.design.history import History
from pymc_gphmc.design.local_model import LocalModel
from pymc_gphmc.design.tempering import simmer
from pymc_gphmc.io.replay import open_evaluator
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Batch, ExactDensity
from tests.support import Opaque, assert_moments

COVARIANCE = 0.01 * (0.8 + 0.2 * np.eye(6))


def correlated():
    with pm.Model() as model:
        loglik = Opaque(lambda x: -x @ np.linalg.solve(COVARIANCE, x) / 2)
        pm.Potential("loglik", loglik(pm.Normal("x", 0, 10, shape=6)))
    return model


def exact_density(model):
    factorisation = Factorisation(model, None, None)
    evaluator = open_evaluator(factorisation.simulator, store=None, executor=None, workers=None)
    return ExactDensity(factorisation.compile(), evaluator)


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
@pytest.mark.parametrize(("start", "max_calls"), [(0.1, 70), (4.0, 300)], ids=["typical", "far"])
def test_one_start_is_enough_for_a_log_likelihood(start, max_calls):
    initvals = {"x": start * np.array([1, 0.5, 1, 1.5, 0.3, 1])}
    surrogate = explore(
        correlated(), initvals=initvals, starts=1, max_calls=max_calls, progressbar=False
    )
    n_searched = sum(run.phase == "search" for run in surrogate.exploration.evaluations.runs)
    assert (n_searched <= 1 + 4 * 6) == (start < 1)
    assert_moments(surrogate.sample(250, audit=0, random_seed=1).posterior["x"], 0.0, 0.1)


@pytest.mark.parametrize("in_logs", [False, True])
def test_broydens_update_accounts_for_the_last_step(in_logs):
    with pm.Model() as model:
        outputs = Opaque(lambda x: 3 + np.sin([x[0], x[1], x[0] * x[1]]), [3])
        pm.Normal("y", outputs(pm.Normal("x", shape=2)), observed=[3, 3, 3])
    exact = exact_density(model)
    here, there = exact(Batch(np.array([[0.1, 0.2], [0.5, -0.3]]), "search"))
    first = LocalModel(
        exact.factorisation, here, np.eye(2), np.ones((3, 2)), np.zeros((2, 2)), in_logs
    )
    steps = np.array([here.position, there.position]) - there.position
    assert first.moved_to(there)(steps)[0] == pytest.approx([here.logp, there.logp])


def test_simmering_crosses_a_valley_to_a_better_optimum():
    """From the optimum near -1, a valley of 6 nats hides the one at 1."""
    with pm.Model() as model:
        outputs = Opaque(lambda x: np.array([5 * (x[0] ** 2 - 1), 2 * (x[0] - 1), 5 * x[1]]), [3])
        pm.Normal("y", outputs(pm.Normal("x", 0, 3, shape=2)), observed=[0, 0, 0])
    exact, rng = exact_density(model), np.random.default_rng(1)
    history = History(exact.factorisation, None, 1)
    history.add(exact(Batch(rng.normal([-1, 0], 0.1, (12, 2)), "search")))
    before, plan = history.best, simmer(history, rng.normal(0, 3, (400, 2)), 12, 96, rng)
    with pytest.raises(StopIteration):  # noqa: PT012
        batch = next(plan)
        while True:
            batch = plan.send(exact(batch))
    assert history.best > before + 5
