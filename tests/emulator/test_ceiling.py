"""The ceiling lies above all of a real likelihood, and leaves an invented peak little room."""

import numpy as np
import pytest

from pymc_gphmc.emulator.training_set import TrainingSet
from pymc_gphmc.runs.run import Runs
from tests.support import SEED


def height(values):
    zeros = np.zeros(len(values))
    column = zeros[:, None]
    return TrainingSet(Runs(), column, values, column, zeros, zeros, has_gradients=False).ceiling


@pytest.mark.parametrize("size", [2, 10, 50])
def test_it_clears_the_top_of_a_normal(size):
    features = np.random.default_rng(SEED).standard_normal((20 * size, size))
    assert height(-np.sum(features**2, axis=1) / 2) > 0


def test_runs_in_the_tails_do_not_raise_it():
    features = np.random.default_rng(SEED).standard_normal((400, 5))
    features[::2] *= 2
    assert height(-np.sum(features**2, axis=1) / 2) < 5
