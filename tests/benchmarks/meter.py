"""Count and time the expensive function's calls, where no sampler can get around the count."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op

from pymc_gphmc.common.compat import Differentiable


@dataclass
class Usage:
    calls: int = 0
    model_seconds: float = 0.0
    seconds: float = 0.0

    @property
    def overhead(self):
        """The seconds spent outside the model, if its calls were made one after another."""
        return self.seconds - self.model_seconds


# Numba and Dask call copies of an Op, so the total belongs to the process and not to the Op.
_TOTAL, _LOCK = Usage(), threading.Lock()


@contextmanager
def metered():
    """Yield a `Usage`, which when the block ends holds what this process spent inside it."""
    usage, calls, model_seconds, began = Usage(), _TOTAL.calls, _TOTAL.model_seconds, perf_counter()
    try:
        yield usage
    finally:
        usage.seconds = perf_counter() - began
        usage.calls = _TOTAL.calls - calls
        usage.model_seconds = _TOTAL.model_seconds - model_seconds


def call(function, x):
    """Call `function` and put it on the bill."""
    began = perf_counter()
    try:
        with np.errstate(all="ignore"):
            return function(x)
    finally:
        with _LOCK:
            _TOTAL.calls += 1
            _TOTAL.model_seconds += perf_counter() - began


class Metered(Op):
    """An opaque function of one vector, with no derivative.

    It remembers its `memory` latest results, and does not charge for those again.
    """

    def __init__(self, function, shape=(), memory=0):
        self.function, self.shape, self.memory, self.recent = function, shape, memory, {}

    def make_node(self, x):
        return Apply(self, [x], [pt.tensor(dtype="float64", shape=self.shape)])

    def perform(self, node, inputs, outputs):
        [x] = inputs
        result = self.recent.pop(key := x.tobytes(), None)
        self.recent[key] = result = call(self.function, x) if result is None else result
        if len(self.recent) > self.memory:
            del self.recent[next(iter(self.recent))]
        outputs[0][0] = np.array(result, dtype=float)


class MeteredWithGradient(Differentiable, Op):
    """An opaque function that returns a scalar and its gradient, for the price of one call."""

    def __init__(self, function):
        self.function = function

    def make_node(self, x):
        return Apply(self, [x], [pt.dscalar(), x.type()])

    def perform(self, node, inputs, outputs):
        for cell, result in zip(outputs, call(self.function, *inputs), strict=True):
            cell[0] = np.array(result, dtype=float)

    def pullback(self, inputs, outputs, cotangents):
        _, gradient = outputs
        return [cotangents[0] * gradient]
