"""Tune how often a chain makes Rasmussen's move in place of a swap, and that move's trajectory."""

import math

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.adaptation import adapted_step_size, falling_gain, fisher_factor
from pymc_gphmc.mcmc.hamiltonian import LONGEST_STEP, Dynamics
from pymc_gphmc.mcmc.records import joined
from pymc_gphmc.mcmc.swap import swap_efficiency
from pymc_gphmc.mcmc.target import State

_LEAST_TRIALS = 4  # swaps that are tried before the share of trajectories is set
_MOST_TRIALS = 100
_ENOUGH_EFFICIENCY = 0.4  # at which trajectories would add nothing to swaps
_N_TRAJECTORIES = 240  # trajectories to tune on, which is multiplied by `Tuning.share`
LONGEST_TUNING = _MOST_TRIALS + _N_TRAJECTORIES
FIRST_REACH, _MOST_REACH = 1.0, 1.5
_ACCEPTANCE = 0.45  # the target rate for trajectories on the surrogate
_TRUE_GRADIENT_ACCEPTANCE = 0.85
_WINDOW = 30  # trajectories between fits of the metric
_QUARTER_PERIOD = 2.2  # a trajectory's length, which jitter shortens to a quarter period
_TARGET_JUMP = 0.35  # the target for 1 - autocorrelation, in the slowest coordinate
_MAX_CALLS = 256  # along one trajectory


def adapted_reach(reach: float, rate: float, gain: float) -> float:
    """Return the `Tuning.reach` after one update from an acceptance `rate`."""
    return min(adapted_step_size(reach, rate, _ACCEPTANCE, gain), _MOST_REACH)


class Tuning:
    """The adaptation of one chain's choice of move, and of its trajectories' length.

    The chain first tries swaps. If they do badly, it turns to Rasmussen's move. Those trajectories
    follow the surrogate, so they make a random walk on its error, and their length is tuned as a
    random walk's step would be.

    Parameters
    ----------
    error : float
        The expected surrogate error, in nats. The larger it is, the more swaps are tried.

    Attributes
    ----------
    share : float
        The share of the draws after tuning that are made by Rasmussen's move.
    reach : float
        The length of that move's longest trajectories, as a multiple of the walkers'.
    """

    def __init__(self, error: float) -> None:
        self.share = 0.0
        self.n_trajectories = 0
        self.reach = FIRST_REACH
        self._n_trials = int(min(_LEAST_TRIALS + 40 * error**2, _MOST_TRIALS))
        self._errors: list[tuple[float, float]] = []

    @property
    def is_over(self) -> bool:
        """Return whether nothing is left to adapt."""
        n_needed = max(_LEAST_TRIALS - len(self._errors), self.share * _N_TRAJECTORIES)
        return not self._n_trials and self.n_trajectories >= n_needed

    def see_swap(self, own_error: float, error: float) -> None:
        """Learn from log p - log q at the chain's point, and at a walker that it was offered."""
        self._errors.append((own_error, error))
        if len(self._errors) == self._n_trials:
            own, offered = np.transpose(self._errors)
            self.end_swap_trial(swap_efficiency(own[len(own) // 2 :], offered))

    def end_swap_trial(self, efficiency: float) -> None:
        """End the trial of swaps, and set `share` from their `efficiency`.

        Some swaps always remain, as they alone cross between modes.
        """
        self.share = float(np.clip(2 * (1 - efficiency / _ENOUGH_EFFICIENCY), 0, 0.9))
        self._n_trials = 0

    def see_trajectory(self, rate: float, visited: list[State]) -> None:
        """Adapt to a trajectory's acceptance `rate`, and to the states that the chain `visited`."""
        self.n_trajectories += 1
        gain = falling_gain(self.n_trajectories)
        self.reach = adapted_reach(self.reach, rate, gain)


class TrueGradientTuning(Tuning):
    """The adaptation of trajectories that follow the true gradient, at one call a step.

    A poor surrogate has a poor metric too, so these trajectories learn their own.
    """

    def __init__(self, error: float, dynamics: Dynamics) -> None:
        super().__init__(error)
        self.length = _QUARTER_PERIOD
        self.step_size = dynamics.step_size
        self._factor = dynamics.dense_factor
        self._visited: list[State] = []

    def dynamics(self, inner: Dynamics) -> Dynamics:
        """Return the trajectories' dynamics, given those of the walkers."""
        # While the step size is unknown, short trajectories teach as much as long ones.
        most = min(_MAX_CALLS, 4 + 2 * self.n_trajectories)
        n_steps = min(math.ceil(self.length / self.step_size), most)
        return Dynamics(self._factor, self.step_size, n_steps, min(inner.jitter, 2.0))

    def see_trajectory(self, rate: float, visited: list[State]) -> None:
        self.n_trajectories += 1
        self._visited.append(joined(visited))
        n_windows, n_since = divmod(self.n_trajectories, _WINDOW)
        is_last = (n_windows + 2) * _WINDOW > self.share * _N_TRAJECTORIES + _WINDOW / 2
        gain = falling_gain(1 + n_since + _WINDOW * is_last)
        step_size = adapted_step_size(self.step_size, rate, _TRUE_GRADIENT_ACCEPTANCE, gain)
        self.step_size = min(step_size, LONGEST_STEP)
        if not (n_since or is_last):
            self._refit(self._visited[self.n_trajectories // 3 :])

    @sampler_arithmetic()
    def _refit(self, visited: list[State]) -> None:
        """Fit the metric, and lengthen the trajectories if some coordinate moves too slowly."""
        positions, _, forces = joined(visited)
        factor = self._factor
        white = np.linalg.lstsq(factor, (positions - positions[0]).T)[0].T
        self._factor = factor @ fisher_factor(white, forces @ factor, np.eye(factor.shape[1]))
        draws: Array = np.array([each.position[-1, factor.any(axis=1)] for each in visited])
        jumps = np.mean(np.diff(draws[-2 * _WINDOW :], axis=0) ** 2, axis=0) / 2
        slowest = np.min((jumps + 1e-300) / (draws.var(axis=0) + 1e-300))
        length = self.length * np.clip(np.sqrt(_TARGET_JUMP / slowest), 0.7, 2)
        self.length = float(np.clip(length, _QUARTER_PERIOD, _MAX_CALLS * LONGEST_STEP))
