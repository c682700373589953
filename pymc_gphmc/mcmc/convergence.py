"""Run independent populations of walkers until they agree, and have forgotten their starts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata, zscore

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.annealing import N_POPULATIONS, Ladder, TemperingPath
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.target import State

MAX_SWEEPS = 64
_MOST_THINNING = 16
_N_LENGTHS = 3
_N_MOVES = 4  # of a ladder's walkers, which the populations share
_WORST_R_HAT = 1.05  # Populations of this size that agree perfectly give 1.016.
_WORST_AUTOCORRELATION = 0.08  # ArviZ cannot see it, so a standard error may be 8% too low.


class Convergence(NamedTuple):
    """What a run of the populations showed. Each figure is the worst over the coordinates.

    Attributes
    ----------
    walkers : ndarray of shape (n, D)
        Where they ended.
    n_sweeps : int
        How many a walker needs between two draws or, if none were enough, the most that were tried.
    autocorrelation : float
        As measured at that lag.
    r_hat : float
        The populations' nested R-hat.
    """

    walkers: Array
    n_sweeps: int
    autocorrelation: float
    r_hat: float

    @property
    def has_passed(self) -> bool:
        return self.autocorrelation < _WORST_AUTOCORRELATION and self.r_hat < _WORST_R_HAT


def converge(
    kernel: TransitionKernel,
    positions: Array,
    rng: np.random.Generator,
    max_sweeps: int = MAX_SWEEPS,
) -> Convergence:
    """Sweep the populations at `positions` until they pass, or for `max_sweeps`.

    The autocorrelation at each lag is averaged over all pairs of sweeps so far. A lag counts once
    the run is twice as long, so nothing is extrapolated.
    """
    state = kernel.target.at(positions)
    history = [_features(state)]
    sums: list[Array] = []
    for n in range(1, max_sweeps + 1):
        state, _ = kernel.sweep(state, rng)
        now = _features(state)
        products = [np.einsum("wf,wf->f", now, then) / len(now) for then in reversed(history)]
        sums = [*map(np.add, sums, products), products[-1]]
        history.append(now)
        for lag in range(1, n // 2 + 1):
            autocorrelation = float(sums[lag - 1].max()) / (n - lag + 1)
            if autocorrelation < _WORST_AUTOCORRELATION:
                break
        if n > 1:
            result = Convergence(state.position, lag, autocorrelation, nested_r_hat(now))
            if result.has_passed:
                break
    return result


def converge_annealed(
    ladder: Ladder, hot: TransitionKernel, path: TemperingPath, rng: np.random.Generator
) -> tuple[Ladder, Convergence]:
    """The same for populations that come down a `ladder`, which is lengthened until they pass.

    Their autocorrelation is that between relatives, and the ladder thins by more than its lag. They
    are a quarter of the size of those that make the draws, and so disagree more.
    """
    attempts = []
    for _ in range(_N_LENGTHS):
        state = ladder.annealed(hot, path, _N_MOVES, N_POPULATIONS, rng)
        features = _features(state)
        for lag in range(1, _MOST_THINNING + 1):
            autocorrelation = float(np.mean(features[lag:] * features[:-lag], axis=0).max())
            if autocorrelation < _WORST_AUTOCORRELATION:
                break
        walkers = state.position[::_N_MOVES]
        result = Convergence(walkers, hot.n_sweeps, autocorrelation, nested_r_hat(features))
        if result.has_passed:
            return replace(ladder, thinning=lag + min(lag, 3)), result
        attempts.append((ladder, result))
        ladder = ladder.lengthened()
    return attempts[0]  # The verdict is not ok, so the draws are not worth more time.


def nested_r_hat(features: Array) -> float:
    """The largest over the columns, from one draw of each walker (Margossian et al. 2024)."""
    by_population = features.reshape(N_POPULATIONS, -1, features.shape[1])
    between = by_population.mean(axis=1).var(axis=0, ddof=1)
    within = by_population.var(axis=1, ddof=1).mean(axis=0)
    return float(np.sqrt(1 + np.max(between / (within + 1e-12))))


def _features(state: State) -> Array:
    """The rank of each coordinate and of the log density, and how far out in a tail that lies.

    They are standardised over the walkers, and are zero if all have the same value.
    """
    values = np.c_[state.position, np.round(state.logp, 6)]
    ranks = rankdata(values, axis=0) - (len(values) + 1) / 2
    features = np.c_[ranks, ranks**4]
    is_varied = np.ptp(features, axis=0) > 0
    standard = np.zeros(features.shape, np.float32)
    standard[:, is_varied] = zscore(features[:, is_varied])
    return standard
