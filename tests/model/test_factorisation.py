"""Whatever the model, the two sides of the cut add up to PyMC's own log density."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.true_density import Batch
from tests.factorised import true_density_of
from tests.marks import slow
from tests.model.zoo import ZOO
from tests.support import Counter, slopes

LARGE = "gaussian_process_noise", "lkj_correlation", "lkj_noise", "mixture_noise"


@pytest.fixture(
    scope="module", params=[*(name for name in ZOO if name not in LARGE), *slow(*LARGE)]
)
def case(request, tmp_path_factory):
    """A model of the zoo, cut and evaluated at three positions."""
    specimen, counter = ZOO[request.param], Counter(tmp_path_factory.mktemp("cut") / "counter")
    with pm.Model() as model:
        emulate = specimen.build(counter.counting)
    factorisation = Factorisation(model, emulate).compile()
    calls_to_factorise = len(counter)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (3, factorisation.layout.size))
    positions = factorisation.initial + noise * factorisation.layout.continuous
    evaluations = true_density_of(factorisation)(Batch(positions, "search"))
    return SimpleNamespace(
        name=request.param,
        expected=specimen,
        factorisation=factorisation,
        counter=counter,
        calls_to_factorise=calls_to_factorise,
        calls_to_evaluate=len(counter) - calls_to_factorise,
        positions=positions,
        outputs=np.array([evaluation.outputs for evaluation in evaluations]),
        logp=[evaluation.logp for evaluation in evaluations],
    )


def test_the_cut_falls_where_it_should(case):
    assert case.factorisation.subject.startswith(case.expected.subject)
    assert case.factorisation.simulator.n_inputs == case.expected.n_inputs
    assert case.outputs.shape[1] == case.expected.n_outputs
    assert not case.factorisation.is_stale()


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_the_log_density_is_pymcs(case):
    logp = case.factorisation.model.compile_logp(mode="FAST_COMPILE")
    assert np.isfinite(case.logp).all()
    assert_allclose(
        case.logp, [logp(case.factorisation.layout.unflatten(x)) for x in case.positions], 1e-7
    )


def test_only_an_evaluation_calls_the_simulator(case):
    runs_per_call = {"vectorised_op": 2, "inside_scan": 2}
    runs_per_call |= dict.fromkeys(["differential_equation", "no_opaque_op"], 0)
    runs_per_call |= {"chosen_scan_by_name": 0}
    case.counter.reset()
    inputs, _ = case.factorisation.before(case.positions)
    case.factorisation.pullback(case.positions, inputs)
    case.factorisation.after(case.positions, case.outputs)
    assert len(case.counter) == 0
    # A free variable that depends on the simulator needs a call for its initial value.
    assert case.calls_to_factorise == (case.name in ("prior_from_simulator", "missing_data"))
    assert case.calls_to_evaluate == 3 * runs_per_call.get(case.name, 1)


def test_gradients_meet_finite_differences(case):
    factorisation, x, z, smooth = (
        case.factorisation,
        case.positions,
        case.outputs,
        case.factorisation.layout.continuous,
    )
    cotangent = np.random.default_rng(1).normal(size=(len(x), factorisation.simulator.n_inputs))
    pairs = [
        (factorisation.pullback(x, cotangent)[0], slopes(lambda x: factorisation.before(x)[1], x)),
        (
            factorisation.pullback(x, cotangent)[1],
            slopes(lambda x: (cotangent * factorisation.before(x)[0]).sum(1), x),
        ),
        (factorisation.after(x, z)[1], slopes(lambda x: factorisation.after(x, z)[0], x)),
    ]
    for analytic, numeric in pairs:
        assert_allclose(analytic[:, smooth], numeric[:, smooth], rtol=1e-5, atol=1e-6)
    assert_allclose(
        factorisation.after(x, z)[2], slopes(lambda z: factorisation.after(x, z)[0], z), 1e-5, 1e-6
    )
