"""The stand-in for the simulator around one mode, and the log density that it implies."""

from dataclasses import dataclass

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.emulation.barrier import log_chance, log_chance_gradient
from pymc_gphmc.emulation.ceiling import Ceiling
from pymc_gphmc.emulation.inputs import InputMap
from pymc_gphmc.emulation.outputs import OutputMap
from pymc_gphmc.gp import Predictor
from pymc_gphmc.model.factorisation import Factorisation


@dataclass(frozen=True)
class Emulator:
    """inputs -> features -> Gaussian-process mean -> outputs, as nothing but frozen arrays.

    A regression invents modes far from its data, and a steep wall would hide real tails. So
    beyond `radius` the prediction is held at its value on that sphere, and the density falls
    as a power of the distance. Within the sphere, `ceiling` holds down the gaps in the data and
    `barrier` fences off failures.
    """

    input_map: InputMap
    predictor: Predictor
    output_map: OutputMap
    radius: float
    ceiling: Ceiling
    barrier: Predictor | None = None

    def outputs(self, inputs: Array) -> Array:
        """The simulator's predicted outputs (B, m)."""
        return self.output_map.invert(self.predictor.mean(self.features(inputs)))

    def features(self, inputs: Array) -> Array:
        """The features (B, k) at which the Gaussian process is consulted."""
        features = self.input_map(inputs)
        return features / self._overshoot(features)

    def value(self, factorisation: Factorisation, positions: Array) -> Array:
        """The surrogate log density (B,) of the model `factorisation`."""
        inputs, logp = factorisation.before(positions)
        features = self.input_map(inputs)
        overshoot = self._overshoot(features)
        inside = features / overshoot
        after, *_ = factorisation.after(
            positions, self.output_map.invert(self.predictor.mean(inside))
        )
        logp = logp + np.minimum(after, self.ceiling(inside))
        if self.barrier is not None:
            logp += log_chance(self.barrier, inside)
        return logp - self._power * np.log(overshoot[:, 0])

    def density(self, factorisation: Factorisation, positions: Array) -> tuple[Array, Array]:
        """`value`, and its gradient (B, D) by the chain rule in reverse."""
        inputs, logp = factorisation.before(positions)
        features = self.input_map(inputs)
        overshoot = self._overshoot(features)
        inside = features / overshoot
        outputs = self.output_map.invert(self.predictor.mean(inside))
        after, direct, by_outputs = factorisation.after(positions, outputs)
        by_components = self.output_map.pullback(outputs, by_outputs)
        _, slope = self.predictor.mean_and_gradient(inside, by_components)
        ceiling = self.ceiling(inside)
        logp = logp + np.minimum(after, ceiling)
        if (is_held := after > ceiling).any():
            slope[is_held] = self.ceiling.gradient(inside[is_held])
            direct = np.where(is_held[:, None], 0.0, direct)
        if self.barrier is not None:
            logp += log_chance(self.barrier, inside)
            slope += log_chance_gradient(self.barrier, inside)
        if overshoot.max() > 1:
            logp, slope = self._fall_away(logp, slope, inside, overshoot)
        prior, indirect = factorisation.pullback(positions, self.input_map.pullback(inputs, slope))
        return logp, prior + direct + indirect

    @property
    def _power(self) -> int:
        """Enough to keep the density integrable under a flat prior, with little mass outside."""
        return 2 * self.input_map.whiten.shape[1] + 2

    def _overshoot(self, features: Array) -> Array:
        """Each row's distance from the centre in units of `radius`, and at least 1; (B, 1)."""
        squares = np.einsum("bk,bk->b", features, features)
        return np.fmax(np.sqrt(squares) / self.radius, 1.0)[:, None]

    def _fall_away(
        self, logp: Array, slope: Array, inside: Array, overshoot: Array
    ) -> tuple[Array, Array]:
        """Extend a density and its slope outwards from the sphere."""
        radial = np.sum(slope * inside, axis=1, keepdims=True) + self._power
        slope = (slope - (overshoot > 1) * radial * inside / self.radius**2) / overshoot
        return logp - self._power * np.log(overshoot[:, 0]), slope
