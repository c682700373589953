"""The state of one local search. The functions that advance it are in `search.trust_region`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluation
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.state.prior import Prior

_N_RECENT_STEPS = 3  # steps over which the recent gain is averaged


class Stage(StrEnum):
    """What a local search does next.

    A search that has residuals or a gradient to work with needs no finite differences.
    """

    START = "visit"  # Call the simulator at the chosen start.
    DIFFERENCES = "differences"  # Estimate the gradient by finite differences.
    STEP = "step"  # Try steps within the trust region.
    WIDTH = "width"  # Measure the curvature, which steps reveal only along their own direction.
    SAMPLE = "sample"  # Draw from the normal at the optimum, for the emulator's first fit.
    AWAITS_WALKERS = "peak"  # Wait at the optimum to be given walkers.
    HAS_WALKERS = "seeded"  # Do nothing more, since walkers now cover the optimum.
    ENDED = "ended"  # Do nothing more, having joined another search or fallen far below the best.


class SearchContext(NamedTuple):
    """What all local searches share: the prior, all runs and the `best` log density so far."""

    prior: Prior
    runs: Runs
    uses_jacobian: bool
    best: float

    @property
    def good_runs(self) -> Runs:
        return Runs(run for run in self.runs if not run.failure)


@dataclass(frozen=True)
class LocalSearch:
    """A local search: its best point so far, and a normal approximation to the posterior there.

    Attributes
    ----------
    start : ndarray of shape (D,)
        The position at which the search began.
    centre : Evaluation
        The best point so far.
    factor : ndarray of shape (D, k)
        A square root of the normal's covariance, where k counts the continuous parameters.
    goal : ndarray of shape (D,)
        The optimum that the local model predicts.
    gain : float
        The rise in log density that is still expected, in nats.
    stage : Stage
        What the search does next.
    radius : float
        The radius of the trust region, in prior deviations.
    logp_history : tuple of float
        The log density at the start and after each step.
    path, gradients : ndarray of shape (n, d)
        For a log-likelihood, the features of each centre so far, and the gradient with respect
        to the features there. Both are empty if the local model is a regression.
    best_log_mass : float
        The highest log mass at any centre so far, with the volume taken from the cheap part of
        the model alone. A large fall from this value reveals a funnel.
    n_widths : int
        How many times the normal's width has been measured.
    n_calls, n_around : int
        How many calls the search made while it ran, and how many were later drawn around it.
    is_neighbour : bool
        Whether the search tries another value of an integer parameter beside a known optimum.
        Such a search does not count as a start.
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
        """Return a new search that starts at `position`, which has yet to be evaluated."""
        return cls(position, Evaluation(position, -np.inf, None), prior.basis, position)

    @property
    def logp(self) -> float:
        """Return the log density at the centre, which is the highest that the search has found."""
        return self.centre.logp

    @property
    def is_climbing(self) -> bool:
        return self.stage in (Stage.DIFFERENCES, Stage.STEP)

    @property
    def is_running(self) -> bool:
        return self.stage not in (Stage.AWAITS_WALKERS, Stage.HAS_WALKERS, Stage.ENDED)

    @property
    def is_at_optimum(self) -> bool:
        """Return whether the search has reached an optimum, and has not been ended."""
        return self.stage in (Stage.SAMPLE, Stage.AWAITS_WALKERS, Stage.HAS_WALKERS)

    @property
    def log_mass(self) -> float:
        """Return the Laplace estimate of the log mass around the centre, up to a constant."""
        return self.logp + log_volume(self.factor)

    @property
    def recent_gain(self) -> float:
        """Return the mean gain of the last few steps in nats, or infinity after too few steps."""
        if len(self.logp_history) <= _N_RECENT_STEPS:
            return np.inf
        return (self.logp_history[-1] - self.logp_history[-1 - _N_RECENT_STEPS]) / _N_RECENT_STEPS

    def whitened(self, positions: Array) -> Array:
        """Return the offsets (B, k) of `positions` from the centre, in standard deviations."""
        return np.linalg.lstsq(self.factor, (positions - self.centre.position).T)[0].T

    def distances(self, positions: Array) -> Array:
        """Return the distances (B,) of `positions` from the centre, in standard deviations."""
        return np.linalg.norm(self.whitened(positions), axis=1)


def highest(searches: Sequence[LocalSearch]) -> LocalSearch:
    """Return the first of the searches with the highest log density."""
    return max(searches, key=lambda each: each.logp)


def log_volume(factor: Array) -> float:
    """Return the log volume of a normal whose covariance has this square root, up to a constant."""
    return float(np.log(np.linalg.svd(factor, compute_uv=False)).sum())
