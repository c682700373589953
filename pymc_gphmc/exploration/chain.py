"""One exact chain: moves on the surrogate, corrected by the true density."""

import math
from typing import NamedTuple

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.exploration.proposer import Proposer
from pymc_gphmc.mcmc.correction import extend, sweep
from pymc_gphmc.mcmc.state import State
from pymc_gphmc.mcmc.walk import Stride
from pymc_gphmc.model.exact import Evaluation, ExactDensity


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

    def advance(self, here: Evaluation, n: int, phase: str) -> list[Draw]:
        """Make `n` draws for `n` calls, all of which can run at once. `here` has density."""
        with own_algebra():
            self._hold(here.position)
            start = self._walk.target.at(here.position[None])
            strides, index = extend(start, self._move, n, self.rng)
        proposals = self.exact(np.concatenate([s.state.position for s in strides]), phase)
        errors = [p.logp - s.state.logp[0] for p, s in zip(proposals, strides, strict=True)]
        own_error = here.logp - start.logp[0]
        states = [*proposals[:index], here, *proposals[index:]]
        visits = sweep(np.array([*errors[:index], own_error, *errors[index:]]), index, self.rng)
        return [
            Draw(states[visit], proposal, stride, error, math.exp(min(0.0, error - own_error)))
            for visit, proposal, stride, error in zip(
                visits, proposals, strides, errors, strict=True
            )
        ]

    def fresh_start(self, position: Array) -> Array:
        """`position`, with its free coordinates taken from a draw from the surrogate."""
        return np.where(self.proposer.proposal.free, self.rng.choice(self.proposer.draws), position)

    def _move(self, state: State) -> Stride:
        return self._walk.move(state, self._candidates.__next__, self.rng)

    def _hold(self, position: Array) -> None:
        held = position[~self.proposer.proposal.free].tobytes()
        if held != self._held:
            self._held, self._walk = held, self.proposer.walk(position)
            self._candidates = self.proposer.candidates(self._walk, position, self.rng)
