from dataclasses import replace

import numpy as np
import pytest

from pymc_gphmc.common.errors import ResultError
from pymc_gphmc.execution.stored_evaluator import open_evaluator

POINT = np.array([[1.0, 2.0]])


def raising(error):
    def function(inputs):
        raise error

    return function


def test_outputs_are_flattened_and_their_shapes_kept(simulator):
    function = lambda x: [np.outer(x, x).astype("float32"), x.sum()]  # noqa: E731
    (call,) = open_evaluator(simulator(function)).evaluate(POINT, "search")
    assert call.outputs.tolist() == [1, 2, 2, 4, 3]
    assert call.outputs.dtype == np.float64
    assert call.shapes == ((2, 2), ())
    assert (call.failure, call.jacobian, call.phase, call.replayed) == (None, None, "search", False)


def test_a_call_shares_no_memory_with_the_simulator_or_the_caller(simulator):
    buffer, inputs = np.zeros(2), np.array([[1.0, 2.0], [3.0, 4.0]])

    def careless(x):
        buffer[:] = x
        x[:] = 0
        return buffer

    first, _ = open_evaluator(simulator(careless)).evaluate(inputs, "search")
    inputs[:] = 7
    assert first.inputs.tolist() == first.outputs.tolist() == [1, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -1e15, -1e300, 1e300])
def test_no_value_is_a_failure_in_itself(simulator, value):
    (call,) = open_evaluator(simulator(lambda x: np.array([0, value]))).evaluate(POINT, "search")
    assert call.failure is None
    np.testing.assert_equal(call.outputs, [0, value])


def test_the_reviewed_run_is_returned_and_stored(simulator, path):
    def review(row, run):
        return replace(run, outputs=None, shapes=(), failure="NaN") if row == 1 else run

    points = np.r_[POINT, -POINT]
    for evaluator in open_evaluator(simulator()), open_evaluator(simulator(), store=path):
        runs = evaluator.evaluate(points, "search", review=review)
        assert [run.failure for run in runs] == [None, "NaN"]
    assert [run.failure for run in evaluator.evaluate(points, "search")] == [None, "NaN"]


def test_an_exception_is_a_failure_with_its_traceback(simulator):
    (call,) = open_evaluator(simulator(raising(ValueError("stiff\nvery")))).evaluate(
        POINT, "search"
    )
    assert call.failure.startswith("ValueError: stiff\nTraceback")
    assert "raise error" in call.failure


@pytest.mark.parametrize("error", [KeyboardInterrupt, ResultError])
def test_an_interrupt_or_a_mistake_is_not_a_failure(simulator, error):
    with pytest.raises(error):
        open_evaluator(simulator(raising(error()))).evaluate(POINT, "search")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"workers": 0}, ValueError, "positive integer"),
        ({"workers": 2.5}, ValueError, "positive integer"),
        ({"executor": "dask"}, TypeError, "get_executor"),
        ({"store": True}, TypeError, "must be a path"),
    ],
)
def test_bad_options_are_refused_at_once(simulator, options, error, message):
    with pytest.raises(error, match=message):
        open_evaluator(simulator(), **options)


def test_batches_may_be_empty_but_not_misshapen(simulator, path):
    for evaluator in open_evaluator(simulator()), open_evaluator(simulator(), store=path):
        assert evaluator.evaluate(np.empty((0, 2)), "search") == evaluator.inherit("run") == []
        with pytest.raises(ValueError, match=r"\(2,\), not \(B, 2\)"):
            evaluator.evaluate(POINT[0], "search")
