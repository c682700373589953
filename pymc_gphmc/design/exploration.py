"""The record of a finished exploration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc.design.rounds import POOR_ERROR, Round
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.approximation import Approximation
from pymc_gphmc.posterior.exact import Evaluations
from pymc_gphmc.simulator.runs import Runs

_POOR_ACCEPTANCE = 0.3


class Search(NamedTuple):
    """How many starts were followed, and whether the budget ended the search too soon."""

    n_starts: int  # none if walkers were tempered from the prior instead
    is_cut_short: bool  # before a second start had reached the best optimum
    is_contested: bool  # while starts were still finding new modes

    @property
    def was_tempered(self) -> bool:
        return not self.n_starts


@dataclass(frozen=True)
class Exploration:
    """Everything that was learnt, and what it cost. See `History` for what was seen on the way."""

    q: Approximation
    evaluations: Evaluations
    rounds: Sequence[Round]
    search: Search
    n_calls: int
    seconds: float
    uses_jacobian: bool
    gradient_fault: str | None = None
    randomness: str | None = None
    n_coarse_calls: int = 0

    @cached_property
    def error(self) -> float:
        """On the last batch. A fit to given runs alone has only the emulator's word for it."""
        if self.rounds or not self.search.was_tempered or self.search.is_cut_short:
            return self.rounds[-1].error if self.rounds else np.inf
        with own_algebra():
            sigma = self.thawed().density.sigma(self.q.modes[0].draws.position[-256:])
        return float(np.sqrt(np.mean(sigma**2)))

    @property
    def is_poor(self) -> bool:
        if self.noise or not self.rounds:
            return self.error > POOR_ERROR
        return self.rounds[-1].acceptance < _POOR_ACCEPTANCE

    @property
    def needs_gradients(self) -> bool:
        """Whether chains had better follow true gradients, which cross no valley and no integer."""
        is_connected = len(self.q.modes) == 1 and self.factorisation.layout.continuous.all()
        return bool(self.is_poor and self.uses_jacobian and is_connected)

    def thawed(self) -> Approximation:
        """q with the emulator's uncertainties."""
        return replace(self.q, density=self.q.density.thawed(self.evaluations.runs))

    def after(self, earlier: "Exploration") -> "Exploration":
        """With the costs and rounds of the exploration that this one went on from."""
        rounds = [replace(each, n_calls=earlier.n_calls + each.n_calls) for each in self.rounds]
        return replace(
            self,
            rounds=[*earlier.rounds, *rounds],
            n_calls=earlier.n_calls + self.n_calls,
            n_coarse_calls=earlier.n_coarse_calls + self.n_coarse_calls,
            seconds=earlier.seconds + self.seconds,
        )

    @property
    def noise(self) -> float:
        return self.q.density.noise

    @property
    def factorisation(self) -> Factorisation:
        return self.q.density.factorisation

    @own_algebra()
    def failures_near_posterior(self) -> Runs:
        """The failed runs at which the emulator's regression promises about a draw's density."""
        if not (failed := Evaluations(each for each in self.evaluations.real if each.failure)):
            return Runs()
        density = replace(self.q.density, emulator=self.q.density.emulator.unfenced())
        edge = min(np.quantile(mode.draws.logp, 0.001) for mode in self.q.modes) - 2
        return failed.runs.take(np.flatnonzero(density.value(failed.positions) > edge))

    @own_algebra()
    def n_fenced(self, failures: Runs) -> int:
        """How many of `failures` lie where the emulator has learnt to expect one."""
        emulator = self.q.density.emulator
        with_fence, without = (
            each.predict(failures.inputs).log_trust for each in (emulator, emulator.unfenced())
        )
        return int(np.sum(with_fence - without < np.log(0.5)))

    def of(self, factorisation: Factorisation) -> "Exploration":
        """The same, for another copy of the model."""
        density = replace(self.q.density, factorisation=factorisation)
        return replace(self, q=replace(self.q, density=density))

    def extended(self, evaluations: Evaluations) -> "Exploration":
        """With more runs on record, which are paid for but not yet learnt."""
        n_calls = self.n_calls + len(evaluations.runs)
        return replace(self, evaluations=self.evaluations.extended(evaluations), n_calls=n_calls)
