"""The loop's state is data: any process can go on from it, with whatever answers have come."""

from dataclasses import replace

import numpy as np
import pytest

from pymc_gphmc.learning import fitting
from pymc_gphmc.learning.loop import Loop
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Request, Role
from pymc_gphmc.state.serialisation import deserialise, serialise
from tests.factorised import Factorised, Normal, true_density_of
from tests.support import SEED, assert_moments

TIMES = np.linspace(0, 3, 12)
TRUTH = np.array([1.2, -0.8, 0.4])


def curve(x):
    return np.exp(x[0] - np.exp(x[1]) * TIMES) + x[2] * np.sin(2 * TIMES)


def narrow():
    """Its posterior is a hundredth of its prior across."""
    return Factorised(curve, Normal(0, 1), Normal(curve(TRUTH), 0.02), size=3)


def run(factorised, between, n_rounds):
    """The state after rounds of 40 calls. `between` may change the answers and the state."""
    loop = Loop(Prior.of(factorised, np.random.default_rng(SEED)), SEED, n_parallel=40)
    runs = Evaluations()
    state = LoopState()
    for _ in range(n_rounds):
        request, state = loop.propose(runs, state, 40)
        assert len(np.unique(request.positions, axis=0)) == 40
        runs, state = between(
            true_density_of(factorised)(Batch(request.positions, request.phases)), state
        )
    return loop.result(loop.learn(runs, state))


@pytest.mark.parametrize("between", ["saved", "some are lost"])
def test_a_narrow_posterior_is_found_in_a_few_rounds(between):
    factorised = narrow()
    rng = np.random.default_rng(SEED)

    def saved(runs, state):
        if not state.evaluations:
            return runs, state
        copy = deserialise(serialise(state, factorised), factorised, "the state")
        return runs, replace(copy, request=state.request)

    def some_lost(runs, state):
        return Evaluations(runs[row] for row in rng.permutation(40)[:32]), state

    exploration = run(factorised, saved if between == "saved" else some_lost, 8)
    slopes = np.transpose([curve(TRUTH + 1e-6 * unit) - curve(TRUTH) for unit in np.eye(3)]) / 1e-6
    sd = np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes / 0.02**2 + np.eye(3))))
    assert_moments(exploration.q.pooled_draws(400, rng).reshape(4, 100, 3), TRUTH, sd)
    assert exploration.error < 0.1
    assert not exploration.search_status.is_cut_short


def test_a_few_draws_that_fill_up_a_batch_of_the_search_are_no_test(linear):
    state = linear.surrogate.exploration
    runs = Evaluations(state.evaluations[-4:])

    def test_beside(role):
        request = Request(runs.positions, np.array([role, *[Role.TYPICAL] * 3]))
        return fitting.validate(state.q, replace(state, request=request), runs)

    assert test_beside(0) is None
    assert len(test_beside(Role.TAIL).actual) == 4
