"""Learn a coarse model from many cheap calls, and its discrepancy from a few dear ones.

This is Kennedy and O'Hagan's (2000) autoregression. The coarse runs are corrected by it, and then
an ordinary emulator learns from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import InputMap
from pymc_gphmc.emulator.outputs import LOG, Link, OutputMap, imputed
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.learning.acquisition import next_batch
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.posterior.true_density import Batch, TrueDensity, evaluation_from
from pymc_gphmc.runs.run import COARSE
from pymc_gphmc.search.screening import profiled
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import NOT_BEGUN, LoopState
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.validation import POOR_ERROR

_USELESS = 0.3  # the share of the outputs' variance that a coarse model may leave unexplained
_PATIENCE = 4  # rounds
_MOST_CHEAP = 3000

Pair = tuple[Evaluation, Evaluation]
"""The dear evaluation at a position, and the cheap one."""


@dataclass(frozen=True)
class Discrepancy:
    """On the scale of `link`, dear = `gain` x cheap + a Gaussian process in the inputs."""

    link: Link
    gain: Array
    input_map: InputMap
    output_map: OutputMap
    gp: GradientGPR
    unexplained: float

    @classmethod
    def fit(
        cls, q: SurrogatePosterior, pairs: Sequence[Pair], others: Evaluations
    ) -> "Discrepancy":
        """`others` are further cheap evaluations, which the link must be able to take."""
        expensive, cheap = map(Evaluations, zip(*pairs, strict=True))
        factorisation = q.density.factorisation
        link, gain, rest, unexplained = _regression(factorisation, expensive, cheap, others)
        outputs = imputed(expensive.runs.outputs)
        slopes = link.pullback(outputs, factorisation.after(expensive.positions, outputs)[2])
        is_typical = expensive.logp >= np.median(expensive.logp)
        input_draws = factorisation.before(
            np.concatenate([mode.draws.position for mode in q.modes])
        )[0]
        input_map = InputMap.fit(
            np.zeros(input_draws.shape[1], int), input_draws, expensive.runs.inputs
        )
        output_map = OutputMap.fit(np.zeros(len(gain), int), rest, slopes, is_typical)
        nugget = 0.05 * np.maximum(
            expensive.logp.max() - expensive.logp - len(input_draws.T) - 15, 0
        )
        gp = GradientGPR(max_iter=30, length_scale_spread=0.7)
        gp.fit(input_map(expensive.runs.inputs), output_map(rest), noise=nugget**2)
        return cls(link, gain, input_map, output_map, gp, unexplained)

    def __call__(self, cheap: Evaluations) -> Array:
        """What the dear model would return."""
        components = self.gp.predictor().mean(self.input_map(cheap.runs.inputs))
        rest = self.output_map.invert(components)
        return self.link.invert(self.gain * self.link(imputed(cheap.runs.outputs)) + rest)


class CoarseModel:
    """A coarse model, and its own exploration. Its calls are cheap, and are made when wanted."""

    def __init__(self, true_density: TrueDensity, explored: Exploration) -> None:
        self._true_density = true_density
        self.explored = explored
        self._runs = {each.position.tobytes(): each for each in explored.evaluations.real}
        self._n_new = 0

    def applied(self, prior: Prior, state: LoopState, rng: np.random.Generator) -> LoopState:
        """The state with the coarse runs corrected by the dear ones, or else without any.

        The first time, it takes over the coarse model's modes, unless that may have hidden one.
        """
        expensive = state.evaluations.real.good
        q = (
            state.q.with_variance(state.evaluations.runs)
            if state.q
            else self.explored.q_with_variance()
        )
        is_lost = (
            len(state.validations) > _PATIENCE and state.validations[-1].error > 3 * POOR_ERROR
        )
        is_sound = not is_lost if state.q else self._hides_nothing(prior, expensive)
        corrected = self._corrected(q, expensive, rng) if is_sound else None
        state = replace(state, n_coarse_calls=state.n_coarse_calls + self._n_new)
        self._n_new = 0
        if corrected is None:
            state = replace(state, evaluations=state.evaluations.real, uses_coarse=False)
            return replace(state, q=None, validations=(), is_tested=False, search_status=NOT_BEGUN)
        return replace(state, evaluations=state.evaluations.updated(corrected), q=q)

    def at(self, positions: Array) -> Evaluations:
        """The coarse model's evaluations, which are kept."""
        new = positions[[row.tobytes() not in self._runs for row in positions]]
        self._runs |= zip(
            map(np.ndarray.tobytes, new), self._true_density(Batch(new, "explore")), strict=True
        )
        self._n_new += len(new)
        return Evaluations(self._runs[row.tobytes()] for row in positions)

    def _hides_nothing(self, prior: Prior, expensive: Evaluations) -> bool:
        """Whether no `expensive` run lies far higher than the coarse model has it.

        Its outputs may have any gain and offset. A mode that it lacks shows on that mode's flanks.
        """
        cheap = self.at(expensive.positions)
        if not np.all(cheap.logp > -np.inf):
            return False
        link, gain, rest, unexplained = _regression(prior.factorisation, expensive, cheap, cheap)
        outputs = link.invert(gain * link(imputed(cheap.runs.outputs)) + np.median(rest, axis=0))
        predicted = profiled(prior, _with_outputs(prior.factorisation, cheap, outputs)).logp
        actual = profiled(prior, expensive).logp
        top = max(actual.max(), self.explored.best) + len(prior.centre)
        return unexplained < _USELESS and bool(np.all(top - predicted < 3 * (top - actual)))

    def _corrected(
        self, q: SurrogatePosterior, expensive: Evaluations, rng: np.random.Generator
    ) -> Evaluations | None:
        """What the dear model would give at the cheap runs; None if the coarse one is useless."""
        factorisation = q.density.factorisation
        near = Evaluations(each for each in expensive if each.run and each.run.phase == "explore")
        twins = zip(near, self.at(near.positions) if near else (), strict=True)
        pairs = [pair for pair in twins if pair[1].logp > -np.inf]
        if pairs and len(self._runs) < _MOST_CHEAP:  # The posterior may have moved.
            self.at(next_batch(q, q.density.emulator.n_learnt // 3 + 16, rng)[0])
        has_twin = {each.inputs.tobytes() for each in expensive}
        good = Evaluations(self._runs.values()).good
        alone = Evaluations(each for each in good if each.inputs.tobytes() not in has_twin)
        if len(pairs) < 3:
            return _with_outputs(factorisation, alone, alone.runs.outputs)
        discrepancy = Discrepancy.fit(q, pairs, good)
        is_useful = discrepancy.unexplained < _USELESS
        return _with_outputs(factorisation, alone, discrepancy(alone)) if is_useful else None


def _regression(
    factorisation: Factorisation, expensive: Evaluations, cheap: Evaluations, others: Evaluations
) -> tuple[Link, Array, Array, float]:
    """The link, each output's gain, what that leaves (n, m), and its share of the variance."""
    outputs = imputed(expensive.runs.outputs)
    link = Link.of(np.full(outputs.shape[1], LOG), np.r_[outputs, imputed(others.runs.outputs)])
    x = link(imputed(cheap.runs.outputs))
    y = link(outputs)
    covariance = np.mean((x - x.mean(axis=0)) * y, axis=0)
    gain = np.nan_to_num(covariance / x.var(axis=0), posinf=0, neginf=0)
    rest = y - gain * x
    slopes = link.pullback(outputs, factorisation.after(expensive.positions, outputs)[2])
    weights = np.nan_to_num(np.median(slopes**2, axis=0))
    return link, gain, rest, float(weights @ rest.var(axis=0) / (weights @ y.var(axis=0) + 1e-300))


def _with_outputs(factorisation: Factorisation, cheap: Evaluations, outputs: Array) -> Evaluations:
    return Evaluations(
        evaluation_from(factorisation, each.position, replace(run, outputs=row, phase=COARSE))
        for each, run, row in zip(cheap, cheap.runs, outputs, strict=True)
    )
