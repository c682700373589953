"""Learn a coarse model from many cheap calls, and its discrepancy from a few dear ones.

This is Kennedy and O'Hagan's (2000) autoregression. The coarse runs are corrected by it, and then
an ordinary emulator learns from them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.design.acquisition import next_batch
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.learning import batch_size, refit, tested_on
from pymc_gphmc.design.rounds import PLANNED_DRAWS, POOR_ERROR, Round, would_pay
from pymc_gphmc.emulator.inputs import InputMap
from pymc_gphmc.emulator.outputs import LOG, Link, OutputMap, imputed
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.posterior.approximation import Approximation
from pymc_gphmc.posterior.exact import Evaluation, Evaluations, assumed
from pymc_gphmc.simulator.runs import COARSE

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
    @own_algebra()
    def fit(cls, q: Approximation, pairs: Sequence[Pair], others: Evaluations) -> "Discrepancy":
        """`others` are further cheap evaluations, which the link must be able to take."""
        dear, cheap = map(Evaluations, zip(*pairs, strict=True))
        factorisation, outputs = q.density.factorisation, imputed(dear.runs.outputs)
        link = Link.of(np.full(outputs.shape[1], LOG), np.r_[outputs, imputed(others.runs.outputs)])
        x, y = link(imputed(cheap.runs.outputs)), link(outputs)
        gain = np.nan_to_num(
            np.mean((x - x.mean(axis=0)) * y, axis=0) / x.var(axis=0), posinf=0, neginf=0
        )
        slopes = link.pullback(outputs, factorisation.after(dear.positions, outputs)[2])
        rest, is_typical = y - gain * x, dear.logp >= np.median(dear.logp)
        weights = np.nan_to_num(np.median(slopes**2, axis=0))
        unexplained = weights @ rest.var(axis=0) / (weights @ y.var(axis=0) + 1e-300)
        cloud = factorisation.before(np.concatenate([mode.draws.position for mode in q.modes]))[0]
        input_map = InputMap.fit(np.zeros(cloud.shape[1], int), cloud, dear.runs.inputs)
        output_map = OutputMap.fit(np.zeros(len(gain), int), rest, slopes, is_typical)
        slack = 0.05 * np.maximum(dear.logp.max() - dear.logp - len(cloud.T) - 15, 0)
        gp = GradientGPR(max_iter=30, length_scale_spread=0.7)
        gp.fit(input_map(dear.runs.inputs), output_map(rest), noise=slack**2)
        return cls(link, gain, input_map, output_map, gp, float(unexplained))

    @own_algebra()
    def __call__(self, cheap: Evaluations) -> Array:
        """What the dear model would return."""
        components = self.gp.predictor().mean(self.input_map(cheap.runs.inputs))
        rest = self.output_map.invert(components)
        return self.link.invert(self.gain * self.link(imputed(cheap.runs.outputs)) + rest)


def learn_discrepancy(
    history: History,
    cheap: History,
    q: Approximation,
    rounds: list[Round],
    rng: np.random.Generator,
) -> Asking[Approximation | None]:
    """Go on from `q`, which fits the `cheap` runs. None if the coarse model proves useless."""
    n_draws = PLANNED_DRAWS if history.max_calls == math.inf else math.inf
    pairs = yield from _paired(cheap, history.evaluations)
    size, n_before = history.factorisation.simulator.n_inputs + 6, len(rounds)
    while history.remaining >= 1:
        n_seen = len(history.evaluations)
        rounds.append((yield from tested_on(history, q, *next_batch(q, size, rng))))
        pairs += yield from _paired(cheap, history.evaluations[n_seen:])
        if len(pairs) < 3:
            break
        good = Evaluations(each for each in cheap.evaluations if each.logp > -np.inf)
        discrepancy, own = Discrepancy.fit(q, pairs, good), rounds[n_before:]
        if discrepancy.unexplained > _USELESS or (
            len(own) > _PATIENCE and own[-1].error > 3 * POOR_ERROR
        ):
            break
        _correct(history, good, discrepancy)
        q = refit(history, q.modes, q.density.emulator, min(own[-1].error / 3, 0.3), rng)
        if history.remaining < 1 or not would_pay(own, len(pairs), n_draws):
            return q.polished(rng)
        n_cheap = min(q.density.emulator.n_learnt // 3 + 16, _MOST_CHEAP - cheap.n_calls)
        if n_cheap > 0:  # The posterior may have moved from where the cheap runs are.
            yield from cheap.evaluate(next_batch(q, n_cheap, rng)[0], "explore")
        size = batch_size(history, len(pairs), len(q.modes))
    history.evaluations = history.evaluations.real
    return None


def _paired(cheap: History, dear: Sequence[Evaluation]) -> Asking[list[Pair]]:
    good = Evaluations(each for each in dear if each.logp > -np.inf).real
    answers = yield from cheap.evaluate(good.positions, "check")
    return [pair for pair in zip(good, answers, strict=True) if pair[1].logp > -np.inf]


def _correct(history: History, cheap: Evaluations, discrepancy: Discrepancy) -> None:
    """Replace the corrected runs in `history`. Those with a dear twin are left out."""
    alone = Evaluations(each for each in cheap if each.run and each.run.phase != "check")
    corrected = [
        assumed(history.factorisation, each.position, replace(run, outputs=outputs, phase=COARSE))
        for each, run, outputs in zip(alone, alone.runs, discrepancy(alone), strict=True)
    ]
    history.evaluations = Evaluations([*corrected, *history.evaluations.real])
