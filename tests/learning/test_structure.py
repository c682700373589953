"""Many inputs: blocks of outputs that read few of them, and subspaces."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc import GPHMC, blackbox, explore, report
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.learning import structure
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.runs.run import Run
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.serialisation import deserialise, serialise
from tests.factorised import Factorised, Normal, explored, fitted_to_prior, true_density_of
from tests.handwritten import handwritten
from tests.support import SEED, Opaque, assert_moments, gphmc, sample, slopes

TIMES = np.array([0.0, 1.0, 2.0])


def decay(own):
    return np.exp(own[..., :1] - np.exp(own[..., 1:]) * TIMES / 2)


def population(predict, n=8):
    """Each subject's log amount is seen at time zero with normal noise, and little else is."""
    with pm.Model() as model:
        own = pm.Normal("mean", 0, 0.3, shape=2) + 0.3 * pm.Normal("z", shape=(n, 2))
        predicted = predict(own)
        pm.Normal("y", pt.log(predicted), 0.2, observed=np.tile(-TIMES / 2, (n, 1)))
    return model


def blocks_of(factorisation, n_parallel=1):
    """The blocks as sets of inputs, and the calls that it took to find them."""
    rng = np.random.default_rng(1)
    true_density = true_density_of(factorisation)
    prior = Prior.of(factorisation, rng)
    state = LoopState(evaluations=true_density(Batch(factorisation.initial[None], "search")))
    runs = Evaluations()
    while (state := structure.update_blocks(prior, state, runs, rng)).blocks is None:
        request = structure.probes(prior, state, n_parallel, rng)
        runs = true_density(Batch(request.positions, "search"))
        state = replace(state, request=request, n_calls=state.n_calls + len(runs))
    return sorted((set(block.inputs.tolist()) for block in state.blocks), key=min), state.n_calls


def subjects(n, function=decay):
    """A population in NumPy, whose subjects have nothing in common."""
    seen = Normal(np.tile(np.exp(-TIMES / 2), n), 0.2)
    return Factorised(lambda x: function(x.reshape(n, 2)).ravel(), Normal(0, 0.4), seen, size=2 * n)


def pairs(n):
    return [{2 * i, 2 * i + 1} for i in range(n)]


@pytest.mark.parametrize(
    "predict",
    [
        lambda own: pt.stack([blackbox(decay, 3)(own[i]) for i in range(8)]),
        pt.vectorize(blackbox(decay, 3), signature="(k)->(t)"),
    ],
    ids=["loop", "vectorize"],
)
def test_the_graph_shows_blocks_for_free(predict):
    assert blocks_of(Factorisation(population(predict)).compile()) == (pairs(8), 0)


def test_probing_grows_as_the_logarithm_of_the_subjects():
    found = {n: blocks_of(subjects(n)) for n in (10, 100)}
    assert all(blocks == pairs(n) for n, (blocks, _) in found.items())
    assert found[100][1] < 2 * found[10][1] < 200


def test_a_round_that_holds_a_probe_for_every_input_settles_the_blocks():
    assert blocks_of(subjects(10), n_parallel=50) == (pairs(10), 20)


def test_a_shared_input_joins_every_block_despite_a_solvers_noise():
    def loglik_of_each(x):
        return -((x[:-1] * x[-1] - 1) ** 2) * (1 + 1e-9 * np.sin(1e3 * x.sum()))

    def summed(rows):
        return rows.sum(axis=1), np.ones_like(rows)

    blocks, _ = blocks_of(Factorised(loglik_of_each, Normal(2, 1), summed, size=21))
    assert blocks == [{i, 20} for i in range(20)]


def test_a_simulator_with_no_blocks_costs_four_calls():
    mixing = np.random.default_rng(0).normal(size=(16, 16))
    mixed = subjects(8, lambda x: decay((mixing @ x.ravel()).reshape(8, 2) / 9))
    assert blocks_of(mixed) == ([], 4)


def test_the_force_of_blocks_is_the_slope_of_their_density():
    factorised = subjects(4)
    blocks = [Block(np.arange(2) + 2 * i, np.arange(3) + 3 * i) for i in range(4)]
    density, _ = fitted_to_prior(factorised, 40, blocks=blocks)
    positions = factorised.prior_draws(4, np.random.default_rng(2)) * [[1], [1], [4], [12]]
    force = density.value_and_gradient(positions)[1]
    assert_allclose(force, slopes(density.value, positions, 1e-5), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_curved_population_is_learnt_in_few_calls():
    with population(pt.vectorize(blackbox(decay, 3), signature="(k)->(t)")):
        step = GPHMC(rng=SEED, progressbar=False)
    assert step.surrogate.n_calls < 200
    assert sample(step, 50).sample_stats["acceptance_rate"].mean() > 0.9


@pytest.mark.slow
def test_wrong_blocks_are_noticed_and_given_up(monkeypatch):
    mistaken = [Block(np.array([i]), np.array([i])) for i in range(13)]
    monkeypatch.setattr(structure._ProbeResults, "blocks", lambda _: mistaken)
    monkeypatch.setattr("pymc_gphmc.learning.stopping.PLANNED_DRAWS", 100)
    ring = Factorised(lambda x: x + np.roll(x, 1) / 2, Normal(0, 1), Normal(0, 0.5), size=13)
    surrogate = explored(ring)
    assert surrogate.exploration.q.density.emulator.structure is None
    assert surrogate.error < 0.05


@pytest.mark.parametrize("has_gradient", [False, True], ids=["predictions", "gradient"])
def test_a_field_is_learnt_in_a_subspace(has_gradient):
    sensors = np.linalg.qr(np.random.default_rng(0).normal(size=(70, 3)))[0].T

    def loglik(x):
        return -4 * np.sum((sensors @ x - 1) ** 2)

    def slope(x):
        return 8 * (1 - sensors @ x) @ sensors

    def log_normal(outputs):
        value, by_logs = Normal(1, 8**-0.5)(np.log(outputs))
        return value, by_logs / outputs

    if has_gradient:
        field = Factorised(loglik, Normal(0, 1), size=70, jacobian=slope)
    else:
        field = Factorised(lambda x: np.exp(sensors @ x), Normal(0, 1), log_normal, size=70)
    surrogate = explored(field)
    copy = deserialise(serialise(surrogate.exploration, field), field, "a saved copy")
    surrogate.exploration = Exploration(**vars(copy))
    trace = sample(gphmc(surrogate), 150)
    assert surrogate.n_calls < 500
    assert "subspace" in report(trace, surrogate).facts["Structure"]
    assert_moments(trace.posterior["x"].values @ sensors.T, 8 / 9, 1 / 3, min_ess=150)


def test_one_number_in_many_inputs_needs_a_gradient(counter):
    with pm.Model():
        pm.Potential("loglik", Opaque(np.sum, counter=counter)(pm.Normal("x", shape=65)))
        with pytest.raises(ValueError, match=r"one number in 65 inputs.*for each subject"):
            explore()
    assert len(counter) == 0


@pytest.mark.parametrize("size", [16, 80], ids=["blocks", "a subspace"])
def test_failures_near_the_posterior_are_found_with_structure_too(size):
    factorised = Factorised(lambda x: x, Normal(0.0, 1.0), Normal(0.0, 3.0), size=size)
    blocks = [Block(pair, pair) for pair in np.arange(size).reshape(-1, 2)] * (size < 64)
    sound = handwritten(factorised, lambda x: x).exploration
    q = replace(sound.q, density=fitted_to_prior(factorised, 200, blocks)[0])
    near, far = (Run(np.full(size, x), None, (), None, "NaN", 0.0, "explore") for x in (0.5, 4))
    failed = Evaluations(Evaluation(run.inputs, -np.inf, run) for run in (near, far))
    assert q.density.emulator.structure
    assert replace(sound, q=q).extended(failed).failures_near_posterior() == (near,)


def test_blocks_are_found_among_many_subjects_and_however_weakly_outputs_depend_on_them():
    def uneven(own):
        return 1 + decay(own) * [1, 1e-5, 1e-5]

    blocks, n_calls = blocks_of(subjects(600, uneven))
    assert blocks == pairs(600)
    assert n_calls < 200
