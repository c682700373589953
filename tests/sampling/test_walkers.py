"""A walker's memory shows only when its turn comes again, a lag at which ArviZ does not look."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from pymc_gphmc.mcmc.convergence import converge
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.sampling.chain import Chain
from pymc_gphmc.sampling.proposer import Proposer
from pymc_gphmc.sampling.walkers import Walkers
from tests.factorised import Factorised, Normal
from tests.handwritten import handwritten, zero
from tests.mcmc.battery import FAILS, PASSES, mutate
from tests.support import LIMIT, SEED, standard_errors

SIZE = 8
N_RUNS = 10


def chain_on(emulator, step_size, rng):
    """For a standard normal. Its walkers do not resample, and take one step in a sweep."""
    surrogate = handwritten(Factorised(lambda x: 0.0, Normal(0.0, 1.0), size=SIZE), emulator)
    q = surrogate.exploration.q
    dynamics = Dynamics(np.eye(SIZE), step_size, 1)
    kernel = TransitionKernel(q.density.target, [dynamics], None, 0, np.zeros(0, int))
    q = replace(q, convergence=converge(kernel, q.walkers(512, rng), rng))
    proposer = Proposer(replace(kernel, n_sweeps=q.convergence.n_sweeps), q, error=0.0)
    return proposer, lambda: Chain(proposer, surrogate.true_density, np.ones(SIZE, bool), rng)


def draws_of(chain, n, size=SIZE):
    visited = [chain.start(np.zeros(size), np.zeros(size), "tune", is_fresh=True)]
    for _ in range(n):
        visited.append(chain.advance(visited[-1], "sample").here)
    return np.array([[each.position for each in visited[1:]]])


def honesty():
    """The p-value that the means of many runs spread no more than their ESS says."""
    _, new_chain = chain_on(zero, 0.6, np.random.default_rng(SEED))
    errors = [standard_errors(draws_of(new_chain(), 768), 0.0) for _ in range(N_RUNS)]
    return stats.chi2.sf(np.sum(np.square(errors)), N_RUNS * SIZE)


def test_the_ess_that_users_see_is_honest():
    assert honesty() > PASSES


FAULTS = {
    "walkers that are not refreshed": (Walkers.end_turn, "self._moves = None", "pass"),
    "too few sweeps": (TransitionKernel.move, "range(self.n_sweeps)", "range(1)"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_same_test_catches_walkers_that_remember(fault, monkeypatch):
    mutate(monkeypatch, *FAULTS[fault])
    assert honesty() < FAILS


def bias_of_a_slow_walker():
    """In standard errors, where the surrogate is off centre and its walkers do not mix."""
    proposer, new_chain = chain_on(lambda x: x[:, 0], 0.25, np.random.default_rng(SEED))
    assert not proposer.q.mixes
    chain = new_chain()
    chain.tuning.share = 0
    return abs(standard_errors(draws_of(chain, 12_000), 0.0)[0])


@pytest.mark.slow
def test_swaps_are_exact_even_with_a_walker_that_remembers(monkeypatch):
    assert bias_of_a_slow_walker() < LIMIT
    mutate(monkeypatch, Chain._swap, "end_turn(offered if", "end_turn(move.position if")
    assert bias_of_a_slow_walker() > LIMIT
