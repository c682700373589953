"""The test on the true density that makes draws from a surrogate exact."""

from collections.abc import Callable

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.kernel import Transition


def extend(
    current: Transition, move: Callable[[Transition], Transition], n: int, rng: np.random.Generator
) -> tuple[list[Transition], int]:
    """Grow a chain of `n` new states around `current`, and say where among them it belongs.

    Its index is uniform, so if `move` is reversible for a density q the chain looks the same
    from each of its states, and index i has the conditional probability p_i / q_i, up to a
    constant (Tjelmeland 2004).
    """
    index = int(rng.integers(n + 1))
    before: list[Transition] = []
    after: list[Transition] = []
    for arm, length in (before, index), (after, n - index):
        for _ in range(length):
            arm.append(move(arm[-1] if arm else current))
    return before[::-1] + after, index


def sweep(log_weights: Array, index: int, rng: np.random.Generator) -> Array:
    """Visit n of n + 1 weighted states, starting from `index`; every visit keeps the weights.

    The weights are laid end to end round a circle, and a point inside the current state's arc
    turns by 1 / (n + 1) of the circle per visit. A rotation preserves length, and it visits
    each state as nearly in proportion to its weight as can be done. For n = 1 it moves with
    probability min(1, w' / w): this is the Metropolis test.
    """
    if log_weights.max() == -np.inf:  # Another step method has left the chain outside the support.
        return np.full(len(log_weights) - 1, index)
    weights = np.exp(log_weights - log_weights.max())
    ends = np.cumsum(weights)
    start = (ends[index] - rng.random() * weights[index]) / ends[-1]
    turns = (start + np.arange(1, len(weights)) / len(weights)) % 1.0
    return np.searchsorted(ends / ends[-1], turns, side="right")
