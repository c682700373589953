"""The surrogate density q: the model, with an emulator in the simulator's place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.emulator.training import Cloud, Relevance
from pymc_gphmc.mcmc.target import State, Target
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluations

_MAX_OPTIMISM = 3.0  # nats: more uncertainty than this is no further attraction
_WALL = 100.0
_CHUNK = 2**21  # predicted outputs that are held at once


class Envelope(NamedTuple):
    """A normal wall, far outside a box that holds every draw and good run.

    The emulator's own tails are heavy in its inputs, and a transform or a flat prior can make
    them improper. Nothing that PyMC's transforms do outgrows this wall.
    """

    centre: Array
    half_width: Array

    @classmethod
    def around(cls, draws: Sequence[State], evaluations: Evaluations) -> "Envelope":
        logp, size = evaluations.logp, evaluations.positions.shape[1]
        good = evaluations.positions[logp > logp.max() - size - 10]
        bulks = [np.quantile(each.position, [0.01, 0.99], axis=0) for each in draws]
        points = np.concatenate([good, *bulks])
        width = np.ptp(points, axis=0)
        return cls(
            (points.max(axis=0) + points.min(axis=0)) / 2, 3 * np.where(width > 0, width, np.inf)
        )

    def __call__(self, positions: Array) -> tuple[Array, Array]:
        """The log of a factor (B,) that is 1 inside, and its gradient."""
        white = (positions - self.centre) / self.half_width
        excess = white - np.clip(white, -1, 1)
        return -_WALL / 2 * np.einsum("bd,bd->b", excess, excess), -_WALL * excess / self.half_width


@dataclass(frozen=True)
class SurrogateDensity:
    factorisation: Factorisation
    emulator: Emulator
    envelope: Envelope

    @classmethod
    def fit(
        cls,
        factorisation: Factorisation,
        evaluations: Evaluations,
        draws: Sequence[State],
        last: Emulator | None,
        error: float,
        trusts_jacobians: bool,
    ) -> "SurrogateDensity":
        """Learn from `evaluations`, so as to be accurate around each set of `draws`."""
        positions = evaluations.positions

        def loglik(rows: Array, outputs: Array) -> tuple[Array, Array]:
            value, _, by_outputs = factorisation.after(positions[rows], outputs)
            return value, by_outputs

        def cloud(each: State) -> Cloud:
            inputs = factorisation.before(each.position)[0]
            return Cloud(inputs[np.isfinite(inputs).all(axis=1)], each.logp)

        log_prior, size = factorisation.before(positions)[1], factorisation.layout.size
        relevance = Relevance(log_prior, evaluations.logp, loglik, size, error, trusts_jacobians)
        clouds = list(map(cloud, draws))
        emulator = Emulator.fit(evaluations.runs, relevance, clouds, last)
        return cls(factorisation, emulator, Envelope.around(draws, evaluations))

    @property
    def target(self) -> Target:
        """q, whose energy is Rasmussen's mu."""
        return Target(self.value_and_gradient, value=self.value)

    @property
    def optimistic(self) -> Target:
        """The density whose energy is mu - sigma: high where q is high, or is unsure."""
        return Target(self._optimistic)

    def outputs(self, positions: Array) -> Array:
        """The simulator's predicted outputs (B, m)."""
        return self.emulator.predict(self.factorisation.before(positions)[0]).outputs

    def value(self, positions: Array) -> Array:
        """log q (B,)."""
        return np.concatenate(list(map(self._value, self.chunks(positions))))

    def value_and_gradient(self, positions: Array) -> tuple[Array, Array]:
        """log q, and its gradient (B, D)."""
        logp, gradient = zip(*map(self._value_and_gradient, self.chunks(positions)), strict=True)
        return np.concatenate(logp), np.concatenate(gradient)

    def chunks(self, positions: Array) -> list[Array]:
        """Groups of rows whose outputs fit in a few megabytes."""
        size = max(1, _CHUNK // len(self.emulator.experts[0].hyper.output_map.centre))
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def _value(self, positions: Array) -> Array:
        inputs, log_prior = self.factorisation.before(positions)
        outputs, ceiling, log_trust, _ = self.emulator.predict(inputs)
        loglik, *_ = self.factorisation.after(positions, outputs)
        return log_prior + np.minimum(loglik, ceiling) + log_trust + self.envelope(positions)[0]

    def _value_and_gradient(self, positions: Array) -> tuple[Array, Array]:
        """By the chain rule in reverse."""
        inputs, log_prior = self.factorisation.before(positions)
        outputs, ceiling, log_trust, pullback = self.emulator.predict(inputs)
        loglik, direct, by_outputs = self.factorisation.after(positions, outputs)
        is_capped, (wall, push) = loglik > ceiling, self.envelope(positions)
        prior, indirect = self.factorisation.pullback(positions, pullback(by_outputs, is_capped))
        gradient = prior + indirect + np.where(is_capped[:, None], 0.0, direct) + push
        return log_prior + np.minimum(loglik, ceiling) + log_trust + wall, gradient

    def _optimistic(self, positions: Array) -> tuple[Array, Array]:
        logp, gradient = self.value_and_gradient(positions)
        sigma, by_inputs = self.emulator.uncertainty(self.factorisation.before(positions)[0])
        _, pull = self.factorisation.pullback(positions, by_inputs)
        is_attractive = (sigma < _MAX_OPTIMISM)[:, None]
        return logp + np.minimum(sigma, _MAX_OPTIMISM), gradient + is_attractive * pull
