"""Many inputs: blocks of outputs that read few of them, and subspaces."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc import GPHMC, Surrogate, blackbox, explore, report
from pymc_gphmc.design import routes
from pymc_gphmc.design.history import History
from pymc_gphmc.design.structure import find_blocks
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.starts import prior_draws
from pymc_gphmc.posterior.exact import Batch, ExactDensity
from pymc_gphmc.simulator.evaluator import Evaluator
from tests.support import Opaque, assert_moments, calls_made, sample, slopes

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


def blocks_of(model):
    """The blocks as sets of inputs, and the calls that it took to find them."""
    factorisation, rng = Factorisation(model).compile(), np.random.default_rng(1)
    exact = ExactDensity(factorisation, Evaluator(factorisation.simulator))
    [start] = exact(Batch(factorisation.initial[None], "search"))
    draws = prior_draws(model, factorisation.layout, factorisation.initial, 16, rng)
    asking, answers = (
        find_blocks(history := History(factorisation, None, 1), start, draws, rng),
        None,
    )
    try:
        while True:
            answers = exact(asking.send(answers))
    except StopIteration as end:
        return sorted((set(block.inputs.tolist()) for block in end.value), key=min), history.n_calls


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
    assert blocks_of(population(predict)) == (pairs(8), 0)


def test_probing_grows_as_the_logarithm_of_the_subjects():
    found = {n: blocks_of(population(Opaque(decay, (n, 3)), n)) for n in (10, 100)}
    assert all(blocks == pairs(n) for n, (blocks, _) in found.items())
    assert found[100][1] < 2 * found[10][1] < 200


def test_a_shared_input_joins_every_block_despite_a_solvers_noise():
    def loglik_of_each(x):
        return -((x[:-1] * x[-1] - 1) ** 2) * (1 + 1e-9 * np.sin(1e3 * x.sum()))

    with pm.Model() as model:
        pm.Potential("loglik", Opaque(loglik_of_each, [20])(pm.Normal("x", 2, shape=21)))
    assert blocks_of(model)[0] == [{i, 20} for i in range(20)]


def test_a_simulator_with_no_blocks_costs_four_calls():
    mixing = np.random.default_rng(0).normal(size=(16, 16))
    assert blocks_of(
        population(Opaque(lambda x: decay((mixing @ x.ravel()).reshape(8, 2) / 9), (8, 3)))
    ) == ([], 4)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    from tests.support import Counter

    counter = Counter(tmp_path_factory.mktemp("study") / "counter")
    model = population(pt.vectorize(blackbox(counter.counting(decay), 3), signature="(k)->(t)"))
    with model:
        step = GPHMC(progressbar=False)
        return model, step, sample(step, 150), len(counter)


def test_a_population_is_learnt_in_few_calls_and_counted_honestly(study):
    _, step, trace, n_invocations = study
    result = report(trace, step.surrogate)
    assert step.surrogate.n_calls < 200
    assert trace.sample_stats["acceptance_rate"].mean() > 0.9
    assert result.invocations == n_invocations > 7 * calls_made(step, trace)
    assert "8 blocks" in result.facts["Structure"]


def test_the_means_of_a_non_centred_population_mix(study):
    _, step, trace, _ = study
    assert step._proposer.kernel.interweaving.proposal.free.sum() == 2
    assert az.ess(trace.posterior["mean"].values[..., 0]) > 0.5 * trace.sample_stats["lp"].size


def test_the_force_of_blocks_is_the_slope_of_their_density(study):
    q = study[1].surrogate.exploration.q
    positions = q.modes[0].draws.position[-4:] * [[1], [1], [4], [12]]
    force = q.density.value_and_gradient(positions)[1]
    assert_allclose(force, slopes(q.density.value, positions, 1e-5), rtol=1e-3, atol=1e-3)


def test_blocks_are_saved(study, tmp_path):
    model, step, *_ = study
    step.surrogate.save(tmp_path / "study.npz")
    old, new = (
        s.exploration.q for s in (step.surrogate, Surrogate.load(tmp_path / "study.npz", model))
    )
    positions = old.modes[0].draws.position[-9:]
    assert_allclose(new.density.value(positions), old.density.value(positions), atol=1e-6)


def test_wrong_blocks_are_noticed_and_given_up(monkeypatch):
    def mistaken(*_):
        return [Block(np.array([i]), np.array([i])) for i in range(13)]
        yield

    monkeypatch.setattr(routes, "find_blocks", mistaken)
    monkeypatch.setattr("pymc_gphmc.design.learning.PLANNED_DRAWS", 100)
    with pm.Model():
        predicted = Opaque(lambda x: x + np.roll(x, 1) / 2, [13])(pm.Normal("x", shape=13))
        pm.Normal("y", predicted, 0.5, observed=np.zeros(13))
        surrogate = explore(progressbar=False)
    assert surrogate.exploration.q.density.emulator.structure is None
    assert surrogate.error < 0.05


@pytest.mark.parametrize("has_gradient", [False, True], ids=["predictions", "gradient"])
def test_a_field_is_learnt_in_a_subspace(has_gradient, tmp_path):
    sensors = np.linalg.qr(np.random.default_rng(0).normal(size=(70, 3)))[0].T
    with pm.Model():
        x = pm.Normal("x", shape=70)
        if has_gradient:
            loglik = Opaque(
                lambda x: -4 * np.sum((sensors @ x - 1) ** 2),
                jacobian=lambda x: 8 * (1 - sensors @ x) @ sensors,
            )
            pm.Potential("loglik", loglik(x))
        else:
            pm.LogNormal(
                "y",
                pt.log(Opaque(lambda x: np.exp(sensors @ x), [3])(x)),
                8**-0.5,
                observed=[np.e] * 3,
            )
        explore(progressbar=False).save(tmp_path / "field.npz")
        step = GPHMC(surrogate=Surrogate.load(tmp_path / "field.npz"))
        trace = sample(step, 150)
    assert step.surrogate.n_calls < 500
    assert "subspace" in report(trace, step.surrogate).facts["Structure"]
    assert_moments(trace.posterior["x"].values @ sensors.T, 8 / 9, 1 / 3, min_ess=150)


def test_one_number_in_many_inputs_needs_a_gradient(counter):
    with pm.Model():
        pm.Potential("loglik", Opaque(np.sum, counter=counter)(pm.Normal("x", shape=65)))
        with pytest.raises(ValueError, match=r"one number in 65 inputs.*for each subject"):
            explore()
    assert len(counter) == 0
