"""The result of an exploration: a loop state with a surrogate, and measures of its quality."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.emulator.classifier import fit_classifier
from pymc_gphmc.emulator.inputs import STRAIGHT, InputMap
from pymc_gphmc.mcmc.annealing import N_PARTICLES
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.finalisation import briefly_checked, finalised
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.runs.tables.numbers import NINES
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.validation import HOPELESS_ERROR, POOR_ERROR

_NETCDF_FILL = 9.96921e36  # what netCDF holds where nothing was written
_FAR_BELOW = 20.0  # nats under the posterior's edge: more than a fit would miss by chance


@dataclass(frozen=True, kw_only=True)
class Exploration(LoopState):
    """A loop state whose surrogate is ready to be sampled."""

    q: SurrogatePosterior

    @classmethod
    def finished(cls, state: LoopState) -> "Exploration":
        """Return the exploration that a stored state holds.

        A state from an older file has no convergence check of its walkers, and is finalised here.
        """
        exploration = cls(**vars(state))
        is_checked = exploration.q.convergence is not None
        return exploration if is_checked else exploration.finalised(np.random.default_rng(0))

    @cached_property
    def error(self) -> float:
        """Return the surrogate error on the last batch, in nats, or infinity if it is unknown.

        A fit to given runs alone has no held-out batch, so its error is the emulator's own
        estimate.
        """
        if self.validations:
            return self.validations[-1].error
        if not self.search_status.was_tempered or self.search_status.is_cut_short:
            return np.inf
        with sampler_arithmetic():
            sigma = self.q_with_variance().density.sigma(self.q.modes[0].draws.position[-256:])
        return float(np.sqrt(np.mean(sigma**2)))

    @property
    def acceptance(self) -> float:
        """Return the swap acceptance rate that the last batch implies, or 0 if there is none."""
        return self.validations[-1].acceptance if self.validations else 0.0

    @property
    def is_poor(self) -> bool:
        """Return whether q is so inaccurate that most swaps would be rejected."""
        return self.error > POOR_ERROR

    @property
    def has_failed(self) -> bool:
        """Return whether tempering left q's draws far from the posterior, despite enough calls.

        Draws from a posterior lie about half a nat below its maximum for each parameter. The test
        is whether p is typically below q by more than one nat for each parameter.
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
        """Return the exploration with q fixed, its moves tuned and its walkers checked.

        The walkers may reach a region, real or spurious, that no validation has covered. The result
        is then marked as untested. A wide GP that has failed is slow to sample and not worth it, so
        its walkers stay as they are, and get only a brief check.
        """
        if self.is_too_wide and self.error > HOPELESS_ERROR and not self.uses_jacobian:
            return replace(self, q=briefly_checked(self.q, rng))
        q = finalised(self.q, rng, is_trusted=not self.is_poor)
        is_tested = self.is_tested and not self.q.is_exceeded_by(q.walkers(N_PARTICLES, rng))
        return replace(self, q=q, is_tested=is_tested)

    def reopened(self, state: LoopState, rng: np.random.Generator) -> LoopState:
        """Return `state`, marked as untested if finalising it took the walkers to a new region.

        `state` is the state from which this exploration was finalised. Some of its walkers are
        moved to the finalised walkers' positions, so that the next batch tests the new region.
        """
        if state.q is None or self.is_tested or not state.is_tested:
            return state
        q = state.q.with_walkers_at(self.q.walkers(N_PARTICLES, rng), rng)
        return replace(state, q=q, is_tested=False)

    def q_with_variance(self) -> SurrogatePosterior:
        """Return q with the emulator's predictive variance restored."""
        return self.q.with_variance(self.evaluations.runs)

    @property
    def noise(self) -> float:
        return self.q.density.noise

    @property
    def factorisation(self) -> Factorisation:
        return self.q.density.factorisation

    @cached_property
    def surrogate_id(self) -> int:
        """Return a hash of the data and of the search's outcome, which every trace records.

        A report vouches for draws only by a surrogate with the same hash. Refining leaves the hash
        as it is, unless it completes the search or changes the number of modes.
        """
        data = self.factorisation.simulator.data_key, *self.factorisation.observed.values()
        return int(digest(*data, self.search_status.is_complete, len(self.q.modes))[:7], 16)

    @property
    def failures(self) -> Evaluations:
        """Return the failed runs, among them any that a code such as -9999 has ruled out."""
        cutoff = self._logp_cutoff - _FAR_BELOW
        marked = (_with_fill_as_failure(each, cutoff) for each in self.evaluations.real)
        return Evaluations(each for each in marked if each.failure)

    @sampler_arithmetic()
    def failures_near_posterior(self) -> Runs:
        """Return the failed runs at which q, without its failure classifier, is not negligible."""
        if not (failed := self.failures):
            return Runs()
        density = replace(self.q.density, emulator=self.q.density.emulator.without_classifier())
        return failed.runs.take(np.flatnonzero(density.value(failed.positions) > self._logp_cutoff))

    @sampler_arithmetic()
    def has_pattern(self, lost: Runs) -> bool:
        """Return whether the `lost` runs are separable from the good runs near the posterior."""
        cutoff = self._logp_cutoff
        good = Evaluations(each for each in self.evaluations.real if each.logp > cutoff).runs
        inputs = Runs([*good, *lost]).inputs
        features = InputMap.fit(STRAIGHT, inputs, inputs)(inputs)
        is_good = np.arange(len(inputs)) < len(good)
        return not good or fit_classifier(features, is_good, are_lost_jobs=True) is not None

    def of(self, factorisation: Factorisation) -> "Exploration":
        """Return this exploration, attached to another copy of the model."""
        density = replace(self.q.density, factorisation=factorisation)
        return replace(self, q=replace(self.q, density=density))

    def extended(self, evaluations: Evaluations) -> "Exploration":
        """Return this exploration with more runs recorded and counted, but not yet learnt from."""
        n_calls = self.n_calls + len(evaluations.runs)
        return replace(self, evaluations=self.evaluations.extended(evaluations), n_calls=n_calls)

    @property
    def _logp_cutoff(self) -> float:
        """Return the log density below which a run no longer counts as near the posterior."""
        return min(np.quantile(mode.draws.logp, 0.001) for mode in self.q.modes) - 2


def _with_fill_as_failure(evaluation: Evaluation, cutoff: float) -> Evaluation:
    """Return the evaluation, marked as failed if a fill value has put it below `cutoff`."""
    run = evaluation.run
    if not run or run.failure or evaluation.logp > cutoff:
        return evaluation
    outputs = evaluation.outputs
    for code in outputs[np.isin(-outputs, NINES) | np.isclose(outputs, _NETCDF_FILL, rtol=1e-3)]:
        return evaluation._replace(run=replace(run, failure=f"sentinel {code:g}"))
    return evaluation
