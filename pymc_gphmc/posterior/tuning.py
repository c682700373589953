"""How often a chain makes Rasmussen's move in place of a swap, and how far that goes."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtr

from pymc_gphmc.mcmc.adaptation import TARGET_ACCEPTANCE, adapted_step_size, falling_gain
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.swap import swap_efficiency

_MOST_TRIALS = 100
_N_TRAJECTORIES = 100
_BLIND_ACCEPTANCE = 0.3  # With no gradient the move is a random walk on the surrogate's error.
_MAX_CALLS = 64  # along one trajectory


@dataclass
class Tuning:
    """What a chain has seen of its two moves. It learns only while PyMC is tuning.

    Attributes
    ----------
    error : float
        What is expected of the surrogate, in nats. The larger it is, the longer the first trials.
    length : float
        Of a trajectory that leaves its start behind, in standard deviations.
    is_kicked : bool
        Whether the true density has a gradient.
    share : float
        Of the draws that are Rasmussen's moves.
    step_size : float
        The distance from one call to the next.
    """

    error: float
    length: float
    is_kicked: bool
    share: float = field(init=False)
    step_size: float = field(init=False)
    n_trajectories: int = 0
    _own_errors: list[float] = field(default_factory=list)
    _errors: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.share = _share(2 * ndtr(-self.error / math.sqrt(2)))  # if the error is normal
        self.step_size = self.length / np.clip(self.error, 1, 10)

    @property
    def is_over(self) -> bool:
        """A good surrogate needs four swaps, and a poor one some hundred trajectories."""
        n_needed = _N_TRAJECTORIES if self.share else 0
        return self._has_tried_enough and self.n_trajectories >= n_needed

    def dynamics(self, inner: Dynamics) -> Dynamics:
        """Of Rasmussen's move, given the surrogate's own. A step is a call."""
        n_steps = math.ceil(self.length / self.step_size) if self.is_kicked else 1
        # While the step size is unknown, short trajectories teach as much as long ones.
        n_steps = min(n_steps, _MAX_CALLS, _MAX_CALLS if self.is_over else 4 + self.n_trajectories)
        return inner._replace(step_size=self.step_size, n_steps=n_steps)

    def see_swap(self, own_error: float, error: float) -> None:
        """Learn from log p - log q at the chain's point, and at a walker that it was offered."""
        self._own_errors.append(own_error)
        self._errors.append(error)
        if self._has_tried_enough:
            later = self._own_errors[len(self._errors) // 2 :]
            self.share = _share(swap_efficiency(np.array(later), np.array(self._errors)))

    def see_trajectory(self, rate: float) -> None:
        self.n_trajectories += 1
        target = TARGET_ACCEPTANCE if self.is_kicked else _BLIND_ACCEPTANCE
        gain = falling_gain(self.n_trajectories)
        self.step_size = min(adapted_step_size(self.step_size, rate, target, gain), self.length)

    @property
    def _has_tried_enough(self) -> bool:
        n_trials = min(4 + 40 * self.error**2, _MOST_TRIALS)
        return len(self._errors) >= 4 and len(self._errors) + self.n_trajectories >= int(n_trials)


def _share(efficiency: float) -> float:
    """None while swaps do well. Some swaps always remain, as they alone cross between modes."""
    return float(np.clip(1.25 - 2.5 * efficiency, 0, 0.9))
