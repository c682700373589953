"""The network's gradients meet finite differences, and held-out runs decide whether it is used."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc.emulator import network_fitting
from pymc_gphmc.emulator.documents import describe_emulator, rebuild_emulator
from pymc_gphmc.emulator.network import Basis, Network
from pymc_gphmc.emulator.network_fitting import reading
from pymc_gphmc.emulator.outputs import Compression
from pymc_gphmc.mcmc.swap import surrogate_error
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.state import surrogate_file
from tests.factorised import Factorised, Normal, true_density_of
from tests.support import SEED, slopes

SIZE = 6
DIRECTIONS = np.random.default_rng(0).normal(size=(SIZE, 3))


def hinges(x):
    """Sharp bends along oblique directions, as a rate model has on a log scale."""
    return np.logaddexp(0, 3 * x @ DIRECTIONS) / 3


def bowl(x):
    return (x @ DIRECTIONS) ** 2 / 10


def random_network(rng, n_squares):
    layers = [rng.normal(size=(5, 4)), rng.normal(size=(4, 9))]
    coefficients = rng.normal(size=(1 if n_squares else 2, 13))
    return Network(layers, coefficients, rng.normal(size=(n_squares, 13)), np.eye(13))


def fitted(function, likelihood, n_runs, last=None, phase="explore"):
    """A density that is learnt from the prior's draws, its runs, and its error at new draws."""
    factorised = Factorised(function, Normal(0, 1), likelihood, size=SIZE)
    rng = np.random.default_rng(SEED)
    positions = factorised.prior_draws(n_runs + 200, rng)
    seen, new = (
        true_density_of(factorised)(Batch(each, phase)) for each in np.split(positions, [n_runs])
    )
    draws = State(seen.positions, seen.logp, np.zeros_like(seen.positions)).rows(seen.logp > -1e4)
    with np.errstate(all="ignore"):
        density = SurrogateDensity.fit(factorised, seen, [draws], last, 0.2, False)
    return density, seen.runs, surrogate_error(new.logp - density.value(new.positions))


@pytest.fixture(scope="module")
def hinged():
    return fitted(hinges, Normal(0.5, 0.5), 400)


@pytest.mark.parametrize("n_squares", [0, 3], ids=["predictions", "log-likelihood"])
def test_the_gradient_by_the_features(n_squares):
    rng = np.random.default_rng(SEED)
    network = random_network(rng, n_squares)
    features = rng.normal(size=(7, 3))
    components, pullback = network(features)
    cotangents = rng.normal(size=components.shape)
    numeric = slopes(lambda x: (network(x)[0] * cotangents).sum(axis=1), features)
    assert_allclose(pullback(cotangents), numeric, rtol=1e-5, atol=1e-5)


def test_the_gradient_of_the_training_loss_by_the_weights():
    rng = np.random.default_rng(SEED)
    first, second = random_network(rng, 0).layers
    features = rng.normal(size=(60, 3))
    targets = np.sin(features[:, :2])
    weights = rng.dirichlet(np.ones(60))

    def loss(flat):
        values = Basis.at(features, [flat.reshape(first.shape), second]).values
        precision = values * weights @ values.T + network_fitting._RIDGE * np.eye(len(values))
        moments = values * weights @ targets
        explained = np.vdot(moments, np.linalg.solve(precision, moments))
        return np.log(weights @ np.sum(targets**2, axis=1) - explained)

    basis = Basis.at(features, [first, second])
    by_values = network_fitting.projected_gradient(basis.values, targets, weights)
    analytic = basis.pullback(by_values)[1][0] @ basis.values[:4].T
    numeric = slopes(lambda rows: np.array([*map(loss, rows)]), first.reshape(1, -1))
    assert_allclose(analytic.ravel(), numeric[0], rtol=1e-3, atol=1e-4)


def test_a_network_can_be_rewritten_to_read_other_features():
    rng = np.random.default_rng(SEED)
    network = random_network(rng, 3)
    change = rng.normal(size=(2, 3))
    shift = rng.normal(size=3)
    layers = [reading(each, change, shift) for each in network.layers]
    rewritten = Network(layers, *(reading(each, change, shift) for each in network[1:]))
    features = rng.normal(size=(7, 2))
    assert_allclose(rewritten(features)[0], network(features @ change + shift)[0])


def test_compression_is_undone_and_keeps_predictions_possible():
    typical = np.array([[-3.0, 5.0, 0.2], [-2.0, 6.0, 0.3]])
    link = Compression.of(typical, np.full((2, 3), 10.0), np.array([-9, 0, 0]), np.array([9, 9, 1]))
    assert_allclose(link.invert(link(typical)), typical)
    numeric = slopes(lambda linked: link.invert(linked).sum(axis=1), link(typical))
    assert_allclose(link.pullback(typical, np.ones((2, 3))), numeric, rtol=1e-5)
    assert link(np.full((1, 3), 1e100)).max() < 300
    assert link.invert(np.full((1, 3), -20.0))[0, 1:].tolist() == [0, 0]
    assert link.invert(np.full((1, 3), 20.0))[0, 2] == 1


def test_hinges_are_learnt_by_a_network_and_better_than_without(hinged, monkeypatch):
    density, _, error = hinged
    assert density.emulator.has_network
    monkeypatch.setattr("pymc_gphmc.emulator.fitting._LEAST_TYPICAL", np.inf)
    plain, _, plain_error = fitted(hinges, Normal(0.5, 0.5), 400)
    assert not plain.emulator.has_network
    assert error < plain_error / 2


def test_a_smooth_simulator_gets_no_network():
    density, _, error = fitted(bowl, Normal(0.5, 0.5), 200)
    assert not density.emulator.has_network
    assert error < 0.05


@pytest.mark.parametrize(("phase", "has_network"), [("search", False), ("explore", True)])
def test_the_search_alone_cannot_vouch_for_a_network_of_a_log_likelihood(phase, has_network):
    def loglik(x):
        return -2 * np.sum((hinges(x) - 0.5) ** 2)

    density, *_ = fitted(loglik, None, 600, phase=phase)
    assert density.emulator.has_network == has_network


def test_the_density_with_a_network_has_the_right_gradient(hinged):
    target = hinged[0].target
    positions = np.random.default_rng(SEED).normal(0, 0.5, (20, SIZE))
    assert_allclose(target.density(positions)[1], slopes(target.logp, positions), 1e-3, 1e-3)


def test_a_fit_goes_on_from_the_last_weights(hinged, monkeypatch):
    """With no steps, the hidden units stay as they were, though more runs change the features."""
    density, runs, _ = hinged

    def hidden_units(emulator):
        hyper = emulator.experts[0].hyper
        return Basis.at(hyper.input_map(runs.inputs), hyper.network.layers).values[1 + SIZE :]

    monkeypatch.setattr(network_fitting, "_N_STEPS", 0)
    refitted, *_ = fitted(hinges, Normal(0.5, 0.5), 450, density.emulator)
    assert_allclose(hidden_units(refitted.emulator), hidden_units(density.emulator), atol=1e-4)


def test_outputs_that_explode_elsewhere_do_not_spoil_the_fit(hinged):
    def exploding(x):
        return hinges(x) * (1e100 if x[0] > 1.5 else 1)

    density, *_ = fitted(exploding, Normal(0.5, 0.5), 400, hinged[0].emulator)
    inputs = np.random.default_rng(SEED).normal(0, 0.4, (100, SIZE))
    assert np.abs(density.outputs(inputs) - hinges(inputs)).mean() < 0.03


def test_far_runs_that_the_network_misses_do_not_mislead_the_kernel(hinged, monkeypatch):
    def steep_far_out(x):
        return hinges(x) + 20 * max(np.abs(x).max() - 2, 0)

    def forgiving(outputs):
        """Heavy tails, as with an unknown noise level, leave those runs only a few nats down."""
        white = 2 * outputs - 1
        return -1.5 * np.log1p(white**2 / 2).sum(axis=1), -3 * white / (1 + white**2 / 2)

    monkeypatch.setattr(network_fitting, "_N_STEPS", 0)
    density, *_ = fitted(steep_far_out, forgiving, 400, hinged[0].emulator)
    design = density.emulator.experts[0].hyper.design
    inputs = np.random.default_rng(SEED).normal(0, 0.4, (100, SIZE))
    with_kernel = density.outputs(inputs) - hinges(inputs)
    without = design.output_map.invert(design.mean(inputs)) - hinges(inputs)
    assert np.abs(with_kernel).mean() < 1.02 * np.abs(without).mean()


def test_a_file_holds_the_network(hinged, tmp_path):
    density, runs, _ = hinged
    surrogate_file.write({"emulator": describe_emulator(density.emulator)}, tmp_path / "file.npz")
    rebuilt = rebuild_emulator(surrogate_file.read(tmp_path / "file.npz")["emulator"], runs)
    inputs = np.random.default_rng(SEED).normal(size=(20, SIZE))
    assert_allclose(replace(density, emulator=rebuilt).value(inputs), density.value(inputs))
    assert_allclose(rebuilt.uncertainty(inputs), density.emulator.uncertainty(inputs))
