"""From optima to walkers, and the first runs around each."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from scipy.stats import chi, chi2

from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.laplace import Laplace
from pymc_gphmc.design.verification import check_gradient, check_repeatable
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.resampling import dequantised
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.posterior.approximation import Regions
from pymc_gphmc.posterior.exact import Evaluations


def initialise(
    history: History, optima: Sequence[Laplace], n_known: int, rng: np.random.Generator
) -> Asking[list[Population]]:
    """Ask for the first runs around each optimum, enough to pin down the trend."""
    modes, allowance = [], history.remaining / (2 * len(optima))
    for top, factor in optima:
        last_call = history.n_calls + allowance
        yield from check_repeatable(history, top)
        yield from check_gradient(history, top, factor, rng)
        joint = history.factorisation.joint
        modes.append(Population.gaussian(top.position, top.logp, factor, joint, rng))
        size = min(_trend_calls(history) - n_known, last_call - history.n_calls)
        yield from history.evaluate(modes[-1].draws.position[: max(0, int(size))], "explore")
    regions = Regions.around(modes)(history.evaluations.positions)
    return [
        _with_outliers(
            mode, optima[i], Evaluations(compress(history.evaluations, regions == i)), rng
        )
        for i, mode in enumerate(modes)
    ]


def _with_outliers(
    mode: Population, laplace: Laplace, runs: Evaluations, rng: np.random.Generator
) -> Population:
    """Put walkers on the runs that have a typical density, but lie far outside the normal.

    Searches land all along a bent ridge. Walkers from its top alone would never get there: their
    metric is thinnest in the very direction that the ridge turns into.
    """
    (top, factor), k = laplace, laplace.factor.shape[1]
    typical = Evaluations(run for run in runs if run.logp > top.logp - chi2.isf(0.01, k) / 2)
    far = Evaluations(run for run in typical if laplace.distance(run) > 2 * chi.isf(1e-4, k))
    if not far:
        return mode
    # Finite differences come in clusters, of which one run is enough.
    cells = np.rint(np.linalg.lstsq(factor, (far.positions - top.position).T)[0].T / 3)
    rows = np.unique(cells, axis=0, return_index=True)[1]
    positions = dequantised(far.positions[rows], mode.joint & ~mode.continuous, rng)
    return mode.joined_by(
        State(positions, far.logp[rows], 0 * positions), min(0.5, len(rows) / 16), rng
    )


def _trend_calls(history: History) -> int:
    """A log-likelihood starts from a quadratic, and predictions from a linear fit."""
    d = min(history.factorisation.simulator.n_inputs, history.factorisation.layout.size)
    return d * (d - 1) // 2 + 4 if history.n_outputs == 1 and not history.uses_jacobian else d + 4
