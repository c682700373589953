"""Choose runs that cover a set of draws of the inputs, and find the run nearest to each draw."""

from typing import NamedTuple, Self

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import LOGARITHM, InputMap, plausible_kinds

CALLS_PER_INPUT = 10
_N_CANDIDATES = 4  # candidates per call; with many more, all calls would lie in the far tails
_FEW_LEVELS = 12  # An ordered input with more distinct values is treated as continuous.
_RARE = 0.01  # A level of an ordered input with a smaller share of the draws needs no run.


class Levels(NamedTuple):
    """The levels of the discrete inputs, each of which needs a run of its own.

    A *level* is one value of one input: `values` (L,) holds the values, and `columns` (L,) says
    whose they are. The inputs in the columns `nominal` are categories with no order.
    """

    columns: Array = np.zeros(0, int)
    values: Array = np.zeros(0)
    nominal: Array = np.zeros(0, int)

    @classmethod
    def of(cls, draws: Array, is_nominal: Array) -> Self:
        """Return the levels in `draws` (n, d) of the inputs that are nominal or have few values."""
        columns: list[int] = []
        values: list[float] = []
        for column, each in enumerate(draws.T):
            levels, counts = np.unique(each, return_counts=True)
            if is_nominal[column] or 1 < len(levels) <= min(_FEW_LEVELS, len(draws) / 2):
                least = 0 if is_nominal[column] or len(levels) == 2 else _RARE * len(draws)
                values += [*levels[counts > least]]
                columns += [column] * (len(values) - len(columns))
        return cls(np.array(columns, int), np.array(values), np.flatnonzero(is_nominal))

    def indicators(self, inputs: Array) -> Array:
        """Return whether each row has each level (B, L), allowing for a table's rounding."""
        return np.isclose(inputs[:, self.columns], self.values, rtol=1e-5, atol=0)

    def encoded(self, inputs: Array) -> Array:
        """Return `inputs` (B, d) with each nominal input replaced by its one-hot columns."""
        one_hot = self.indicators(inputs)[:, np.isin(self.columns, self.nominal)]
        return np.c_[np.delete(inputs, self.nominal, axis=1), one_hot]

    def untried(self, inputs: Array, names: list[str]) -> list[str]:
        """Return labels, such as `law=2`, for the levels that no row of `inputs` has."""
        missed = np.flatnonzero(~self.indicators(inputs).any(axis=0))
        return [f"{names[self.columns[i]]}={self.values[i]:g}" for i in missed]


@sampler_arithmetic()
def space_filling(
    candidates: Array, known: Array, n: int, levels: Levels, *, extreme_every: int = 0
) -> Array:
    """Return the indices of up to `n` `candidates`, each far from `known` and from earlier picks.

    The candidates must be in random order. Levels that have no run are picked first. Each pick is
    the furthest among the first few candidates, except that one pick in `extreme_every` is made
    among all candidates, and so finds the most extreme. A larger `n` only appends indices.
    """
    inputs = np.array([*known, *candidates])
    encoded = levels.encoded(inputs)
    has_level = levels.indicators(inputs)
    whiten = InputMap.fit(logarithms(encoded), encoded[len(known) :], encoded)
    points = whiten(encoded)
    picks = [*range(len(known))] or [int(np.sum(points**2, axis=1).argmin())]
    gaps = np.full(len(points), np.inf)
    for turn in range(len(known) + n - 1):
        gaps = np.minimum(gaps, np.sum((points - points[picks[turn]]) ** 2, axis=1))
        has_level &= ~has_level[picks[turn]]
        if turn < len(picks) - 1:
            continue
        pool = np.flatnonzero(has_level.any(axis=1) if has_level.any() else gaps > 0)
        if not len(pool):
            break
        if not extreme_every or turn % extreme_every:
            pool = pool[: _N_CANDIDATES * max(turn, CALLS_PER_INPUT * points.shape[1])]
        picks.append(pool[gaps[pool].argmax()])
    return np.array(picks[len(known) :][:n], int) - len(known)


def nearest(inputs: Array, others: Array, levels: Levels) -> Array:
    """Return the index of the row of `others` that is nearest to each row of `inputs`.

    Distances are measured in standard deviations of `inputs`, on a log scale where possible.
    """
    inputs = levels.encoded(inputs)
    others = levels.encoded(others)
    features = InputMap.standardising(logarithms(np.r_[inputs, others]), inputs)
    return pairwise_distances_argmin(features(inputs), features(others))


def logarithms(inputs: Array) -> Array:
    """Return the kinds of warp (d,) that take the logarithm of each input of constant sign."""
    return LOGARITHM * plausible_kinds(inputs, inputs)[LOGARITHM]
