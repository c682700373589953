"""The account of one exploration: every evaluation so far, and the calls still allowed."""

import math
from collections.abc import Generator, Iterable, Sequence
from typing import TypeVar

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.density import AnyEmulator, SurrogateDensity
from pymc_gphmc.posterior.exact import Batch, Evaluation, Evaluations, nudged

T = TypeVar("T")
Asking = Generator[Batch, Evaluations, T]
"""A part of a design: it yields batches, is sent their evaluations, and returns its result."""


class History:
    """Asks within a budget, and for Jacobians while they are trusted, and keeps the answers.

    Attributes
    ----------
    width : int
        How many calls run at once.
    gradient_fault, randomness : str or None
        What was seen, if the simulator's gradient was dropped or its answers did not repeat.
    """

    def __init__(self, factorisation: Factorisation, max_calls: float | None, width: int) -> None:
        self.factorisation, self.width = factorisation, width
        self.max_calls = math.inf if max_calls is None else max_calls
        self.evaluations = Evaluations()
        self.n_calls = 0
        self.best = -math.inf
        self.blocks: Sequence[Block] = ()
        self.uses_jacobian = False
        self.gradient_fault: str | None = None
        self.randomness: str | None = None

    @property
    def remaining(self) -> float:
        return self.max_calls - self.n_calls

    def evaluate(
        self, positions: Array, phase: str, *, repeat: bool = False
    ) -> Asking[Evaluations]:
        """Ask for as many of the leading `positions` as the budget allows."""
        jacobian = self.uses_jacobian and not repeat
        if self.factorisation.simulator.is_stochastic:  # The same point would get the same noise.
            positions = nudged(positions, np.random.default_rng(len(self.evaluations)))
        answers = list((yield from self._ask(Batch(positions, phase, jacobian, repeat))))
        for row, answer in enumerate(answers if jacobian else ()):
            answers[row] = yield from self._without_raising_gradient(answer, phase)
        self.add(answers)
        return Evaluations(answers)

    def add(self, evaluations: Iterable[Evaluation]) -> None:
        evaluations = list(evaluations)
        self.evaluations = self.evaluations.extended(evaluations)
        self.best = max([self.best, *(each.logp for each in evaluations)])

    def fit(
        self, draws: Sequence[State], last: AnyEmulator | None, error: float, beta: float = 1.0
    ) -> SurrogateDensity:
        """See `SurrogateDensity.fit`."""
        return SurrogateDensity.fit(
            self.factorisation,
            self.evaluations,
            draws,
            last,
            error,
            self.uses_jacobian,
            beta,
            self.blocks,
        )

    def drop_jacobian(self, fault: str) -> None:
        self.uses_jacobian, self.gradient_fault = False, fault

    def _ask(self, batch: Batch) -> Asking[Evaluations]:
        affordable = batch.positions[: int(min(len(batch.positions), self.remaining))]
        if not len(affordable):
            return Evaluations()
        answers = yield batch._replace(positions=affordable)
        self.n_calls += len(answers.runs)
        return answers

    def _without_raising_gradient(self, answer: Evaluation, phase: str) -> Asking[Evaluation]:
        """An exception may have come from the gradient alone: then the point is still good."""
        cause, _, traceback = (answer.failure or "").partition("\n")
        if traceback:
            [answer] = (yield from self._ask(Batch(answer.position[None], phase))) or [answer]
            if not answer.failure and self.uses_jacobian:
                self.drop_jacobian(f"raised {cause}")
        return answer
