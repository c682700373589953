"""An exploration that has a surrogate, and what can be said of it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.emulator.classifier import fit_classifier
from pymc_gphmc.emulator.inputs import InputMap
from pymc_gphmc.mcmc.annealing import N_PARTICLES
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.finalisation import finalised
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.validation import POOR_ERROR

_POOR_ACCEPTANCE = 0.3


@dataclass(frozen=True, kw_only=True)
class Exploration(LoopState):
    """A state of the loop whose surrogate is ready to be drawn from."""

    q: SurrogatePosterior

    @classmethod
    def finished(cls, state: LoopState) -> "Exploration":
        """That of a stored state. One from before draws were checked is `finalised` now."""
        exploration = cls(**vars(state))
        is_checked = exploration.q.convergence is not None
        return exploration if is_checked else exploration.finalised(np.random.default_rng(0))

    @cached_property
    def error(self) -> float:
        """On the last batch. A fit to given runs alone has only the emulator's word for it."""
        if (
            self.validations
            or not self.search_status.was_tempered
            or self.search_status.is_cut_short
        ):
            return self.validations[-1].error if self.validations else np.inf
        with sampler_arithmetic():
            sigma = self.q_with_variance().density.sigma(self.q.modes[0].draws.position[-256:])
        return float(np.sqrt(np.mean(sigma**2)))

    @property
    def acceptance(self) -> float:
        """Of the last batch's draws, or 0 if there was none."""
        return self.validations[-1].acceptance if self.validations else 0.0

    @property
    def is_poor(self) -> bool:
        if self.noise or not self.validations:
            return self.error > POOR_ERROR
        return self.acceptance < _POOR_ACCEPTANCE

    @property
    def has_failed(self) -> bool:
        """Whether tempering, with all the calls that it wanted, left q's draws far from any mass.

        A posterior's own draws lie within half a nat of its peak for each parameter.
        """
        search_status = self.search_status
        if (
            not (search_status.was_tempered and self.validations)
            or search_status.is_cut_short
            or self.error < np.inf
        ):
            return False
        return bool(-np.inf < np.median(self.validations[-1].residuals) < -self.q.modes[0].size)

    def finalised(self, rng: np.random.Generator) -> "Exploration":
        """With q frozen, its moves fitted closely, and its draws checked.

        Those may come upon ground, real or invented, from which no test of q was drawn.
        """
        q = finalised(self.q, rng, is_trusted=not self.is_poor)
        is_tested = self.is_tested and not self.q.lacks(q.walkers(N_PARTICLES, rng))
        return replace(self, q=q, is_tested=is_tested)

    def reopened(self, state: LoopState, rng: np.random.Generator) -> LoopState:
        """The `state` of which this was `finalised`, ready to test any new ground."""
        if state.q is None or self.is_tested or not state.is_tested:
            return state
        q = state.q.with_walkers_at(self.q.walkers(N_PARTICLES, rng), rng)
        return replace(state, q=q, is_tested=False)

    def q_with_variance(self) -> SurrogatePosterior:
        """q with the emulator's uncertainties."""
        return self.q.with_variance(self.evaluations.runs)

    @property
    def noise(self) -> float:
        return self.q.density.noise

    @property
    def factorisation(self) -> Factorisation:
        return self.q.density.factorisation

    @sampler_arithmetic()
    def failures_near_posterior(self) -> Runs:
        """The failed runs at which the emulator's regression promises about a draw's density."""
        if not (failed := Evaluations(each for each in self.evaluations.real if each.failure)):
            return Runs()
        density = replace(self.q.density, emulator=self.q.density.emulator.without_classifier())
        return failed.runs.take(np.flatnonzero(density.value(failed.positions) > self._edge))

    @sampler_arithmetic()
    def has_pattern(self, lost: Runs) -> bool:
        """Whether the `lost` runs lie apart from those that worked near the posterior."""
        edge = self._edge
        good = Evaluations(each for each in self.evaluations.real if each.logp > edge).runs
        inputs = Runs([*good, *lost]).inputs
        features = InputMap.fit(np.zeros(inputs.shape[1], int), inputs, inputs)(inputs)
        is_good = np.arange(len(inputs)) < len(good)
        return not good or fit_classifier(features, is_good, are_lost_jobs=True) is not None

    def of(self, factorisation: Factorisation) -> "Exploration":
        """The same, for another copy of the model."""
        density = replace(self.q.density, factorisation=factorisation)
        return replace(self, q=replace(self.q, density=density))

    def extended(self, evaluations: Evaluations) -> "Exploration":
        """With more runs on record, which are paid for but not yet learnt."""
        n_calls = self.n_calls + len(evaluations.runs)
        return replace(self, evaluations=self.evaluations.extended(evaluations), n_calls=n_calls)

    @property
    def _edge(self) -> float:
        """The log density below which a run is no longer near the posterior."""
        return min(np.quantile(mode.draws.logp, 0.001) for mode in self.q.modes) - 2
