"""Every difference between PyMC 5 (PyTensor 2) and PyMC 6 (PyTensor 3)."""

import warnings
from collections.abc import Sequence
from typing import Any

import arviz
import numpy as np
import pytensor
from pytensor.graph import Apply, Op, Variable

PYTENSOR_3 = hasattr(Op, "pullback")


class Differentiable:
    """Mixin for an Op that defines `pullback`, which PyTensor 2 calls `L_op`."""

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Any
    ) -> list[Variable]:
        raise NotImplementedError

    if not PYTENSOR_3:

        def L_op(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
            return self.pullback(inputs, outputs, cotangents)


class ShapedOp:
    """Mixin for an Op that defines `output_shapes`, to serve either form of `infer_shape`.

    `infer_shape` lost its argument `fgraph` after PyTensor 3.0.
    """

    def output_shapes(self, node: Apply, input_shapes: Any) -> list[tuple[Any, ...]]:
        raise NotImplementedError

    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        node, input_shapes = args[-2:]
        return self.output_shapes(node, input_shapes)


class ChainHooks:
    """Mixin for a step method, which makes either version's per-chain hook call `start_chain`."""

    def start_chain(self, rng: np.random.Generator) -> None:
        raise NotImplementedError

    def set_rng(self, rng: np.random.Generator) -> None:
        self.start_chain(np.random.default_rng(rng))

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        self.start_chain(np.random.default_rng(rng))


def compile_function(
    inputs: Sequence[Variable], outputs: Sequence[Variable], mode: Any = None
) -> Any:
    """Return a compiled PyTensor function that does not check its inputs.

    PyTensor 3's warning that an Op runs Python is silenced. Numba's fast math is turned off,
    because it rounds differently in fresh and in cached code, so that a script would not reproduce
    the results of its first execution.
    """
    with warnings.catch_warnings(), pytensor.config.change_flags(numba__fastmath=False):
        warnings.filterwarnings("ignore", "Numba will use object mode")
        return pytensor.function(
            list(inputs), list(outputs), mode=mode, on_unused_input="ignore", trust_input=True
        )


def pareto_k(log_weights: np.ndarray) -> float:
    """Return ArviZ's estimate of the Pareto shape k of the weights' upper tail.

    The result is -inf if the largest weights are all equal, since there is then no tail.
    """
    n_tail = int(min(len(log_weights) / 5, 3 * np.sqrt(len(log_weights))))
    if np.ptp(np.sort(log_weights)[-n_tail:]) < 1e-9:  # ArviZ 1 would raise, and ArviZ 0 say inf.
        return -np.inf
    if hasattr(arviz, "psislw"):
        return float(arviz.psislw(log_weights.copy())[1])
    from arviz_stats.base import array_stats

    # ArviZ's own log_weights=True does not undo the logarithm.
    weights = np.exp(log_weights - log_weights.max())
    return float(array_stats.pareto_khat(weights[None], r_eff=1, tail="right"))
