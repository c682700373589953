"""The surrogate density q: the model, with an emulator in the simulator's place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.emulator.training import Cloud, Relevance
from pymc_gphmc.mcmc.target import State, Target
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluations

_MAX_OPTIMISM = 3.0  # nats: more uncertainty than this is no further attraction


@dataclass(frozen=True)
class SurrogateDensity:
    factorisation: Factorisation
    emulator: Emulator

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
        return cls(factorisation, Emulator.fit(evaluations.runs, relevance, clouds, last))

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
        inputs, log_prior = self.factorisation.before(positions)
        outputs, ceiling, log_trust, _ = self.emulator.predict(inputs)
        loglik, *_ = self.factorisation.after(positions, outputs)
        return log_prior + np.minimum(loglik, ceiling) + log_trust

    def value_and_gradient(self, positions: Array) -> tuple[Array, Array]:
        """log q, and its gradient (B, D) by the chain rule in reverse."""
        inputs, log_prior = self.factorisation.before(positions)
        outputs, ceiling, log_trust, pullback = self.emulator.predict(inputs)
        loglik, direct, by_outputs = self.factorisation.after(positions, outputs)
        is_capped = loglik > ceiling
        prior, indirect = self.factorisation.pullback(positions, pullback(by_outputs, is_capped))
        gradient = prior + indirect + np.where(is_capped[:, None], 0.0, direct)
        return log_prior + np.minimum(loglik, ceiling) + log_trust, gradient

    def _optimistic(self, positions: Array) -> tuple[Array, Array]:
        logp, gradient = self.value_and_gradient(positions)
        sigma, by_inputs = self.emulator.uncertainty(self.factorisation.before(positions)[0])
        _, pull = self.factorisation.pullback(positions, by_inputs)
        is_attractive = (sigma < _MAX_OPTIMISM)[:, None]
        return logp + np.minimum(sigma, _MAX_OPTIMISM), gradient + is_attractive * pull
