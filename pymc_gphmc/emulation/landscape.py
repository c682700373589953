"""The surrogate over the whole space: each position goes to the emulator of its nearest mode."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.emulation.emulator import Emulator
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.state import Target
from pymc_gphmc.model.factorisation import Factorisation


@dataclass(frozen=True)
class Territories:
    """A partition of positions among the modes, each of which is one component of `sketch`."""

    sketch: Mixture
    continuous: Array

    def __call__(self, positions: Array) -> Array:
        """The mode (B,) that each position belongs to."""
        if len(self.sketch.weights) == 1:
            return np.zeros(len(positions), dtype=int)
        return self.sketch.joint_logpdf(positions[:, self.continuous]).argmax(axis=0)

    def confine(self, target: Target, mode: int) -> Target:
        """`target` within one mode's territory, and zero outside it."""
        if len(self.sketch.weights) == 1:
            return target
        return target._replace(reshape=partial(self._confined, target, mode))

    def _confined(self, target: Target, mode: int, positions: Array, logp: Array) -> Array:
        return np.where(self(positions) == mode, target.reshape(positions, logp), -np.inf)


@dataclass(frozen=True)
class Landscape:
    """The surrogate density q of the model `factorisation`."""

    factorisation: Factorisation
    emulators: tuple[Emulator, ...]
    territories: Territories

    @property
    def target(self) -> Target:
        """All of q, for jumps and for weights; trajectories stay `within` one mode."""
        return Target(self.density, value=self._value)

    def density(self, positions: Array) -> tuple[Array, Array]:
        """log q (B,) and its gradient (B, D)."""
        logp, gradient = np.empty(len(positions)), np.empty_like(positions)
        for rows, emulator in self._by_mode(positions):
            logp[rows], gradient[rows] = emulator.density(self.factorisation, positions[rows])
        return logp, gradient

    def outputs(self, positions: Array) -> Array:
        """The simulator's predicted outputs (B, m)."""
        inputs, _ = self.factorisation.before(positions)
        predictions = np.array([emulator.outputs(inputs) for emulator in self.emulators])
        return predictions[self.territories(positions), np.arange(len(positions))]

    def within(self, mode: int, target: Target | None = None) -> Target:
        """One mode of q by itself, reshaped as `target` is."""
        emulator, reshape = self.emulators[mode], (target or self.target).reshape
        density, value = (
            partial(emulator.density, self.factorisation),
            partial(emulator.value, self.factorisation),
        )
        return self.territories.confine(Target(density, reshape, value), mode)

    def _value(self, positions: Array) -> Array:
        logp = np.empty(len(positions))
        for rows, emulator in self._by_mode(positions):
            logp[rows] = emulator.value(self.factorisation, positions[rows])
        return logp

    def _by_mode(self, positions: Array) -> list[tuple[Array | slice, Emulator]]:
        if len(self.emulators) == 1:
            return [(slice(None), self.emulators[0])]
        modes = self.territories(positions)
        return [(modes == mode, self.emulators[mode]) for mode in np.unique(modes)]
