"""A density for walkers to follow, their state under it, and the Metropolis test."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array

Density = Callable[[Array], tuple[Array, Array]]
"""A function from positions (B, D) to their log density (B,) and its gradient (B, D)."""

Reshape = Callable[[Array, Array], Array]
"""A function from positions and their log density to the log density that walkers are to follow."""


class State(NamedTuple):
    """The walkers' positions (B, D), their log density (B,) under a target and the force (B, D)."""

    position: Array
    logp: Array
    force: Array

    def rows(self, index: Any) -> "State":
        return State(self.position[index], self.logp[index], self.force[index])

    def where(self, mask: Array, other: "State") -> "State":
        """Return this state in the rows where `mask` is true, and `other` in the rest."""
        if len(mask) == 1:
            return self if mask[0] else other
        return State(*(np.where(mask, a.T, b.T).T for a, b in zip(self, other, strict=True)))


class Target(NamedTuple):
    """A density to sample, in which `density` drives trajectories and `reshape` amends the value.

    The Metropolis test at a trajectory's end corrects for any amendment. So a term that is
    expensive or has no gradient goes into `reshape`, where it is evaluated once per trajectory.
    `value`, if given, is a quicker way to compute the log density of `density` without its
    gradient. `bounded` (D,), if given, marks the coordinates that are log odds within bounds.
    """

    density: Density
    reshape: Reshape = lambda position, logp: logp
    value: Callable[[Array], Array] | None = None
    bounded: Array | None = None

    def logp(self, position: Array) -> Array:
        """Return the amended log density (B,) at `position` (B, D)."""
        logp = self.value(position) if self.value else self.density(position)[0]
        return self.amended(position, logp)

    def amended(self, position: Array, logp: Array) -> Array:
        """Return the log density that walkers follow, given the `logp` that `density` returned."""
        return zero_if_undefined(self.reshape(position, logp))

    def at(self, position: Array) -> State:
        """Return the state of walkers at `position` (B, D)."""
        return self.state(position, *self.density(position))

    def state(self, position: Array, logp: Array, force: Array) -> State:
        """Return the state at `position`, given the results of `density` there."""
        return State(position, self.amended(position, logp), force)

    def at_temperature(self, temperature: float) -> "Target":
        """Return this density raised to the power 1 / `temperature`."""

        def density(position: Array) -> tuple[Array, Array]:
            logp, force = self.density(position)
            return logp / temperature, force / temperature

        def reshape(position: Array, logp: Array) -> Array:
            return self.reshape(position, logp * temperature) / temperature

        value = self.value
        tempered_value = value and (lambda position: value(position) / temperature)
        return Target(density, reshape, tempered_value, self.bounded)

    def confined(self, region_of: Callable[[Array], Array], region: int) -> "Target":
        """Return this density restricted to the positions for which `region_of` gives `region`."""

        def reshape(position: Array, logp: Array) -> Array:
            return np.where(region_of(position) == region, self.reshape(position, logp), -np.inf)

        return self._replace(reshape=reshape)


def one_region(positions: Array) -> Array:
    """Return region 0 for every position, as the `region_of` for a single mode."""
    return np.zeros(len(positions), int)


def zero_if_undefined(logp: Array) -> Array:
    """Return `logp` with NaN and +inf replaced by -inf, which means zero density."""
    return np.where(logp < np.inf, logp, -np.inf)


def acceptance_probability(log_ratio: Array) -> Array:
    """Return min(1, exp(log_ratio)), or zero for NaN, as when both densities are zero."""
    return np.exp(np.minimum(np.fmax(log_ratio, -np.inf), 0.0))
