"""A density for walkers to follow, their state under it, and the Metropolis test."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array

Density = Callable[[Array], tuple[Array, Array]]
"""Positions (B, D) -> log density (B,) and its gradient (B, D)."""

Reshape = Callable[[Array, Array], Array]
"""Positions and their log density -> the log density that the walkers are to follow."""


class State(NamedTuple):
    """Positions (B, D), the log density followed (B,), and the force on each walker (B, D)."""

    position: Array
    logp: Array
    force: Array

    def rows(self, index: Any) -> "State":
        return State(self.position[index], self.logp[index], self.force[index])

    def where(self, mask: Array, other: "State") -> "State":
        """This state in the rows of `mask`, and `other` in the rest."""
        if len(mask) == 1:
            return self if mask[0] else other
        return State(*(np.where(mask, a.T, b.T).T for a, b in zip(self, other, strict=True)))


class Target(NamedTuple):
    """A density to follow: `density` drives the trajectories, and `reshape` amends its value.

    A Metropolis test at a trajectory's end allows for any amendment. So a term that is costly or
    has no gradient goes into `reshape`, where it is paid for once per trajectory. `value`, if
    given, is a quicker way to the first result of `density`.
    """

    density: Density
    reshape: Reshape = lambda position, logp: logp
    value: Callable[[Array], Array] | None = None

    def logp(self, position: Array) -> Array:
        logp = self.value(position) if self.value else self.density(position)[0]
        return self.amended(position, logp)

    def amended(self, position: Array, logp: Array) -> Array:
        """The log density followed, given the one that `density` returned."""
        return zero_if_undefined(self.reshape(position, logp))

    def at(self, position: Array) -> State:
        return self.state(position, *self.density(position))

    def state(self, position: Array, logp: Array, force: Array) -> State:
        return State(position, self.amended(position, logp), force)

    def at_temperature(self, temperature: float) -> "Target":
        """This density to the power 1 / `temperature`."""

        def density(position: Array) -> tuple[Array, Array]:
            logp, force = self.density(position)
            return logp / temperature, force / temperature

        def reshape(position: Array, logp: Array) -> Array:
            return self.reshape(position, logp * temperature) / temperature

        value = self.value
        return Target(density, reshape, value and (lambda position: value(position) / temperature))

    def confined(self, region_of: Callable[[Array], Array], region: int) -> "Target":
        """This density where `region_of` a position is `region`, and zero elsewhere."""

        def reshape(position: Array, logp: Array) -> Array:
            return np.where(region_of(position) == region, self.reshape(position, logp), -np.inf)

        return self._replace(reshape=reshape)


def one_region(positions: Array) -> Array:
    """The `region_of` each position, where there is but one."""
    return np.zeros(len(positions), int)


def zero_if_undefined(logp: Array) -> Array:
    """Treat a log density of NaN or +inf as zero density."""
    return np.where(logp < np.inf, logp, -np.inf)


def acceptance_probability(log_ratio: Array) -> Array:
    """min(1, exp(log_ratio)), where NaN, as from zero density on both sides, is a rejection."""
    return np.exp(np.minimum(np.fmax(log_ratio, -np.inf), 0.0))
