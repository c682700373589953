"""A chain that checks only some of its proposals is exact, wherever p / q is not too small."""

import numpy as np
import pytest

from pymc_gphmc.sampling.chain import Chain
from pymc_gphmc.sampling.proposer import Proposer
from pymc_gphmc.sampling.tolerance import EMULATED, CheckingRule, EstimatedDensity
from tests.factorised import Factorised, Normal
from tests.handwritten import handwritten, zero
from tests.mcmc.battery import mutate
from tests.support import LIMIT, SEED, standard_errors

LOW = 0.8
HIGH = 5.0
"""p / q on either side of x = 0, where q is a standard normal."""

RARELY = 0.25
OFTEN = 0.35
"""The chance of a check on either side. Each is above 1 - p / q, so no estimate is negative."""

N_DRAWS = 2000
TRUE_SHARE = HIGH / (LOW + HIGH)

FAULTS = {
    "a check that is not weighted by its chance": (
        EstimatedDensity._corrected,
        "np.log(rest / chance)",
        "0.0",
    ),
    "an estimate that is made afresh at each step": (
        Chain._swap,
        "offered, logq =",
        "[here] = self._true_density(Batch(here.position[None] + 1e-9 * rng.normal(), phase))\n"
        "    offered, logq =",
    ),
}


@pytest.fixture(scope="module")
def surrogate():
    factorised = Factorised(lambda x: np.log(HIGH if x[0] > 0 else LOW), Normal(0.0, 1.0), size=1)
    return handwritten(factorised, zero, sigma=lambda x: 1.0 * (x[:, 0] > 0))


def run_chain(surrogate, n_parallel):
    """Whether each draw lies above zero, and whether each proposal was checked."""
    q = surrogate.exploration.q
    free = np.ones(1, bool)
    checking = CheckingRule(q.density, log_scale=0.0, least=RARELY, per_sigma=OFTEN - RARELY)
    density = EstimatedDensity(surrogate.true_density, checking, free)
    rng = np.random.default_rng(SEED)
    chain = Chain(
        Proposer.tuned(q, error=0.0, acceptance=1.0), density, free, rng, n_parallel=n_parallel
    )
    here = chain.start(np.zeros(1), np.zeros(1), "tune", is_fresh=True)
    draws = []
    for _ in range(N_DRAWS):
        draws.append(chain.advance(here, "sample"))
        here = draws[-1].here
    is_above = np.array([[draw.here.position[0] > 0 for draw in draws]])
    return is_above, np.array([draw.proposal.run.phase != EMULATED for draw in draws])


@pytest.mark.parametrize("n_parallel", [1, 8], ids=["alone", "in batches"])
def test_it_is_exact_on_a_wrong_surrogate(surrogate, n_parallel):
    is_above, is_checked = run_chain(surrogate, n_parallel)
    assert abs(standard_errors(is_above, TRUE_SHARE)) < LIMIT
    assert is_checked.mean() == pytest.approx((RARELY + OFTEN) / 2, abs=0.05)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_same_test_catches_a_broken_chain(surrogate, fault, monkeypatch):
    mutate(monkeypatch, *FAULTS[fault])
    is_above, _ = run_chain(surrogate, n_parallel=1)
    assert abs(standard_errors(is_above, TRUE_SHARE)) > LIMIT
