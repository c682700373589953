"""The account of one exploration: every evaluation so far, and the calls still allowed."""

import math
from collections.abc import Generator, Iterable, Sequence
from typing import TypeVar

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.local_model import input_slopes
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.mcmc.target import State, zero_if_undefined
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.density import AnyEmulator, SurrogateDensity
from pymc_gphmc.posterior.exact import Batch, Evaluation, Evaluations, nudged
from pymc_gphmc.simulator.runs import GIVEN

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

    def __init__(
        self,
        factorisation: Factorisation,
        max_calls: float | None,
        width: int,
        *,
        is_coarse: bool = False,
    ) -> None:
        self.factorisation, self.width, self.is_coarse = factorisation, width, is_coarse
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

    @property
    def n_outputs(self) -> int:
        """Known once a call has worked."""
        return next(each.outputs.size for each in self.evaluations if each.logp > -np.inf)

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
        self.best = max([self.best, *(e.logp for e in evaluations if e.run and e.run.is_exact)])

    def fit(
        self, draws: Sequence[State], last: AnyEmulator | None, error: float, beta: float = 1.0
    ) -> SurrogateDensity:
        """See `SurrogateDensity.fit`."""
        return SurrogateDensity.fit(
            self.factorisation,
            self._beside(draws[0].position),
            draws,
            last,
            error,
            self.uses_jacobian,
            beta,
            self.blocks,
        )

    def drop_jacobian(self, fault: str) -> None:
        self.uses_jacobian, self.gradient_fault = False, fault

    def _beside(self, draws: Array) -> Evaluations:
        """A given run says nothing of parameters that the simulator does not read, such as a noise
        level. It takes those of `draws`, so that its density shows how well its outputs fit.
        """
        factorisation, evaluations = self.factorisation, list(self.evaluations)
        rows = [
            i for i, e in enumerate(evaluations) if e.run and e.run.phase == GIVEN and not e.failure
        ]
        if not rows:
            return self.evaluations
        given, size = Evaluations(evaluations[i] for i in rows), factorisation.layout.size
        is_read = input_slopes(factorisation, draws[-1], np.eye(size)).any(axis=0)
        is_kept = is_read | ~factorisation.layout.continuous
        positions = np.where(is_kept, given.positions, np.median(draws, axis=0))
        logp = (
            factorisation.before(positions)[1]
            + factorisation.after(positions, given.runs.outputs)[0]
        )
        for row, position, value in zip(rows, positions, zero_if_undefined(logp), strict=True):
            evaluations[row] = evaluations[row]._replace(position=position, logp=value)
        return Evaluations(evaluations)

    def _ask(self, batch: Batch) -> Asking[Evaluations]:
        affordable = batch.positions[: int(min(len(batch.positions), self.remaining))]
        if not len(affordable):
            return Evaluations()
        answers = yield batch._replace(positions=affordable, is_coarse=self.is_coarse)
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
