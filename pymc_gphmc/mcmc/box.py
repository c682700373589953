"""Coordinates in which bounded parameters are on their own scale, and bounce off their bounds.

PyMC gives a bounded parameter as a log odds. Where the data fix only a combination of parameters,
the posterior is a thin sheet that runs to the bounds, and the log odds bend that sheet. On the
parameters' own scale it is nearly flat, so trajectories there take far longer steps (Neal 2011,
section 5.1).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.target import State, Target

_MOST_BOUNCES = 16  # in one step; a trajectory that needs more is rejected


class Box(NamedTuple):
    """A change of the coordinates in the mask `is_bounded`, from log odds to the interval (0, 1).

    A *point* is a position in the new coordinates, and `factor` (D, k) is the metric there.
    """

    is_bounded: Array
    factor: Array

    def positions(self, points: Array) -> Array:
        return np.where(self.is_bounded, logit(points), points)

    def enter(self, state: State) -> State:
        """Return the state at the points of these positions, with the density of the points."""
        points = np.where(self.is_bounded, expit(state.position), state.position)
        return State(points, *self._of_points(points, state.logp, state.force))

    def leave(self, state: State) -> State:
        """Return the state at the positions of these points. This is the inverse of `enter`."""
        stretch, log_volume, slope = self._jacobian(state.position)
        force = state.force * stretch + slope
        return State(self.positions(state.position), state.logp + log_volume, force)

    def on_points(self, positions: Array, force: Array) -> Array:
        """Return a `force` on the positions as one on their points."""
        return force / self._jacobian(expit(positions))[0]

    def target(self, target: Target) -> Target:
        """Return the same distribution as `target`, as a density of points."""

        def density(points: Array) -> tuple[Array, Array]:
            return self._of_points(points, *target.density(self.positions(points)))

        def reshape(points: Array, logp: Array) -> Array:
            log_volume = self._jacobian(points)[1]
            return target.reshape(self.positions(points), logp + log_volume) - log_volume

        return Target(density, reshape)

    def drift(self, points: Array, momentum: Array, time: Array | float) -> tuple[Array, Array]:
        """Return the points and the whitened momenta after moving freely, as a billiard ball does.

        The motion is reversible and preserves volume. It gives NaN after `_MOST_BOUNCES`.
        """
        points = points.copy()
        momentum = momentum.copy()
        left = np.broadcast_to(time, (len(points), 1))
        rows = np.arange(len(points))
        for _ in range(_MOST_BOUNCES):
            velocity = momentum[rows] @ self.factor.T
            waits = np.where(velocity > 0, 1 - points[rows], points[rows]) / np.abs(velocity)
            waits[:, ~self.is_bounded] = np.inf
            wait = np.fmin(waits.min(axis=1, keepdims=True), left)
            points[rows] += wait * velocity
            hits = wait[:, 0] < left[:, 0]
            if not hits.any():
                return points, momentum
            rows = rows[hits]
            left = (left - wait)[hits]
            normals = self.factor[waits[hits].argmin(axis=1)]
            along = np.vecdot(momentum[rows], normals) / np.vecdot(normals, normals)
            momentum[rows] -= 2 * along[:, None] * normals
        points[rows] = np.nan
        return points, momentum

    def _of_points(self, points: Array, logp: Array, force: Array) -> tuple[Array, Array]:
        """Return the log density and the force of the `points`, given those of their positions."""
        stretch, log_volume, slope = self._jacobian(points)
        return logp - log_volume, (force - slope) / stretch

    def _jacobian(self, points: Array) -> tuple[Array, Array, Array]:
        """Return d point / d position, its log determinant, and the gradient of that."""
        stretch = np.where(self.is_bounded, points * (1 - points), 1.0)
        return stretch, np.log(stretch).sum(axis=1), self.is_bounded * (1 - 2 * points)
