"""The account of one exploration: every evaluation so far, and the calls still allowed."""

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from pymc_gphmc._types import Array, GPHMCWarning
from pymc_gphmc.posterior.exact import Evaluation, ExactDensity


class Ledger:
    """Evaluates within a budget, asks for Jacobians while they are trusted, and keeps it all."""

    def __init__(
        self, exact: ExactDensity, max_calls: float | None, on_progress: Callable[["Ledger"], None]
    ) -> None:
        self.exact, self.factorisation = exact, exact.factorisation
        self.max_calls = math.inf if max_calls is None else max_calls
        self.evaluations: list[Evaluation] = []
        self.n_calls = 0
        self.best = -math.inf
        self.uses_jacobian = False
        self._on_progress = on_progress

    @property
    def remaining(self) -> float:
        return self.max_calls - self.n_calls

    def evaluate(self, positions: Array, phase: str, *, repeat: bool = False) -> list[Evaluation]:
        """Evaluate as many of the leading `positions` as the budget allows."""
        evaluations = self._pay(positions, phase, self.uses_jacobian and not repeat, repeat)
        if self.uses_jacobian and not repeat:
            evaluations = [self._without_raising_gradient(e, phase) for e in evaluations]
        self.add(evaluations)
        return evaluations

    def add(self, evaluations: Sequence[Evaluation]) -> None:
        self.evaluations += [e for e in evaluations if e.call is not None]
        self.best = max([self.best, *(e.logp for e in evaluations)])
        self._on_progress(self)

    def drop_jacobian(self, reason: str) -> None:
        self.uses_jacobian = False
        warnings.warn(
            f"The gradient of {self.factorisation.simulator.name} {reason}, so GPHMC goes on without it. "
            "The draws are still exact, but a correct gradient would save calls.",
            GPHMCWarning,
            stacklevel=2,
        )

    def _pay(self, positions: Array, phase: str, jacobian: bool, repeat: bool) -> list[Evaluation]:
        affordable = positions[: int(min(len(positions), self.remaining))]
        if not len(affordable):
            return []
        evaluations = self.exact(affordable, phase, jacobian=jacobian, repeat=repeat)
        self.n_calls += sum(e.call is not None for e in evaluations)
        return evaluations

    def _without_raising_gradient(self, evaluation: Evaluation, phase: str) -> Evaluation:
        """An exception may have come from the gradient alone: then the point is still good."""
        cause, _, traceback = (evaluation.failure or "").partition("\n")
        if not traceback:
            return evaluation
        for again in self._pay(evaluation.position[None], phase, False, False):
            if not again.failure and self.uses_jacobian:
                self.drop_jacobian(f"raised {cause}")
            return again
        return evaluation


def positions_of(evaluations: Sequence[Evaluation]) -> Array:
    return np.array([evaluation.position for evaluation in evaluations])


def logps_of(evaluations: Sequence[Evaluation]) -> Array:
    return np.array([evaluation.logp for evaluation in evaluations])
