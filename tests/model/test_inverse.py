"""Runs are given positions in a model, whatever the levels of its discrete inputs."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_gphmc import blackbox
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.inverse import locate
from pymc_gphmc.model.priors import strict_prior_draws
from pymc_gphmc.runs.run import GIVEN, Run

ROUGHNESS = np.array([0.4, 0.1, 0.9, 0.2, 0.6])
DISCRETE = {
    "a label": lambda: pm.Categorical("k", np.ones(5) / 5),
    "a count": lambda: pm.NegativeBinomial("k", mu=300, alpha=2),
    "switches": lambda: pm.Bernoulli("k", 0.3, shape=4),
    "a looked-up number": lambda: pt.constant(ROUGHNESS)[pm.Categorical("k", np.ones(5) / 5)],
}


def runs_at(inputs):
    return [Run(row, np.zeros(1), ((),), None, None, 0.0, GIVEN) for row in inputs]


def factorised(discrete):
    with pm.Model() as model:
        result = blackbox(shape=())(x=pm.LogNormal("x"), k=discrete())
        pm.Normal("y", result, observed=0.0)
    return Factorisation(model).compile()


@pytest.mark.parametrize("kind", DISCRETE)
def test_runs_at_every_level_are_kept(kind):
    factorisation = factorised(DISCRETE[kind])
    positions = strict_prior_draws(factorisation, 40, np.random.default_rng(0))
    found = locate(
        factorisation, runs_at(factorisation.before(positions)[0]), factorisation.initial
    )
    np.testing.assert_allclose([position for position, _ in found], positions, atol=1e-9)


def test_a_level_that_the_prior_lacks_is_left_out():
    factorisation = factorised(DISCRETE["a label"])
    found = locate(factorisation, runs_at(np.array([[1.0, 5], [1.0, 4]])), factorisation.initial)
    assert [run.inputs[1] for _, run in found] == [4]
