"""How runs cover some draws of the inputs, and which draws to run next."""

from typing import NamedTuple, Self

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import LOGARITHM, InputMap, plausible_kinds

CALLS_PER_INPUT = 10
_N_CANDIDATES = 4  # for each call: with many more, the calls would all lie in the far tails
_FEW_LEVELS = 12
_RARE = 0.01  # A rarer level of an ordered input is left to its neighbours.


class Levels(NamedTuple):
    """The `values` (L,) of some inputs, in these `columns` (L,), that each need a run of their own.

    The inputs in the columns `nominal` have no order.
    """

    columns: Array = np.zeros(0, int)
    values: Array = np.zeros(0)
    nominal: Array = np.zeros(0, int)

    @classmethod
    def of(cls, draws: Array, is_nominal: Array) -> Self:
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
        """Whether each row has each level (B, L), up to the digits that a table may have lost."""
        return np.isclose(inputs[:, self.columns], self.values, rtol=1e-5, atol=0)

    def encoded(self, inputs: Array) -> Array:
        """`inputs` (B, d), with a column of zeros and ones for each level of a nominal one."""
        one_hot = self.indicators(inputs)[:, np.isin(self.columns, self.nominal)]
        return np.c_[np.delete(inputs, self.nominal, axis=1), one_hot]

    def untried(self, inputs: Array, names: list[str]) -> list[str]:
        """The levels that no row of `inputs` has, such as `law=2`."""
        missed = np.flatnonzero(~self.indicators(inputs).any(axis=0))
        return [f"{names[self.columns[i]]}={self.values[i]:g}" for i in missed]


@sampler_arithmetic()
def space_filling(
    candidates: Array, known: Array, n: int, levels: Levels, *, extreme_every: int = 0
) -> Array:
    """Up to `n` rows of the shuffled `candidates`, each the furthest from those run before it.

    Levels that have no run come first. A pick is made among the first few candidates or, once in
    `extreme_every`, among all, which finds the most extreme. A larger `n` only adds rows.
    """
    inputs = np.array([*known, *candidates])
    encoded, has_level = levels.encoded(inputs), levels.indicators(inputs)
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
    """For each row of `inputs`, that of `others` which is nearest, in the units of the `inputs`."""
    inputs, others = levels.encoded(inputs), levels.encoded(others)
    features = InputMap.standardising(logarithms(np.r_[inputs, others]), inputs)
    return pairwise_distances_argmin(features(inputs), features(others))


def logarithms(inputs: Array) -> Array:
    """The kinds of warp (d,) that log the `inputs` which keep their sign."""
    return LOGARITHM * plausible_kinds(inputs, inputs)[LOGARITHM]
