"""Hyperparameters and deviates are told apart, and a non-centred hierarchy then mixes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc.mcmc.interweaving import Inputs, Interweaving
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.target import Target

N_SUBJECTS = 6
SIZE = 3 + 2 * N_SUBJECTS


def independent(x):
    return x[:, :1] + np.exp(x[:, 1:2]) * x[:, 3:]


def log_normal(x):
    return np.exp(independent(x) / 2)


def correlated(x):
    first, second = x[:, 3::2], x[:, 4::2]
    return x[:, :1] + np.exp(x[:, 1:2]) * np.c_[first, np.tanh(x[:, 2:3]) * first + second]


def found(value):
    def pullback(x, by_inputs):
        columns = [np.sum(value(x + 1e-20j * e).imag * by_inputs, axis=1) for e in np.eye(SIZE)]
        return 1e20 * np.transpose(columns)

    sketch = Mixture.single(np.zeros(SIZE), 0.3 * np.eye(SIZE))
    return Interweaving.find(
        Inputs(value, pullback), sketch, np.full(SIZE, 0.1), np.ones(SIZE, bool)
    )


@pytest.mark.parametrize(
    ("value", "n_hyperparameters", "n_levels"),
    [(independent, 2, 1), (log_normal, 2, 1), (correlated, 3, 2)],
)
def test_hyperparameters_move_and_inputs_stay(value, n_hyperparameters, n_levels):
    move, rng = found(value), np.random.default_rng(0)
    assert np.flatnonzero(move.proposal.free).tolist() == [*range(n_hyperparameters)]
    assert len(move.levels) == n_levels
    start = rng.normal(0, [0.3] * 3 + [1.0] * 2 * N_SUBJECTS, (200, SIZE))
    end = move.step(start, Target(lambda x: (-np.sum(x**2, axis=1) / 2, -x)), rng)
    assert np.mean(end[:, 0] != start[:, 0]) > 0.5
    assert_allclose(value(end), value(start), atol=1e-7)


def test_a_centred_hierarchy_has_nothing_to_interweave():
    assert found(lambda x: x[:, 3:]) is None
