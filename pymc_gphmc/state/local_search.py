"""One local search, as data."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluation
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.state.prior import Prior

_PATIENCE = 3  # steps


class Stage(StrEnum):
    """What an anchor does next. One with residuals or a gradient needs no differences."""

    START = "visit"  # call the simulator at a start that was chosen for it
    DIFFERENCES = "differences"
    STEP = "step"
    WIDTH = "width"  # measure the curvature, which steps show only along their own way
    SAMPLE = "sample"  # draw from the normal at the top, for the emulator's first fit
    AWAITS_WALKERS = "peak"  # wait to be given walkers
    HAS_WALKERS = "seeded"
    ENDED = "ended"  # at another's optimum, or far below the best


class SearchContext(NamedTuple):
    """All that anchors know beside their own calls."""

    prior: Prior
    runs: Runs
    uses_jacobian: bool
    best: float

    @property
    def good_runs(self) -> Runs:
        return Runs(run for run in self.runs if not run.failure)


@dataclass(frozen=True)
class LocalSearch:
    """The best point of a local search, and the normal distribution that fits there.

    Attributes
    ----------
    start : ndarray of shape (D,)
    centre : Evaluation
    factor : ndarray of shape (D, k)
        A square root of the normal's covariance.
    goal : ndarray of shape (D,)
        Where the local model puts the top.
    gain : float
        How much higher that is.
    stage : Stage
    radius : float
        Of the trust region, in prior deviations.
    logp_history : tuple of float
        The log density at the start and after each step.
    path, gradients : ndarray of shape (n, d)
        For a log-likelihood, the features of each centre, and the gradient by them there.
    best_log_mass : float
        The most log mass that the cheap part of the model has shown on the way.
    n_widths : int
        How often the width has been measured.
    n_calls, n_around : int
        How many calls it took to climb, and how many have since been drawn around it.
    is_neighbour : bool
        Whether it tries another level of an integer beside an optimum, and so is no new start.
    """

    start: Array
    centre: Evaluation
    factor: Array
    goal: Array
    gain: float = np.inf
    stage: Stage = Stage.START
    radius: float = 2.0
    logp_history: tuple[float, ...] = ()
    path: Array = field(default_factory=lambda: np.zeros((0, 0)))
    gradients: Array = field(default_factory=lambda: np.zeros((0, 0)))
    best_log_mass: float = -np.inf
    n_widths: int = 0
    n_calls: int = 0
    n_around: int = 0
    is_neighbour: bool = False

    @classmethod
    def at(cls, position: Array, prior: Prior) -> Self:
        return cls(position, Evaluation(position, -np.inf, None), prior.basis, position)

    @property
    def is_climbing(self) -> bool:
        return self.stage in (Stage.DIFFERENCES, Stage.STEP)

    @property
    def is_running(self) -> bool:
        return self.stage not in (Stage.AWAITS_WALKERS, Stage.HAS_WALKERS, Stage.ENDED)

    @property
    def is_at_top(self) -> bool:
        return self.stage in (Stage.SAMPLE, Stage.AWAITS_WALKERS, Stage.HAS_WALKERS)

    @property
    def log_mass(self) -> float:
        return self.centre.logp + log_volume(self.factor)

    @property
    def recent_gain(self) -> float:
        """The gain in each of the last few steps; infinite until there have been enough."""
        if len(self.logp_history) <= _PATIENCE:
            return np.inf
        return (self.logp_history[-1] - self.logp_history[-1 - _PATIENCE]) / _PATIENCE

    def whitened(self, positions: Array) -> Array:
        """The offsets (B, k) of `positions` from the centre, in standard deviations."""
        return np.linalg.lstsq(self.factor, (positions - self.centre.position).T)[0].T


def log_volume(factor: Array) -> float:
    """Of a normal whose covariance has this root, but for a constant."""
    return float(np.log(np.linalg.svd(factor, compute_uv=False)).sum())
