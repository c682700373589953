"""Run independent populations of walkers until they agree, and their autocorrelation is small."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata, zscore

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.annealing import N_POPULATIONS, Ladder, TemperingPath
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.target import State

MAX_SWEEPS = 64
_MOST_THINNING = 16  # the largest lag that is tried between a ladder's particles
_N_LENGTHS = 3  # how many lengths of trajectory a ladder is tried with
_N_MOVES = 4  # moves of a ladder's walkers, whose ends are divided among the populations
_WORST_R_HAT = 1.05  # Populations of this size that agree perfectly give 1.016.
# ArviZ cannot see the walkers' autocorrelation, so at this limit a standard error is 8% too low.
_WORST_AUTOCORRELATION = 0.08


class Convergence(NamedTuple):
    """The result of the check of the walkers. Each figure is the worst over the coordinates.

    Attributes
    ----------
    walkers : ndarray of shape (n, D)
        The walkers' final positions.
    n_sweeps : int
        The sweeps that a walker needs between two draws or, if no lag was enough, the largest lag
        that was tried.
    autocorrelation : float
        The autocorrelation that was measured at that lag.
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
    """Return the result of sweeping the walkers until they pass the check, or for `max_sweeps`.

    The autocorrelation at each lag is averaged over all pairs of sweeps so far. A lag counts only
    once twice that many sweeps have been made, so nothing is extrapolated.
    """
    state = kernel.target.at(positions)
    history = [_rank_features(state)]
    sums: list[Array] = []
    for n in range(1, max_sweeps + 1):
        state, _ = kernel.sweep(state, rng)
        now = _rank_features(state)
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
    ladder: Ladder, tempered: TransitionKernel, path: TemperingPath, rng: np.random.Generator
) -> tuple[Ladder, Convergence]:
    """Return `ladder`, lengthened until its populations pass the check, and the check's result.

    The autocorrelation is measured between nearby rows, which hold particles with common ancestors.
    The returned ladder thins by more than the lag at which that autocorrelation is small. These
    populations are a quarter of the size of those that make the draws, and so disagree more. If no
    length passes, the original ladder is returned with its result.
    """
    attempts = []
    for _ in range(_N_LENGTHS):
        state = ladder.annealed(tempered, path, _N_MOVES, N_POPULATIONS, rng)
        features = _rank_features(state)
        for lag in range(1, _MOST_THINNING + 1):
            autocorrelation = float(np.mean(features[lag:] * features[:-lag], axis=0).max())
            if autocorrelation < _WORST_AUTOCORRELATION:
                break
        walkers = state.position[::_N_MOVES]
        result = Convergence(walkers, tempered.n_sweeps, autocorrelation, nested_r_hat(features))
        if result.has_passed:
            return replace(ladder, thinning=lag + min(lag, 3)), result
        attempts.append((ladder, result))
        ladder = ladder.lengthened()
    return attempts[0]  # The verdict is not ok, so the draws are not worth more time.


def nested_r_hat(features: Array) -> float:
    """Return the largest nested R-hat over the columns of `features` (Margossian et al. 2024).

    Each row is one draw of one walker, and the rows of a population are adjacent.
    """
    by_population = features.reshape(N_POPULATIONS, -1, features.shape[1])
    between = by_population.mean(axis=1).var(axis=0, ddof=1)
    within = by_population.var(axis=1, ddof=1).mean(axis=0)
    return float(np.sqrt(1 + np.max(between / (within + 1e-12))))


def _rank_features(state: State) -> Array:
    """Return the statistics of each walker on which convergence is checked.

    They are the centred ranks of each coordinate and of the log density, the fourth powers of those
    ranks, and whether they are in either 5% tail, which shows a small sheet that few walkers leave.
    Each is standardised over the walkers, or is zero if all walkers have the same value. The tails'
    indicators are then halved, as their autocorrelation is measured less precisely.
    """
    values = np.c_[state.position, np.round(state.logp, 6)]
    ranks = rankdata(values, axis=0) - (len(values) + 1) / 2
    edge = 0.45 * len(values)
    features = np.c_[ranks, ranks**4, ranks < -edge, ranks > edge]
    is_varied = np.ptp(features, axis=0) > 0
    standard = np.zeros(features.shape, np.float32)
    standard[:, is_varied] = zscore(features[:, is_varied])
    standard[:, 2 * values.shape[1] :] /= 2
    return standard
