"""Fewer calls than draws: an estimate of the true density that only sometimes takes a call.

With w = p / q scaled to be near 1, check a point with chance c. The estimate is q (1 + (w - 1) / c)
if it is checked, and q if not. That is unbiased, so a pseudo-marginal chain on it is exact (Andrieu
and Roberts 2009), except where it would be negative. The mass of that deficit bounds the error.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity
from pymc_gphmc.posterior.true_density import Batch, TrueDensity
from pymc_gphmc.runs.run import EMULATED, Run
from pymc_gphmc.runs.store.journal import Plan

CONFIDENCE = 0.95
CONDITION = (
    "provided that the places which no check reached hold at most twice the mass that the "
    "surrogate gives them"
)
"""Of the bound. Those places may have the bound's worth of q, and then p differs by no more."""


class Tally(NamedTuple):
    """Checks as good as `n` at random, and their summed deficits, of which each is below `span`."""

    n: float
    truncation_error: float
    span: float

    @property
    def bound(self) -> float:
        """On the mean deficit, as for a count of rare events: 3 / n if none was seen."""
        if self.span <= 0:
            return 0.0
        return float(
            self.span * gammaincinv(self.truncation_error / self.span + 1, CONFIDENCE) / self.n
        )


@dataclass(frozen=True)
class CheckingRule:
    """How often to check: `least` of the time, and more by `per_sigma` where q is unsure."""

    density: SurrogateDensity  # with its uncertainties
    log_scale: float  # log(Z_p / Z_q)
    least: float
    per_sigma: float

    @sampler_arithmetic()
    def chances(self, inputs: Array) -> Array:
        """Certain beyond the emulator's guards and near failures, where sigma says nothing."""
        emulator = self.density.emulator
        doubt = self.per_sigma * emulator.uncertainty(inputs) - emulator.predict(inputs).log_penalty
        return np.fmin(self.least + doubt, 1.0)


def truncation_errors(log_weights: Array, chances: Array) -> Array:
    """By how much of q the mean estimate is too high, since it cannot be negative."""
    return np.maximum(1 - chances - np.exp(np.minimum(log_weights, 0)), 0)


@dataclass(frozen=True)
class EstimatedDensity:
    """Stands in for `true_density`. A point's own digits decide whether it is checked.

    The estimate is thus a fixed function of the point. A chain keeps it for as long as it stays,
    as the pseudo-marginal rule demands, and a resumed chain makes the same checks.
    """

    true_density: TrueDensity
    checking: CheckingRule
    free: Array  # a mask of the coordinates that the chain moves

    @property
    def factorisation(self) -> Factorisation:
        return self.true_density.factorisation

    @property
    def evaluator(self) -> Evaluator:
        return self.true_density.evaluator

    def with_plan(self, key: str, plan: Plan) -> "EstimatedDensity":
        return replace(self, true_density=self.true_density.with_plan(key, plan))

    def __call__(self, batch: Batch) -> Evaluations:
        positions = self.factorisation.layout.rounded(batch.positions)
        inputs, _ = self.factorisation.before(positions)
        chances = self.checking.chances(inputs)
        is_due = np.array(list(map(self._uniform, positions))) < chances
        checked = iter(self.true_density(batch._replace(positions=positions[is_due])))
        return Evaluations(
            self._corrected(next(checked), chance) if due else self._emulated(position, row)
            for position, row, chance, due in zip(positions, inputs, chances, is_due, strict=True)
        )

    def recall(self, position: Array, run: Run | None) -> Evaluation | None:
        """The estimate at `position`, if `run` has its inputs, and so its chance too."""
        if (known := self.true_density.recall(position, run)) is None:
            return None
        if known.run and known.run.phase == EMULATED:
            return self._emulated(position, known.inputs)
        return self._corrected(known, self.checking.chances(known.inputs[None])[0])

    def tallied(self, tally: Tally, proposal: Evaluation) -> tuple[Tally, float]:
        """With one more proposal; and its true log density, which is NaN if it was not checked."""
        tally = tally._replace(n=tally.n + self.checking.least)
        if proposal.run is None or proposal.run.phase == EMULATED:
            return tally, np.nan
        actual = self.true_density.recall(proposal.position, proposal.run) or proposal
        chance = self.checking.chances(proposal.inputs[None])
        [truncation_error] = truncation_errors(
            np.array([actual.logp - self._logq(proposal.position)]), chance
        )
        truncation_error = (
            tally.truncation_error
            + np.nan_to_num(truncation_error) * self.checking.least / chance[0]
        )
        return tally._replace(truncation_error=truncation_error), actual.logp

    def _uniform(self, position: Array) -> float:
        digest = hashlib.blake2b(position[self.free].tobytes(), digest_size=8).digest()
        return int.from_bytes(digest) / 2**64

    @sampler_arithmetic()
    def _logq(self, position: Array) -> float:
        return float(self.checking.density.target.logp(position[None])[0]) + self.checking.log_scale

    @sampler_arithmetic()
    def _emulated(self, position: Array, inputs: Array) -> Evaluation:
        [outputs] = self.checking.density.outputs(position[None])
        run = Run(
            inputs, outputs, self.factorisation.output_shapes or (), None, None, 0.0, EMULATED
        )
        return Evaluation(position, self._logq(position), run)

    @sampler_arithmetic()
    def _corrected(self, actual: Evaluation, chance: float) -> Evaluation:
        """(p - (1 - c) q) / c, or zero."""
        if chance == 1 or actual.logp == -np.inf:
            return actual
        rest = max(0.0, 1 - (1 - chance) * np.exp(self._logq(actual.position) - actual.logp))
        return actual._replace(logp=float(actual.logp + np.log(rest / chance)))
