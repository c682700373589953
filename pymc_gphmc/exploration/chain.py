"""One exact chain: moves on the surrogate, corrected by the true density."""

import math
from typing import NamedTuple

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.exploration.proposer import Proposer
from pymc_gphmc.mcmc.correction import extend, sweep
from pymc_gphmc.mcmc.walk import Stride
from pymc_gphmc.posterior.exact import Evaluation, ExactDensity

_AHEAD = 32


class Draw(NamedTuple):
    """The chain's next state, and the proposal that was paid for on the way."""

    here: Evaluation
    proposal: Evaluation
    stride: Stride
    surrogate_error: float  # log p - log q at the proposal
    acceptance_rate: float


class Chain:
    """Exact transitions of the coordinates that `proposer` frees; the others stay as given."""

    def __init__(self, proposer: Proposer, exact: ExactDensity, rng: np.random.Generator) -> None:
        self.proposer, self.exact, self.rng = proposer, exact, rng
        self._held: bytes | None = None
        self._standing: dict[bytes, Stride] = {}  # the last states, any of which may come back

    def advance(self, here: Evaluation, n: int, phase: str) -> list[Draw]:
        """Make `n` draws for `n` calls, all of which can run at once. `here` has density."""
        with own_algebra():
            self._hold(here.position)
            start = self._standing.get(here.position.tobytes()) or self._walk.stand(here.position)
            strides, index = extend(start, self._move, n, self.rng)
        proposals = self.exact(np.array([stride.position for stride in strides]), phase)
        self._standing = {stride.position.tobytes(): stride for stride in (start, *strides)}
        errors = [p.logp - stride.logp for p, stride in zip(proposals, strides, strict=True)]
        own_error = here.logp - start.logp
        states = [*proposals[:index], here, *proposals[index:]]
        visits = sweep(np.array([*errors[:index], own_error, *errors[index:]]), index, self.rng)
        rates = [math.exp(min(0.0, error - own_error)) for error in errors]
        return list(
            map(Draw, [states[visit] for visit in visits], proposals, strides, errors, rates)
        )

    def fresh_start(self, position: Array) -> Array:
        """`position`, with its free coordinates taken from a draw from the surrogate."""
        return np.where(self.proposer.proposal.free, self.rng.choice(self.proposer.draws), position)

    def _move(self, start: Stride) -> Stride:
        return self._walk.move(start, next(self._departures), self.rng)

    def _hold(self, position: Array) -> None:
        """Start a new walk if another step method has moved the coordinates that are not free."""
        free = self.proposer.proposal.free
        if (held := position[~free].tobytes()) != self._held:
            self._held, self._walk, self._standing = held, self.proposer.walk(position), {}
            self._departures = self._walk.departures(
                position, _AHEAD if free.all() else 1, self.rng
            )
