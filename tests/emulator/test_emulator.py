"""The surrogate's hand-written chain rule meets finite differences, through every part of it."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

from pymc_gphmc.emulator.classifier import fit_classifier
from pymc_gphmc.emulator.emulator import Emulator, Gate
from pymc_gphmc.emulator.inputs import HEAVY_TAILS, LOGARITHM, STRAIGHT, InputMap
from pymc_gphmc.emulator.outputs import IDENTITY, LOG, LOGIT, Link, OutputMap
from pymc_gphmc.emulator.training import ModeDraws, PosteriorSummary
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.runs.run import Run, Runs
from tests.factorised import fitted_to_prior
from tests.support import Opaque, slopes


def simulate(x):
    return np.array([np.sin(x[0]) + x[1], np.exp(3 * x[0]) * x[1], expit(x[0] - x[1])])


@pytest.fixture(scope="module")
def fitted():
    with pm.Model() as model:
        x = pm.math.stack([pm.Normal("a", 0, 0.5), pm.LogNormal("b", 0, 0.5)])
        pm.Normal("y", Opaque(simulate, [3])(x), pm.LogNormal("sigma", 0, 0.2), observed=[1, 1, 0])
    return fitted_to_prior(Factorisation(model).compile(), 25)


def with_classifier(expert):
    features = np.random.default_rng(0).normal(size=(60, 2))
    return replace(expert, classifier=fit_classifier(features, features.sum(axis=1) < 0.5))


@pytest.mark.parametrize(
    "vary",
    [
        lambda each: [each],
        lambda each: [each.with_hyper(radius=0.7)],
        lambda each: [each.with_hyper(ceiling=-4.0)],
        lambda each: [with_classifier(each).with_hyper(radius=1.5)],
        lambda each: [with_classifier(each), each.with_hyper(radius=0.7)],
    ],
    ids=["as learnt", "beyond its radius", "under its ceiling", "among failures", "two experts"],
)
def test_the_density(fitted, vary):
    density, runs = fitted
    experts = vary(density.emulator.experts[0])
    draws_by_mode = np.array_split(runs.inputs[np.argsort(runs.inputs[:, 0])], len(experts))
    target = replace(density, emulator=Emulator(experts, Gate.fit(draws_by_mode))).target
    positions = np.random.default_rng(1).normal(0, 0.4, (50, 3))
    logp, gradient = target.density(positions)
    assert_allclose(logp, target.logp(positions))
    # The guards have kinks, across which a difference depends on its step.
    narrow, wide = (slopes(target.logp, positions, step) for step in (1e-4, 2e-4))
    is_smooth = np.isclose(narrow, wide, rtol=1e-3, atol=1e-3)
    assert is_smooth.mean() > 0.95
    assert_allclose(gradient[is_smooth], narrow[is_smooth], rtol=3e-3, atol=3e-3)


def test_exploration_favours_uncertain_places(fitted):
    density, _ = fitted
    centre = [0, -0.2, 0]  # where the guards change nothing
    positions = np.random.default_rng(1).normal(centre, 0.15, (50, 3))
    bonus = density.optimistic.logp(positions) - density.target.logp(positions)
    assert bonus.all()
    assert_allclose(bonus, density.sigma(positions), atol=1e-12)


def test_far_from_its_data_the_surrogate_is_low_but_never_zero(fitted):
    density, _ = fitted
    near, *far = density.target.logp(np.outer([0, 5, 10, 20], [1, -1, 0]))
    assert np.isfinite(far).all()
    assert (np.diff([near - 10, *far]) < 0).all()


def test_every_warp_of_the_inputs():
    rng = np.random.default_rng(0)
    draws = np.exp(rng.normal(size=(200, 3)) @ rng.normal(0, 0.4, (3, 3)))
    features = InputMap.fit(np.array([STRAIGHT, LOGARITHM, HEAVY_TAILS]), draws, draws)
    assert_allclose(np.cov(features(draws).T, bias=True), np.eye(3), atol=1e-8)
    inputs, cotangents = draws[:5], rng.normal(size=(5, 3))
    by_inputs = features.pullback(inputs, cotangents)
    assert_allclose(by_inputs, slopes(lambda u: (features(u) * cotangents).sum(1), inputs), 1e-5)
    assert_allclose(np.einsum("bd,bdk->bk", by_inputs, features.tangents(inputs)), cotangents)


def test_every_link_of_the_outputs():
    rng = np.random.default_rng(0)
    seen, kinds = rng.uniform(0.1, 0.9, (30, 3)), np.array([IDENTITY, LOG, LOGIT])
    components = OutputMap.fit(
        Link.of(kinds, seen), seen, rng.normal(size=(30, 3)), np.full(30, True)
    )
    outputs, cotangents = seen[:5], rng.normal(size=(5, 3))
    assert_allclose(components.invert(components(outputs)), outputs)
    numeric = slopes(lambda c: (components.invert(c) * cotangents).sum(1), components(outputs))
    assert_allclose(components.pullback(outputs, cotangents), numeric, 1e-5)
    first = components.push_forward(outputs, np.tile(np.eye(3), (5, 1, 1)))[:, 0]
    assert_allclose(first, slopes(lambda z: components(z)[:, 0], outputs), 1e-5)


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170])
def test_outputs_whose_squares_underflow_or_overflow(scale):
    seen = np.random.default_rng(0).normal(size=(30, 2)) * [1, scale]
    components = OutputMap.fit(
        Link.of(np.zeros(2, int), seen), seen, np.tile([1.0, 0], (30, 1)), np.full(30, True)
    )
    assert_allclose(components.invert(components(seen)), seen, rtol=1e-6)


def test_a_log_link_is_dropped_once_its_output_changes_sign():
    seen = np.linspace(-0.1, 3, 30)[:, None]
    components = OutputMap.fit(
        Link.of(np.array([LOG]), seen), seen, np.ones_like(seen), np.full(30, True)
    )
    assert_allclose(components.invert(components(seen)), seen)


@settings(derandomize=True, database=None, deadline=None, max_examples=15)
@given(st.lists(st.tuples(st.integers(-300, 300), st.floats(-3, 3)), min_size=1, max_size=3))
def test_outputs_of_any_size_and_sign_are_learnt(columns):
    """The likelihood reads one output, and ignores the others."""
    exponents, shifts = np.array(columns).T
    inputs = np.random.default_rng(0).normal(size=(60, 2))
    outputs = np.c_[inputs.sum(axis=1), (np.sin(inputs[:, :1]) + shifts) * 10.0**exponents]
    runs = Runs(
        Run(u, z, (z.shape,), None, None, 0.0, "explore")
        for u, z in zip(inputs, outputs, strict=True)
    )

    def loglik(rows, z):
        return -(z[:, 0] ** 2) / 2, -z * (np.arange(z.shape[1]) == 0)

    logp = loglik(None, outputs)[0]
    posterior = PosteriorSummary(np.zeros(40), logp[:40], loglik, 2, 0.0, False)
    with np.errstate(all="ignore"):
        emulator = Emulator.fit(Runs(runs[:40]), posterior, [ModeDraws(inputs, logp)], None)
        predicted = emulator.predict(inputs[40:]).outputs
    assert np.isfinite(predicted).all()
    assert_allclose(predicted[:, 0], outputs[40:, 0], atol=0.05)
