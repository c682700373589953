"""The surrogate density q: the model, with an emulator in the simulator's place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.emulator.fitting import AnyEmulator, fit_emulator
from pymc_gphmc.emulator.outputs import MOST_NUMBERS
from pymc_gphmc.emulator.training import ModeDraws, PosteriorSummary
from pymc_gphmc.mcmc.target import State, Target, zero_if_undefined
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.bounds import SoftBounds
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.runs.run import Runs

MAX_OPTIMISM = 3.0  # nats: more uncertainty than this is no further attraction
_WIDE_SPHERE = 4  # the factor by which `for_acquisition` widens the sphere


@dataclass(frozen=True)
class SurrogateDensity:
    """The surrogate density q, with its gradient and its tempered forms.

    log q = level + log prior + power (beta loglik + penalty) + bounds. The log-likelihood is
    computed from the emulator's outputs and capped by its ceiling, and the penalty comes from its
    other guards.
    """

    factorisation: Factorisation
    emulator: AnyEmulator
    bounds: SoftBounds
    beta: float = 1.0  # the power of the likelihood
    fitted_beta: float = 1.0  # the beta at which the emulator was fitted, which sets its units
    level: float = 0.0  # added to log q
    power: float = 1.0  # the power of the likelihood and the guards together

    @classmethod
    def fit(
        cls,
        factorisation: Factorisation,
        evaluations: Evaluations,
        draws: Sequence[State],
        last: AnyEmulator | None,
        error: float,
        trusts_jacobians: bool,
        beta: float = 1.0,
        blocks: Sequence[Block] = (),
    ) -> "SurrogateDensity":
        """Return a density fitted to `evaluations`, to be accurate around each set of `draws`."""
        positions = evaluations.positions

        def loglik(rows: Array, outputs: Array) -> tuple[Array, Array]:
            value, _, by_outputs = factorisation.after(positions[rows], outputs)
            return beta * value, beta * by_outputs

        def mode_draws(each: State) -> ModeDraws:
            inputs = factorisation.before(each.position)[0]
            return ModeDraws(inputs[np.isfinite(inputs).all(axis=1)], each.logp)

        log_prior = factorisation.before(positions)[1]
        size = factorisation.layout.size
        tempered = zero_if_undefined(log_prior + beta * (evaluations.logp - log_prior))
        logp = evaluations.logp if beta == 1 else tempered
        categorical = factorisation.categorical & factorisation.joint
        bounds = SoftBounds.around(draws, positions, logp, categorical)
        posterior = PosteriorSummary(
            log_prior,
            logp,
            loglik,
            size,
            error,
            trusts_jacobians,
            factorisation.simulator.is_stochastic,
            np.flatnonzero(bounds.n_excluded_categories(positions)),
        )
        draws_by_mode = list(map(mode_draws, draws))
        emulator = fit_emulator(evaluations.runs, posterior, draws_by_mode, last, blocks)
        return cls(factorisation, emulator, bounds, beta, beta)

    def with_variance(self, runs: Runs) -> "SurrogateDensity":
        """Return a copy with the emulator's variance, given the runs that it was fitted to."""
        return replace(self, emulator=self.emulator.with_variance(runs))

    def broadened(self, nats: float, draws: Array) -> "SurrogateDensity":
        """Return a tempered copy, whose log q differs by about `nats` among q's `draws`.

        The power of the likelihood never falls below one half.
        """
        low, middle, high = np.quantile(self.loglik(draws), [0.16, 0.5, 0.84])
        change = np.fmin(2 * nats / (high - low), 0.5)
        return replace(self, beta=1 - change, level=change * middle)

    @property
    def noise(self) -> float:
        """Return the standard deviation of a stochastic simulator's log-likelihood, in nats."""
        return self.emulator.noise / self.fitted_beta

    @property
    def target(self) -> Target:
        """Return q as a target for walkers. Its potential energy is Rasmussen's mu."""
        bounded = self.factorisation.layout.bounded
        return Target(self.value_and_gradient, value=self.value, bounded=bounded)

    def tempered(self, power: float) -> Target:
        """Return the target at this `power`, on a path from the prior (0) to q (1).

        The sphere widens as a tempered normal would. Otherwise q would be a spike on a plateau,
        which annealing would lose.
        """
        emulator = self.emulator
        if isinstance(emulator, Emulator):
            emulator = emulator.with_wider_sphere(power**-0.5)
        return replace(self, emulator=emulator, power=power).target

    @property
    def for_acquisition(self) -> "SurrogateDensity":
        """Return a copy with a much wider sphere, to test whether the usual one is too narrow."""
        assert isinstance(self.emulator, Emulator)
        return replace(self, emulator=self.emulator.with_wider_sphere(_WIDE_SPHERE))

    @property
    def optimistic(self) -> Target:
        """Return the target log q + sigma, which is high where q is high or uncertain.

        Its potential energy is Rasmussen's mu - sigma. Its trajectories run past the emulator's
        usual sphere, so that a flat direction is followed to its bounds. The target falls away
        instead where sigma says that nothing is known. Sigma costs far more than mu, so it is
        computed only at a trajectory's end.
        """
        density = self.for_acquisition

        def with_bonus(positions: Array, logp: Array) -> Array:
            """Return `logp` plus sigma up to `MAX_OPTIMISM`, and plus ever less beyond that."""
            sigma = density.sigma(positions)
            excess = np.maximum(sigma - MAX_OPTIMISM, 0)
            return logp + sigma - excess - MAX_OPTIMISM * np.log1p((excess / MAX_OPTIMISM) ** 2)

        return density.target._replace(reshape=with_bonus)

    def outputs(self, positions: Array) -> Array:
        """Return the simulator's predicted outputs (B, m)."""
        return self.emulator.predict(self.factorisation.before(positions)[0]).outputs

    def rows_of_outputs(self, positions: Array) -> Iterator[Array]:
        """Return the predicted outputs row by row, since together they may not fit in memory."""
        return chain.from_iterable(map(self.outputs, self.chunks(positions)))

    def quantities(self, positions: Array) -> dict[str, Array]:
        """Return the trace's variables (B, ...) by name, computed from the predicted outputs."""
        return self.factorisation.quantities(positions, self.rows_of_outputs(positions))

    def loglik(self, positions: Array) -> Array:
        """Return the emulated log-likelihood (B,): the term of log q that `beta` multiplies."""
        without_likelihood, with_likelihood = (
            replace(self, beta=beta).value(positions) for beta in (0.0, 1.0)
        )
        return with_likelihood - without_likelihood

    def sigma(self, positions: Array) -> Array:
        """Return the emulator's standard deviation (B,) for log q."""
        sigma = self.emulator.uncertainty(self.factorisation.before(positions)[0])
        return sigma * self.beta / self.fitted_beta

    def value(self, positions: Array) -> Array:
        """Return log q (B,)."""
        return np.concatenate(list(map(self._value, self.chunks(positions))))

    def value_and_gradient(self, positions: Array) -> tuple[Array, Array]:
        """Return log q (B,) and its gradient (B, D)."""
        logp, gradient = zip(*map(self._value_and_gradient, self.chunks(positions)), strict=True)
        return np.concatenate(logp), np.concatenate(gradient)

    def correction(self, evaluations: Evaluations) -> Array:
        """Return how the gradient (B, D) of log q changes with real outputs for emulated ones.

        It is zero where it is undefined, as at a failed run, and for a stochastic simulator.
        """
        positions = evaluations.positions
        correction = np.zeros_like(positions)
        rows = np.flatnonzero(evaluations.logp > -np.inf)
        if self.factorisation.simulator.is_stochastic or not len(rows):
            return correction
        positions = positions[rows]
        outputs, _, _, pullback = self.emulator.predict(self.factorisation.before(positions)[0])
        _, real_direct, by_real = self.factorisation.after(positions, evaluations.good.runs.outputs)
        _, direct, by_outputs = self.factorisation.after(positions, outputs)
        _, indirect = self.factorisation.pullback(
            positions, pullback(by_real) - pullback(by_outputs)
        )
        correction[rows] = self.beta * (indirect + real_direct - direct)
        return np.nan_to_num(correction, posinf=0, neginf=0)

    def chunks(self, positions: Array) -> list[Array]:
        """Return `positions` in groups of rows whose outputs fit in a few megabytes."""
        size = max(1, MOST_NUMBERS // self.emulator.row_size)
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def _value(self, positions: Array) -> Array:
        inputs, log_prior = self.factorisation.before(positions)
        outputs, ceiling, log_penalty, _ = self.emulator.predict(inputs)
        loglik, *_ = self.factorisation.after(positions, outputs)
        loglik = np.minimum(loglik, ceiling / self.fitted_beta)
        emulated = self.power * (self.beta * loglik + log_penalty)
        return self.level + log_prior + emulated + self.bounds(positions)[0]

    def _value_and_gradient(self, positions: Array) -> tuple[Array, Array]:
        """Return log q and its gradient for one chunk, by the chain rule in reverse mode."""
        inputs, log_prior = self.factorisation.before(positions)
        outputs, ceiling, log_penalty, pullback = self.emulator.predict(inputs)
        loglik, direct, by_outputs = self.factorisation.after(positions, outputs)
        ceiling = ceiling / self.fitted_beta
        log_bound, bound_gradient = self.bounds(positions)
        is_capped = (loglik > ceiling)[:, None]
        loglik = np.minimum(loglik, ceiling)
        by_inputs = pullback(np.where(is_capped, 0.0, self.beta * by_outputs))
        prior, indirect = self.factorisation.pullback(positions, by_inputs)
        slope = indirect + np.where(is_capped, 0.0, self.beta * direct)
        emulated = self.power * (self.beta * loglik + log_penalty)
        return (
            self.level + log_prior + emulated + log_bound,
            prior + self.power * slope + bound_gradient,
        )
