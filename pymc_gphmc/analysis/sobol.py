"""Estimate an emulator's Sobol indices over draws from the prior, with their uncertainty."""

import numpy as np
from scipy import stats
from sklearn.preprocessing import StandardScaler

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.global_emulator import GlobalEmulator

LEVEL = 0.95  # the probability of each index's interval
_N_REPEATS = 8  # independent estimates, whose scatter gives the Monte Carlo error
_N_POINTS = 512  # quasi-random base points in each estimate
# The effect of several inputs is no smooth function of one uniform variable, and quasi-random
# points do no better for it than random ones. An estimate then averages over several sets of them,
# up to about this many predictions.
_N_GROUPED_PREDICTIONS = 80_000


@sampler_arithmetic()
def sobol(
    emulator: GlobalEmulator,
    draws: Array,
    groups: Array,
    unexplained: Array,
    rng: np.random.Generator,
) -> Array:
    """Return the Sobol indices of the g `groups` (d,) of inputs, over `draws` (n, d) of those.

    The result (2, 3, m, g) has the first-order and the total indices, each with the lower and upper
    end of its interval. The groups are in the order of their first inputs.

    An index is the squared sine of an angle between the output and a space of functions. The share
    (m,) of the variance that the emulator leaves `unexplained` bounds the angle between it and the
    simulator, and so the index's error (Panin 2021). An interval adds the Monte Carlo error to
    that, and the share of the variance that one run in a heavy tail may carry.
    """
    parts = np.array_split(draws, _N_REPEATS)
    repeats = np.array([_estimate(emulator, part, groups, rng) for part in parts])
    values = repeats.mean(axis=0).clip(0, 1)
    angle = np.arcsin(np.sqrt(values))
    turn = np.arcsin(np.sqrt(unexplained.clip(0, 1)))[:, None]
    lower, upper = np.sin(np.clip([angle - turn, angle + turn], 0, np.pi / 2)) ** 2
    kurtosis = np.mean(StandardScaler().fit_transform(emulator.mean(draws)) ** 4, axis=0)
    tails = np.abs(kurtosis - 3)[:, None] / len(emulator.runs)
    margins = tails + stats.t.ppf((1 + LEVEL) / 2, _N_REPEATS - 1) * stats.sem(repeats)
    return np.stack([values, lower - margins, upper + margins], axis=1).clip(0, 1)


def _estimate(
    emulator: GlobalEmulator, draws: Array, groups: Array, rng: np.random.Generator
) -> Array:
    """Return one estimate (2, m, g) of the first-order and total indices.

    Each group of inputs is one uniform variable, which picks among the draws sorted by the group's
    first input. Inputs within a group so keep their dependence.
    """
    _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
    ordered = np.take_along_axis(draws, draws[:, firsts[groups]].argsort(axis=0), axis=0)

    def outputs(levels: Array) -> Array:
        rows = (levels[groups].T * len(ordered)).astype(int)
        return emulator.mean(np.take_along_axis(ordered, rows, axis=0)).T

    uniforms = [stats.uniform()] * max(len(firsts), 2)  # SciPy fails on a single index.
    n_predictions = _N_POINTS * (len(uniforms) + 2)
    n_sets = _N_GROUPED_PREDICTIONS // n_predictions if len(firsts) < len(groups) else 1
    results = (
        stats.sobol_indices(func=outputs, n=_N_POINTS, dists=uniforms, rng=rng)
        for _ in range(n_sets)
    )
    indices = np.mean([[each.first_order, each.total_order] for each in results], axis=0)
    return indices.reshape(2, -1, len(uniforms))[..., firsts.argsort()]
