"""Learning from many cheap calls of a coarse model and a few expensive calls of the simulator.

The discrepancy between the two is Kennedy and O'Hagan's (2000) autoregression: a gain for each
output, plus a Gaussian process in the inputs. It corrects the coarse runs, and an ordinary emulator
then learns from the corrected runs.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import STRAIGHT, InputMap
from pymc_gphmc.emulator.outputs import IDENTITY, LOG, Link, OutputMap, imputed
from pymc_gphmc.emulator.trainer import Design, train
from pymc_gphmc.learning.acquisition import next_batch
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.posterior.true_density import Batch, TrueDensity, evaluation_from
from pymc_gphmc.runs.run import COARSE, GIVEN, Runs
from pymc_gphmc.search.screening import profiled
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import NOT_BEGUN, LoopState
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.validation import POOR_ERROR

# The share of the outputs' variance that a coarse model may leave unexplained.
_MOST_UNEXPLAINED = 0.3
_PATIENCE = 4  # rounds after which a very poor surrogate makes the loop drop the coarse model
_MOST_CHEAP = 3000  # coarse runs beyond which no more are acquired for learning


class Autoregression(NamedTuple):
    """The linear part of the discrepancy: on the scale of `link`, expensive = gain x cheap + rest.

    Attributes
    ----------
    gain : ndarray of shape (m,)
    rest, slopes : ndarray of shape (n, m)
        At each expensive run, the residuals, and the log density's gradient with respect to them.
    unexplained : float
        The share of the outputs' variance that is left in the residuals.
    """

    link: Link
    gain: Array
    rest: Array
    slopes: Array
    unexplained: float

    @classmethod
    def fit(
        cls, factorisation: Factorisation, expensive: Evaluations, cheap: Evaluations, others: Runs
    ) -> Self:
        """Return the fit to paired evaluations, with a link that is valid for `others` too."""
        outputs = imputed(expensive.runs.outputs)
        link = Link.of(LOG, np.r_[outputs, imputed(others.outputs)])
        x = link(imputed(cheap.runs.outputs))
        y = link(outputs)
        covariance = np.mean((x - x.mean(axis=0)) * y, axis=0)
        gain = np.nan_to_num(covariance / x.var(axis=0), posinf=0, neginf=0)
        rest = y - gain * x
        slopes = link.pullback(outputs, factorisation.after(expensive.positions, outputs)[2])
        weights = np.nan_to_num(np.median(slopes**2, axis=0))
        unexplained = weights @ rest.var(axis=0) / (weights @ y.var(axis=0) + 1e-300)
        return cls(link, gain, rest, slopes, float(unexplained))

    def __call__(self, cheap: Runs, rest: Array) -> Array:
        """Return the simulator's outputs (B, m) at the `cheap` runs, given their residuals."""
        return self.link.invert(self.gain * self.link(imputed(cheap.outputs)) + rest)


def _predicted_rest(
    q: SurrogatePosterior, expensive: Evaluations, linear: Autoregression, inputs: Array
) -> Array:
    """Return the residuals (B, m) at `inputs`, by a GP on those at the `expensive` runs."""
    runs = Runs.of(expensive.runs.inputs, linear.rest)
    logp = expensive.logp
    draws = np.concatenate([mode.draws.position for mode in q.modes])
    input_map = InputMap.fit(STRAIGHT, q.density.factorisation.before(draws)[0], runs.inputs)
    link = Link.of(IDENTITY, linear.rest)
    output_map = OutputMap.fit(link, linear.rest, linear.slopes, logp >= np.median(logp))
    design = Design(input_map, output_map)
    nugget = 0.05 * np.maximum(logp.max() - logp - inputs.shape[1] - 15, 0)
    return design.outputs(train(design, runs, nugget, n_tuning=len(runs)), inputs)


class CoarseModel:
    """A coarse model and its own exploration. Its calls are cheap, and are made on demand."""

    def __init__(self, true_density: TrueDensity, explored: Exploration) -> None:
        self._true_density = true_density
        self.explored = explored
        self._runs = {each.position.tobytes(): each for each in explored.evaluations.real}
        self._n_new = 0

    def applied(self, prior: Prior, state: LoopState, rng: np.random.Generator) -> LoopState:
        """Return the state with corrected coarse runs, or with none if the coarse model is unfit.

        On the first use, the state takes over the coarse model's modes, unless the coarse model
        seems to miss one. If the coarse model is dropped, the search begins again on the simulator.
        """
        expensive = state.evaluations.real.good
        q = (
            state.q.with_variance(state.evaluations.runs)
            if state.q
            else self.explored.q_with_variance()
        )
        has_failed = (
            len(state.validations) > _PATIENCE and state.validations[-1].error > 3 * POOR_ERROR
        )
        is_sound = not has_failed if state.q else self._misses_no_mode(prior, expensive)
        corrected = self._corrected_runs(q, state.evaluations, rng) if is_sound else None
        state = replace(state, n_coarse_calls=state.n_coarse_calls + self._n_new)
        self._n_new = 0
        if corrected is None:
            state = replace(state, evaluations=state.evaluations.real, uses_coarse=False)
            return replace(state, q=None, validations=(), is_tested=False, search_status=NOT_BEGUN)
        return replace(state, evaluations=state.evaluations.updated(corrected), q=q)

    def at(self, positions: Array) -> Evaluations:
        """Return the coarse model's evaluations at `positions`, calling only at new ones."""
        new = positions[[row.tobytes() not in self._runs for row in positions]]
        self._runs |= zip(
            map(np.ndarray.tobytes, new), self._true_density(Batch(new, "explore")), strict=True
        )
        self._n_new += len(new)
        return Evaluations(self._runs[row.tobytes()] for row in positions)

    def _misses_no_mode(self, prior: Prior, expensive: Evaluations) -> bool:
        """Return whether the coarse model explains the `expensive` runs, with none far above it.

        The coarse outputs may have any gain and offset. A mode that the coarse model lacks shows as
        runs that are too high on that mode's flanks.
        """
        cheap = self.at(expensive.positions)
        if not np.all(cheap.logp > -np.inf):
            return False
        linear = Autoregression.fit(prior.factorisation, expensive, cheap, cheap.runs)
        outputs = linear(cheap.runs, np.median(linear.rest, axis=0))
        predicted = profiled(prior, _with_outputs(prior.factorisation, cheap, outputs)).logp
        actual = profiled(prior, expensive).logp
        bound = max(actual.max(), self.explored.best) + len(prior.centre)
        return linear.unexplained < _MOST_UNEXPLAINED and bool(
            np.all(bound - predicted < 3 * (bound - actual))
        )

    def _corrected_runs(
        self, q: SurrogatePosterior, evaluations: Evaluations, rng: np.random.Generator
    ) -> Evaluations | None:
        """Return the cheap runs with corrected outputs, or None if the coarse model is useless."""
        factorisation = q.density.factorisation
        near = _chosen_by_surrogate(evaluations).good
        all_pairs = zip(near, self.at(near.positions) if near else (), strict=True)
        pairs = [pair for pair in all_pairs if pair[1].logp > -np.inf]
        if pairs and len(self._runs) < _MOST_CHEAP:  # The posterior may have moved.
            self.at(next_batch(q, q.density.emulator.n_learnt // 3 + 16, rng)[0])
        paired = {each.inputs.tobytes() for each in evaluations.real.good}
        good = Evaluations(self._runs.values()).good
        unpaired = Evaluations(each for each in good if each.inputs.tobytes() not in paired)
        if len(pairs) < 3:
            return _with_outputs(factorisation, unpaired, unpaired.runs.outputs)
        expensive, cheap = map(Evaluations, zip(*pairs, strict=True))
        linear = Autoregression.fit(factorisation, expensive, cheap, good.runs)
        if not linear.unexplained < _MOST_UNEXPLAINED:
            return None
        rest = _predicted_rest(q, expensive, linear, unpaired.runs.inputs)
        return _with_outputs(factorisation, unpaired, linear(unpaired.runs, rest))


def _chosen_by_surrogate(evaluations: Evaluations) -> Evaluations:
    """Return the expensive evaluations that were made to learn from, and not to search.

    A campaign's runs all have one phase, but those that follow the first coarse run are of q.
    """
    runs = evaluations.runs
    first = next((row for row, run in enumerate(runs) if not run.is_real), len(runs))
    return Evaluations(
        evaluations[row]
        for row, run in enumerate(runs)
        if run.phase == "explore" or (run.phase == GIVEN and row > first)
    )


def _with_outputs(factorisation: Factorisation, cheap: Evaluations, outputs: Array) -> Evaluations:
    """Return the `cheap` evaluations with these outputs, marked as coarse runs."""
    return Evaluations(
        evaluation_from(factorisation, each.position, replace(run, outputs=row, phase=COARSE))
        for each, run, row in zip(cheap, cheap.runs, outputs, strict=True)
    )
