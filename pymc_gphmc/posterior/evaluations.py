"""Runs as one model sees them: each with a position and its true log density."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.run import Run, Runs


class Evaluation(NamedTuple):
    """A position, its true log density, and the run behind it (None where the prior is zero)."""

    position: Array
    logp: float
    run: Run | None

    @property
    def inputs(self) -> Array:
        assert self.run is not None
        return self.run.inputs

    @property
    def outputs(self) -> Array:
        assert self.run is not None
        assert self.run.outputs is not None
        return self.run.outputs

    @property
    def jacobian(self) -> Array | None:
        return self.run.finite_jacobian if self.run else None

    @property
    def failure(self) -> str | None:
        return self.run.failure if self.run else None


class Evaluations(tuple[Evaluation, ...]):
    """A tuple of evaluations, whose fields can be read as arrays."""

    @property
    def positions(self) -> Array:
        return np.array([each.position for each in self])

    @property
    def logp(self) -> Array:
        return np.array([each.logp for each in self])

    @property
    def runs(self) -> Runs:
        return Runs(each.run for each in self if each.run)

    @property
    def good(self) -> "Evaluations":
        """Return the evaluations whose density is not zero."""
        return Evaluations(each for each in self if each.logp > -np.inf)

    @property
    def real(self) -> "Evaluations":
        """Return the evaluations that have a run, other than a run of the coarse model."""
        return Evaluations(each for each in self if each.run and each.run.is_real)

    def extended(self, more: Iterable[Evaluation]) -> "Evaluations":
        """Return these evaluations, followed by those of `more` that have a run."""
        return Evaluations([*self, *(each for each in more if each.run)])

    def updated(self, more: Iterable[Evaluation]) -> "Evaluations":
        """Return these evaluations with `more`, each of which replaces one at the same inputs.

        A run in the phase "check" is a deliberate repeat, so it is appended instead. Evaluations
        with no run are left out.
        """
        evaluations = list(self)
        rows = {each.inputs.tobytes(): row for row, each in [*enumerate(self)][::-1]}
        for each in more:
            if each.run and each.run.phase != "check" and each.inputs.tobytes() in rows:
                evaluations[rows[each.inputs.tobytes()]] = each
            elif each.run:
                evaluations.append(each)
        return Evaluations(evaluations)
