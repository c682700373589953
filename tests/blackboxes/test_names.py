"""A blackbox takes its arguments by name, and can name its results."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc import EvaluationError, GPHMCWarning, blackbox
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.model.factorisation import Factorisation
from tests.marks import posix

SHAPE = {"peak": (), "depth": 2}
WIDTH = pt.dscalar("width")
SLOPE = pt.dscalar("slope")
POINT = {WIDTH: 2.0, SLOPE: 3.0}


def storm(width, slope):
    return {"depth": np.stack([width, slope**2], axis=-1), "peak": width * slope, "log": "fine"}


def values(results):
    outputs = pytensor.function([*POINT], [*results.values()], on_unused_input="ignore")
    return {key: each.tolist() for key, each in zip(results, outputs(*POINT.values()), strict=True)}


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (storm, {}),
        (lambda **named: storm(**named), {}),
        (lambda *, slope, width: storm(width, slope), {}),
        (lambda width, hours=24, slope=1: storm(width, slope), {}),
        (lambda width, rng, slope: storm(width, slope), {"stochastic": True}),
        (storm, {"vectorized": True}),
        pytest.param(
            lambda width, slope: {"peak": width * slope, "depth": [width, slope**2]},
            {"timeout": 60},
            marks=posix,
        ),
    ],
)
def test_the_order_of_keywords_does_not_matter(function, options):
    solver = blackbox(function, SHAPE, **options)
    for results in solver(width=WIDTH, slope=SLOPE), solver(slope=SLOPE, width=WIDTH):
        assert values(results) == {"peak": 6, "depth": [2, 9]}
    assert values(solver(slope=WIDTH, width=SLOPE))["depth"] == [3, 4]


def test_all_ways_to_write_a_call_share_one_result(counter):
    solver = blackbox(lambda width, slope: counter.counting(storm)(width, slope), SHAPE)
    for results in (
        solver(WIDTH, SLOPE),
        solver(WIDTH, slope=SLOPE),
        solver(slope=SLOPE, width=WIDTH),
    ):
        values(results)
    assert len(counter) == 1


def test_keywords_may_be_anything_and_other_ones_give_other_results():
    solver = blackbox(lambda x, name=0, self=0: x + 10 * name + 100 * self)
    assert [solver(1, name=2).eval(), solver(1, self=2).eval()] == [21, 201]


@pytest.mark.parametrize(
    "shape",
    [
        {"peak": (), "depth": None},
        {"peak": (), "depth": lambda slope, width: 2},
        lambda width, slope: {"peak": (), "depth": 2},
    ],
)
def test_a_named_shape_may_be_open_or_a_rule(shape):
    results = blackbox(storm, shape)(slope=SLOPE, width=WIDTH)
    assert values(results) == {"peak": 6, "depth": [2, 9]}


def slopes(width, slope):
    return {"peak": (slope, width), "depth": ([1, 0], [0, 2 * slope])}


GRADIENTS = {
    "by result, in order": slopes,
    "with other parameters": lambda w, s: slopes(w, s),
    "in the gradient's own order": lambda slope, width: {
        key: pair[::-1] for key, pair in slopes(width, slope).items()
    },
    "by result and argument": lambda **named: {
        key: dict(zip(["width", "slope"], pair, strict=True))
        for key, pair in slopes(**named).items()
    },
    "by argument and result": lambda width, slope: [
        {key: pair[place] for key, pair in slopes(width, slope).items()} for place in (0, 1)
    ],
}


@pytest.mark.parametrize("form", GRADIENTS)
def test_a_gradient_of_named_results(form):
    results = blackbox(storm, SHAPE, gradient=GRADIENTS[form])(slope=SLOPE, width=WIDTH)
    of_both = pt.grad(results["peak"] + results["depth"] @ [10, 100], [WIDTH, SLOPE])
    of_one = pt.grad(results["depth"][1], SLOPE)
    assert values(dict(enumerate([*of_both, of_one]))) == {0: 13, 1: 602, 2: 6}


def test_a_vectorised_gradient_and_coarse_model_take_names():
    def batched(width, slope):
        return {"peak": (slope, width), "depth": ([[1, 0]], [[0, 2 * slope[0]]])}

    def coarse(slope, width):
        return storm(width + 1, slope)

    solver = blackbox(storm, SHAPE, gradient=batched, coarse=coarse, vectorized=True)
    with pm.Model() as model:
        pm.Potential("loglik", solver(slope=pm.Normal("s"), width=pm.Normal("w"))["peak"])
    simulator = Factorisation(model).simulator
    assert_allclose(simulator(np.array([2.0, 3.0]), True)[1], [[3, 2], [1, 0], [0, 6]])
    assert_allclose(np.hstack(simulator.coarse(np.array([2.0, 3.0]), False)[0]), [9, 3, 9])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"peak": 1.0, "height": [1, 2]}, r"the key 'depth', and returned the keys \['peak', 'he"),
        (
            {"peak": 1.0, "depth": [1, 2, 3]},
            r"for 'depth', returned shape \(3,\), but shape \(2,\)",
        ),
        ([1.0, 2.0, 3.0], "the key 'peak', and returned list"),
    ],
)
def test_a_missing_key_or_a_wrong_shape_is_named(value, message):
    with pytest.raises(EvaluationError, match=message):
        values(blackbox(lambda width: value, SHAPE)(WIDTH))


def test_a_failure_fills_every_result_with_nan():
    solver = blackbox(lambda x: np.nan if x == 2 else storm(x, 1 / int(x - 3)), SHAPE)
    assert np.isnan(np.hstack([*values(solver(WIDTH)).values()])).all()
    with pytest.warns(GPHMCWarning, match="ZeroDivisionError"):
        assert np.isnan(np.hstack([*values(solver(SLOPE)).values()])).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: blackbox(storm, {"depth": 0}), r"shape\['depth'\] must be a positive"),
        (lambda: blackbox(storm, {}), "names for its keys"),
        (lambda: blackbox(storm)(width=1, slop=2), "slop"),
        (lambda: blackbox(lambda **k: 0, coarse=lambda a, b: 0)(x=1, y=2), "goes with"),
    ],
)
def test_mistakes_are_refused_before_any_call(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_derivatives_by_keywords_that_have_no_order_must_come_in_a_dict():
    product = blackbox(lambda **k: k["b"] * k["a"], gradient=lambda **k: (k["a"], k["b"]))
    with pytest.raises(EvaluationError, match="each of a, b, in a dict"):
        pt.grad(product(b=WIDTH, a=SLOPE), WIDTH).eval(POINT)


def test_a_run_holds_every_result_under_its_name_though_the_likelihood_reads_one():
    with pm.Model() as model:
        solver = blackbox(storm, SHAPE)
        width = pm.Normal("w")
        pm.Normal("y", solver(slope=pm.Normal("s"), width=width)["depth"], observed=[0, 0])
        alone = Factorisation(model).simulator
        pm.Normal("z", solver(width, 0.5)["peak"], observed=0)
    [run] = Evaluator(alone).evaluate([[2.0, 3.0]], "search")
    assert alone.names.input_labels == ["width", "slope"]
    assert alone.names.output_labels(run.shapes) == ["peak", "depth[0]", "depth[1]"]
    assert run.outputs.tolist() == [6, 2, 9]
    assert Factorisation(model).simulator.names.outputs == ["peak", "depth", "peak.1", "depth.1"]
