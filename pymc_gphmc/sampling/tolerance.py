"""An estimate of the true density that only sometimes takes a call, for fewer calls than draws.

Let w = p / q be scaled to be near 1, and let a point be checked (called) with probability c. The
estimate is q (1 + (w - 1) / c) if the point is checked, and q if not. This estimate is unbiased, so
a pseudo-marginal chain on it is exact (Andrieu and Roberts 2009), except that a negative estimate
has to be truncated to zero. The mass that truncation adds bounds the error.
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
"""The condition under which the error bound holds.

Places that no check reached may hold as much of q's mass as the bound. If p gives them at most
twice that mass, p differs from q there by no more than the bound.
"""


class Tally(NamedTuple):
    """The evidence so far on the truncation error.

    The checks are worth `n` checks at random points. `truncation_error` is the sum of their
    truncation errors, each of which is below `span`.
    """

    n: float
    truncation_error: float
    span: float

    @property
    def bound(self) -> float:
        """Return an upper confidence bound on the mean truncation error.

        The bound is that for a Poisson count of rare events: 3 `span` / n if none was seen.
        """
        if self.span <= 0:
            return 0.0
        return float(
            self.span * gammaincinv(self.truncation_error / self.span + 1, CONFIDENCE) / self.n
        )


@dataclass(frozen=True)
class CheckingRule:
    """The rule for how often to check a proposal.

    The probability is `least`, plus `per_sigma` for each nat of the emulator's uncertainty.
    """

    density: SurrogateDensity  # with its uncertainties
    log_scale: float  # log(Z_p / Z_q)
    least: float
    per_sigma: float

    @sampler_arithmetic()
    def chances(self, inputs: Array) -> Array:
        """Return the probability (B,) of a check at each row of `inputs`.

        A check is certain beyond the emulator's guards and near failures, where the emulator's
        uncertainty says nothing.
        """
        emulator = self.density.emulator
        extra = self.per_sigma * emulator.uncertainty(inputs) - emulator.predict(inputs).log_penalty
        return np.fmin(self.least + extra, 1.0)


def truncation_errors(log_weights: Array | float, chances: Array) -> Array:
    """Return the bias that truncation at zero gives each estimate, as a share of q."""
    return np.maximum(1 - chances - np.exp(np.minimum(log_weights, 0)), 0)


@dataclass(frozen=True)
class EstimatedDensity:
    """A substitute for `true_density` that calls the simulator at only some points.

    A hash of the point decides whether it is checked, so the estimate is a fixed function of the
    point. A chain therefore keeps its estimate for as long as it stays, as pseudo-marginal MCMC
    demands, and a resumed chain makes the same checks.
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
        """Return the estimate at `position` for no call, or None if `run` has other inputs.

        The same inputs have the same probability of a check.
        """
        if (known := self.true_density.recall(position, run)) is None:
            return None
        if known.run and known.run.phase == EMULATED:
            return self._emulated(position, known.inputs)
        return self._corrected(known, self.checking.chances(known.inputs[None])[0])

    def tallied(self, tally: Tally, proposal: Evaluation) -> tuple[Tally, float]:
        """Return `tally` with `proposal` added, and its true log density (NaN if unchecked)."""
        least = self.checking.least
        tally = tally._replace(n=tally.n + least)
        if proposal.run is None or proposal.run.phase == EMULATED:
            return tally, np.nan
        actual = self.true_density.recall(proposal.position, proposal.run) or proposal
        [chance] = self.checking.chances(proposal.inputs[None])
        error = truncation_errors(actual.logp - self._logq(proposal.position), chance)
        total = tally.truncation_error + np.nan_to_num(error) * least / chance
        return tally._replace(truncation_error=total), actual.logp

    def _uniform(self, position: Array) -> float:
        """Return a number in [0, 1) that is a hash of the free coordinates."""
        digest = hashlib.blake2b(position[self.free].tobytes(), digest_size=8).digest()
        return int.from_bytes(digest) / 2**64

    @sampler_arithmetic()
    def _logq(self, position: Array) -> float:
        """Return log q, scaled so that p / q is near 1."""
        return float(self.checking.density.target.logp(position[None])[0]) + self.checking.log_scale

    @sampler_arithmetic()
    def _emulated(self, position: Array, inputs: Array) -> Evaluation:
        """Return the estimate at an unchecked point, which is q, with the emulator's outputs."""
        [outputs] = self.checking.density.outputs(position[None])
        run = Run(
            inputs, outputs, self.factorisation.output_shapes or (), None, None, 0.0, EMULATED
        )
        return Evaluation(position, self._logq(position), run)

    @sampler_arithmetic()
    def _corrected(self, actual: Evaluation, chance: float) -> Evaluation:
        """Return the estimate at a checked point: (p - (1 - c) q) / c, truncated at zero."""
        if chance == 1 or actual.logp == -np.inf:
            return actual
        rest = max(0.0, 1 - (1 - chance) * np.exp(self._logq(actual.position) - actual.logp))
        return actual._replace(logp=float(actual.logp + np.log(rest / chance)))
