"""Each output of a simulator is compared on its own scale."""

from types import SimpleNamespace

import numpy as np
import pytest

from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.execution.spot_check import spot_check
from pymc_gphmc.runs.names import Names

POINTS = np.random.default_rng(0).normal(size=(20, 2))


class Simulator(SimpleNamespace):
    name, n_inputs = "function", 2
    names = Names()

    def __call__(self, inputs, jacobian):
        return [np.array(self.function(inputs))], None


def check(before, now):
    runs = Evaluator(Simulator(function=before)).evaluate(POINTS, "explore")
    return spot_check(runs, Evaluator(Simulator(function=now)))


@pytest.mark.parametrize("size", [1.0, 1e-6, 1e-30, 1e-200])
def test_a_change_is_seen_beside_a_large_output(size):
    def function(factor):
        return lambda x: [1e9 + 1e6 * x[0], factor * size * np.exp(x[1])]

    assert "output 1" in check(function(1), function(1.001)).change
    assert check(function(1), function(1 + 1e-12)) == (None, 1)


def test_noise_in_a_large_output_hides_no_change_in_a_small_one():
    rng = np.random.default_rng(1)

    def function(factor):
        return lambda x: [rng.normal(1e6 * x[0], 100), factor * 1e-6 * x[1]]

    assert check(function(1), function(1)) == (None, 5)
    assert check(function(1), function(2)).change


def test_an_output_that_passes_through_zero_is_judged_by_its_spread():
    assert check(lambda x: x - POINTS[-1], lambda x: x - POINTS[-1] + 1e-15) == (None, 1)


def test_an_output_of_pure_rounding_error_is_noise():
    def residual(order):
        return lambda x: [x[0], np.sin(x[0] * order).sum() - np.sin(x[0] * np.sort(order)).sum()]

    rng = np.random.default_rng(2)
    assert check(residual(rng.permutation(999)), residual(rng.permutation(999))).change is None


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_undefined_output_must_stay_so(value):
    assert check(lambda x: [x[0], value], lambda x: [x[0], value]) == (None, 1)
    assert check(lambda x: [x[0], value], lambda x: [x[0], 0.0]).change
    assert check(lambda x: [x[0], value], lambda x: [2 * x[0], value]).change
