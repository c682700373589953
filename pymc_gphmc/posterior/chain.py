"""One exact chain: moves on the surrogate, corrected by the true density."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.correction import extend, sweep
from pymc_gphmc.mcmc.kernel import Prefetched, Transition
from pymc_gphmc.mcmc.resampling import dequantised
from pymc_gphmc.posterior.exact import Batch, Evaluation, ExactDensity
from pymc_gphmc.posterior.proposer import Proposer

_MAX_PREFETCHED = 256


class Draw(NamedTuple):
    """The chain's next state, and the proposal that was paid for on the way."""

    here: Evaluation
    proposal: Evaluation
    transition: Transition
    surrogate_error: float  # log p - log q at the proposal
    acceptance_rate: float


class Chain:
    """Exact transitions of the coordinates that `proposer` frees; the others stay as given."""

    def __init__(self, proposer: Proposer, exact: ExactDensity, rng: np.random.Generator) -> None:
        self.proposer, self.exact, self.rng = proposer, exact, rng
        self._held: bytes | None = None
        self._known: dict[bytes, Transition] = {}  # the last states, any of which may come back

    def advance(self, here: Evaluation, n: int, phase: str) -> list[Draw]:
        """Make `n` draws for `n` calls, all of which can run at once."""
        with own_algebra():
            self._hold(here.position)
            start = self._known.get(here.position.tobytes()) or self._stay(here.position)
            moves, index = extend(start, self._move, n, self.rng)
        proposals = self.exact(Batch(np.array([move.position for move in moves]), phase))
        pairs = zip((here, *proposals), (start, *moves), strict=True)
        self._known = {state.position.tobytes(): move for state, move in pairs}
        errors = [p.logp - move.logp for p, move in zip(proposals, moves, strict=True)]
        own_error = here.logp - start.logp
        states = [*proposals[:index], here, *proposals[index:]]
        visits = sweep(np.array([*errors[:index], own_error, *errors[index:]]), index, self.rng)
        rates = [math.exp(min(0.0, error - own_error)) * (error > -math.inf) for error in errors]
        return list(map(Draw, [states[visit] for visit in visits], proposals, moves, errors, rates))

    def fresh_start(self, position: Array) -> Array:
        """`position`, with its free coordinates taken from a draw from the surrogate."""
        return np.where(self.proposer.free, self.rng.choice(self.proposer.draws), position)

    def _stay(self, position: Array) -> Transition:
        integers = self.proposer.kernel.proposal.free & ~self.exact.factorisation.layout.continuous
        return self._kernel.stay(dequantised(position[None], integers, self.rng))[0]

    def _move(self, start: Transition) -> Transition:
        return self._kernel.move([start], [next(self._ahead)], self.rng)[0]

    def _hold(self, position: Array) -> None:
        """Change kernels if another step method has moved the coordinates that are not free."""
        if (held := position[~self.proposer.free].tobytes()) != self._held:
            self._held, self._kernel, self._known = held, self.proposer.given(position), {}
            self._ahead = self._prefetched(position)

    def _prefetched(self, position: Array) -> Iterator[Prefetched]:
        size = _MAX_PREFETCHED if self.proposer.free.all() else 1
        while True:
            yield from self._kernel.prefetch(np.tile(position, (size, 1)), self.rng)
