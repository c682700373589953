"""Answer a design with the batches that an earlier run planned, and then with its own."""

import math
from dataclasses import dataclass

import numpy as np

from pymc_gphmc.design.history import History
from pymc_gphmc.posterior.exact import Batch, Evaluation, Evaluations, ExactDensity
from pymc_gphmc.simulator.evaluator import Plan


@dataclass
class Retracing:
    """A place in the sequence of plans of the exploration called `key`.

    On another processor a design asks for other positions, as its walkers amplify rounding.
    It can be given the planned ones, since it takes its positions from the answers.
    """

    exact: ExactDensity
    key: str
    number: int = 0

    @property
    def width(self) -> int:
        """How many calls at once the next batch should be made for."""
        plan = self.exact.evaluator.plan(f"{self.key} {self.number}")
        return plan["width"] if plan else self.exact.evaluator.width

    def answer(self, asked: Batch, history: History) -> Evaluations | None:
        """As many evaluations as were `asked` for, or None if the search has left the plans.

        A round of learning may differ in size from its plan. It is then filled up from the next,
        or its surplus goes straight into `history`.
        """
        if asked.is_coarse:  # Those calls are cheap, and are made again.
            return self.exact(asked)
        answers, size = list[Evaluation](), len(asked.positions)
        while len(answers) < size:
            rest = asked._replace(positions=asked.positions[len(answers) :])
            if (more := self._next(rest, history)) is None:
                return None
            answers += more
        if surplus := Evaluations(answers[size:]):
            history.add(surplus)
            history.n_calls += len(surplus.runs)
        return Evaluations(answers[:size])

    def _next(self, batch: Batch, history: History) -> Evaluations | None:
        evaluator = self.exact.evaluator
        while plan := evaluator.plan(f"{self.key} {self.number}"):
            if _stands_for(plan, batch, history):
                batch = batch._replace(positions=np.array(plan["positions"]))
                break
            if "search" in (plan["phase"], batch.phase):
                return None
            self.key += " instead"  # Learning has ended sooner, or later: the plans branch.
        plan = batch._asdict() | {"width": history.width, "best": history.best}
        noting = self.exact.noting(f"{self.key} {self.number}", plan)
        self.number += 1
        return noting(batch)


def _stands_for(plan: Plan, batch: Batch, history: History) -> bool:
    if any(plan[option] != getattr(batch, option) for option in ("phase", "jacobian", "repeat")):
        return False
    if batch.repeat:  # Another point's answer would look like randomness.
        return np.array_equal(plan["positions"], batch.positions)
    if batch.phase == "explore":
        return True
    is_same_density = math.isclose(plan["best"], history.best, rel_tol=1e-5, abs_tol=1e-3)
    return is_same_density and len(plan["positions"]) == len(batch.positions)
