"""What the search saves on its way to the posterior, and what it finds beside it."""

import numpy as np
import pytest

from pymc_gphmc import GPHMCWarning
from pymc_gphmc.design.history import History
from pymc_gphmc.design.local_model import LocalModel
from pymc_gphmc.design.tempering import simmer
from pymc_gphmc.posterior.exact import Batch
from tests.factorised import Factorised, Normal, answered, exact_density, explored
from tests.linear import linear_factorised, predict
from tests.support import assert_moments, free_draws

COVARIANCE = 0.01 * (0.8 + 0.2 * np.eye(6))


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
@pytest.mark.parametrize(("start", "max_calls"), [(0.1, 70), (4.0, 300)], ids=["typical", "far"])
def test_one_start_is_enough_for_a_log_likelihood(start, max_calls):
    correlated = Factorised(
        lambda x: -x @ np.linalg.solve(COVARIANCE, x) / 2,
        Normal(0, 10),
        size=6,
        initial=start * np.array([1, 0.5, 1, 1.5, 0.3, 1]),
    )
    surrogate = explored(correlated, starts=1, max_calls=max_calls)
    n_searched = sum(run.phase == "search" for run in surrogate.exploration.evaluations.runs)
    assert (n_searched <= 1 + 4 * 6) == (start < 1)
    assert_moments(free_draws(surrogate), 0.0, 0.1)


def test_the_initial_point_leads_to_the_only_place_that_works():
    def fussy(x):
        return predict(x - 50) if np.abs(x - 50).max() < 10 else np.full(3, np.nan)

    assert explored(linear_factorised(fussy, prior=10, initial=[51, 49])).error < 0.1


def test_the_least_budget_cuts_the_search_short():
    with pytest.warns(GPHMCWarning, match="cut the search short"):
        assert explored(linear_factorised(), max_calls=10).n_calls == 10


@pytest.mark.parametrize("in_logs", [False, True])
def test_broydens_update_accounts_for_the_last_step(in_logs):
    factorised = Factorised(
        lambda x: 3 + np.sin([x[0], x[1], x[0] * x[1]]), Normal(0, 1), Normal(3, 1)
    )
    here, there = exact_density(factorised)(Batch(np.array([[0.1, 0.2], [0.5, -0.3]]), "search"))
    first = LocalModel(factorised, here, np.eye(2), np.ones((3, 2)), np.zeros((2, 2)), in_logs)
    steps = np.array([here.position, there.position]) - there.position
    assert first.moved_to(there)(steps)[0] == pytest.approx([here.logp, there.logp])


def test_simmering_crosses_a_valley_to_a_better_optimum():
    """From the optimum near -1, a valley of 6 nats hides the one at 1."""
    factorised = Factorised(
        lambda x: [5 * (x[0] ** 2 - 1), 2 * (x[0] - 1), 5 * x[1]], Normal(0, 3), Normal(0, 1)
    )
    exact = exact_density(factorised)
    rng = np.random.default_rng(1)
    history = History(factorised, None, 1)
    history.add(exact(Batch(rng.normal([-1, 0], 0.1, (12, 2)), "search")))
    before = history.best
    answered(simmer(history, factorised.prior_draws(400, rng), 12, 96, rng), exact)
    assert history.best > before + 5
