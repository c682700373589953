"""The simulator's side of the cut: it really runs, and says what data it holds."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph

from pymc_gphmc import blackbox
from pymc_gphmc.execution.call import call_simulator
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.opaque import is_opaque


def simulator_of(predict):
    with pm.Model() as model:
        pm.Normal("y", predict(pm.Normal("x")), observed=0.5)
    return Factorisation(model).simulator


def in_scan(op, x):
    return pytensor.scan(op, outputs_info=x, n_steps=2, return_updates=False)[-1]


def in_inner_graph(op, x):
    inner = pt.scalar()
    return OpFromGraph([inner], [op(inner)], inline=False)(x)


@pytest.mark.parametrize("nest", [in_scan, in_inner_graph])
def test_a_nested_blackbox_repeats_its_calls_and_names_its_failures(nest):
    rng = np.random.default_rng(0)
    op = blackbox(lambda x: rng.normal() if x < 50 else 1 / 0)
    simulator = simulator_of(lambda x: nest(op, x))
    first, second, third = (
        call_simulator(simulator, np.array([x]), "check", False) for x in (1.0, 1.0, 99.0)
    )
    assert first.outputs != second.outputs
    assert third.failure.startswith("ZeroDivisionError")


def test_the_data_key_follows_the_data_but_not_their_last_bits():
    def key(*data):
        op = blackbox(lambda x, *data: x)
        return simulator_of(
            lambda x: op(x, *(pm.Data(f"data{i}", each) for i, each in enumerate(data)))
        ).data_key

    assert key() == ""
    assert key(1.0, 2.0) == key(np.nextafter(1, 0), np.nextafter(2, 3))
    others = [(1.0, 2.0), (2.0, 1.0), (1.0001, 2.0), (1e-60, 2.0), (2e-60, 2.0)]
    assert len({key(*data) for data in others}) == len(others)


def test_a_wrapped_jax_function_is_opaque():
    def pytensor_op(name):
        members = {"__module__": "pytensor.link.jax.ops", "make_node": None, "perform": None}
        return type(name, (pytensor.graph.Op,), members)()

    assert is_opaque(pytensor_op("JAXOp"))
    assert not is_opaque(pytensor_op("Other"))
