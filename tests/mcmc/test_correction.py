"""The test on the true density, for one proposal and for many."""

import numpy as np
import pytest
from scipy import stats

from pymc_gphmc.mcmc.correction import extend, sweep


@pytest.mark.parametrize("ratio", [0.2, 0.9, 3.0])
@pytest.mark.parametrize("index", [0, 1])
def test_one_proposal_gets_the_metropolis_test(ratio, index):
    rng, log_weights = np.random.default_rng(0), np.roll([0.0, np.log(ratio)], index)
    n_moves = sum(sweep(log_weights, index, rng)[0] != index for _ in range(4000))
    assert stats.binomtest(n_moves, 4000, min(1, ratio)).pvalue > 1e-4


def test_every_visit_keeps_the_weights_and_none_goes_where_there_is_no_density():
    rng, weights = np.random.default_rng(0), np.array([0.1, 0.0, 0.5, 0.15, 0.25])
    log_weights = np.log(weights, where=weights > 0, out=np.full(5, -np.inf))
    visits = np.array([sweep(log_weights, i, rng) for i in rng.choice(5, 8000, p=weights)])
    for column in visits.T:
        counts = np.bincount(column, minlength=5)
        assert counts[1] == 0
        assert stats.chisquare(counts[weights > 0], 8000 * weights[weights > 0]).pvalue > 1e-4


def test_equal_weights_waste_no_proposal():
    assert sorted(sweep(np.zeros(9), 3, np.random.default_rng(0))) == [0, 1, 2, 4, 5, 6, 7, 8]


def test_the_current_state_is_equally_likely_anywhere_in_its_chain():
    rng, indices = np.random.default_rng(0), []
    for _ in range(2000):
        moves_away, index = extend(0, lambda n_moves: n_moves + 1, 4, rng)
        assert moves_away == [abs(place - index) for place in range(5) if place != index]
        indices.append(index)
    assert stats.chisquare(np.bincount(indices, minlength=5)).pvalue > 1e-4
