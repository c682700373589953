"""Every invocation of a stochastic blackbox has random numbers of its own, which repeat."""

from functools import partial

import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_gphmc import blackbox
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.model.factorisation import Factorisation


def two_blackboxes(wrap, x):
    return wrap()(x, 1.0) + wrap()(x, 1.0)


def a_loop_over_equal_data(wrap, x):
    estimate = wrap()
    return sum(estimate(x, seen) for seen in (1.0, 1.0))


def a_map_over_equal_data(wrap, x):
    return pt.vectorize(wrap(), signature="(),()->()")(x, pt.ones(2)).sum()


def a_scan_over_equal_data(wrap, x):
    estimate = wrap()
    options = {"sequences": [pt.arange(2) // 2], "non_sequences": [x], "return_updates": False}
    return pytensor.scan(lambda seen, x: estimate(x, seen), **options).sum()


def noting_model(build, numbers, **options):
    def noise(x, seen, rng):
        drawn = rng.normal(size=x.shape)
        numbers.extend(drawn.flat)
        return drawn

    with pm.Model() as model:
        wrap = partial(blackbox, noise, stochastic=True, **options)
        pm.Potential("loglik", build(wrap, pm.Normal("x")))
    return model


@pytest.mark.parametrize("workers", [None, 1, 4], ids=["plain", "one row", "four rows"])
@pytest.mark.parametrize(
    "build", [two_blackboxes, a_loop_over_equal_data, a_map_over_equal_data, a_scan_over_equal_data]
)
def test_no_two_invocations_share_numbers_and_the_model_built_again_repeats_them(build, workers):
    def drawn():
        model = noting_model(build, numbers := [], vectorized=workers is not None)
        evaluator = Evaluator(Factorisation(model).simulator, workers=workers)
        runs = evaluator.evaluate([[0.1], [0.2]], "search")
        assert sum(run.outputs[0] for run in runs) == pytest.approx(sum(numbers))
        return sorted(numbers)

    first = drawn()
    assert len(first) == len(set(first)) == 4
    assert drawn() == first


def test_two_blackboxes_differ_under_other_samplers_too():
    model = noting_model(two_blackboxes, numbers := [])
    model.compile_logp()({"x": 0.1})
    assert len(numbers) == len(set(numbers)) == 2
