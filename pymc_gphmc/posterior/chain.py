"""One exact chain: moves on the surrogate, corrected by the true density."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.correction import extend, sweep
from pymc_gphmc.mcmc.kernel import Prefetched, Transition
from pymc_gphmc.mcmc.resampling import dequantised
from pymc_gphmc.model.digests import digest
from pymc_gphmc.posterior.exact import Batch, Evaluation, Evaluations, ExactDensity, nudged
from pymc_gphmc.posterior.proposer import Proposer
from pymc_gphmc.posterior.tolerance import EstimatedDensity
from pymc_gphmc.simulator.evaluator import Plan

_MAX_PREFETCHED = 256


class Draw(NamedTuple):
    """The chain's next state, and the proposal that was paid for on the way."""

    here: Evaluation
    proposal: Evaluation
    transition: Transition
    surrogate_error: float  # log p - log q at the proposal
    acceptance_rate: float


class Use(IntEnum):
    """What a stream of random numbers is for."""

    START, PREFETCH, MOVES, SWEEP = range(4)


class Chain:
    """Exact transitions of the coordinates that `proposer` frees; the others stay as given.

    A block of draws takes its random numbers from streams named by the seed and the count of
    moves before it. So blocks can be read from a store, and the next is still what it would
    have been.

    Parameters
    ----------
    name : str, optional
        Identifies the proposer. With it, a store keeps each block's plan before its calls.
    """

    n_burn_in = 4  # moves, from a draw of the surrogate

    def __init__(
        self,
        proposer: Proposer,
        exact: ExactDensity | EstimatedDensity,
        rng: np.random.Generator,
        name: str | None = None,
    ) -> None:
        self.proposer, self.exact, self.n_moves = proposer, exact, 0
        self._seed, self._name, self._n_starts = rng.integers(2**63, size=2).tolist(), name, 0
        self._held: bytes | None = None
        self._known: dict[bytes, Transition] = {}  # the last states, any of which may come back
        self._is_replaying = False

    def start(self, position: Array, phase: str, *, is_fresh: bool) -> Evaluation:
        """Evaluate `position` or, if `is_fresh`, take its free coordinates from the surrogate."""
        self._n_starts += 1
        key = self._key("start", self._n_starts, is_fresh or [f"{x:.9g}" for x in position])
        if plan := self._planned(key):
            position = np.array(plan["position"])
        elif is_fresh:
            rng = self._stream(Use.START, self._n_starts)
            draw = nudged(rng.choice(self.proposer.draws), rng)  # No two chains share a start.
            position = np.where(self.proposer.free, draw, position)
        return self._evaluate(key, {"position": position}, Batch(position[None], phase))[0]

    def advance(self, here: Evaluation, n: int, phase: str) -> list[Draw]:
        """Make a block of `n` draws, or as many as were planned, whose calls can run at once."""
        key, rng = self._key(self.n_moves, digest(here.position)), self._stream(Use.SWEEP)
        with own_algebra():
            self._hold(here.position)
            stored = self._planned(key)
            start, moves, index = _block(stored) if stored else self._propose(here.position, n)
        self.n_moves, self._is_replaying = self.n_moves + len(moves), stored is not None
        batch = Batch(np.array([move.position for move in moves]), phase)
        plan = {"states": [start, *moves], "index": index}
        proposals = self._evaluate(key, plan, batch)
        pairs = zip((here, *proposals), (start, *moves), strict=True)
        self._known = {state.position.tobytes(): move for state, move in pairs}
        errors = [p.logp - move.logp for p, move in zip(proposals, moves, strict=True)]
        own_error = here.logp - start.logp
        states = [*proposals[:index], here, *proposals[index:]]
        visits = sweep(np.array([*errors[:index], own_error, *errors[index:]]), index, rng)
        rates = [math.exp(min(0.0, error - own_error)) * (error > -math.inf) for error in errors]
        return list(map(Draw, [states[visit] for visit in visits], proposals, moves, errors, rates))

    def _propose(self, position: Array, n: int) -> tuple[Transition, list[Transition], int]:
        """The present state, `n` new ones, and where among them the present one belongs."""
        rng, numbers = self._stream(Use.MOVES), iter(range(self.n_moves, self.n_moves + n))

        def move(start: Transition) -> Transition:
            return self._kernel.move([start], [self._prefetched(next(numbers), position)], rng)[0]

        if (start := self._known.get(position.tobytes())) is None:
            continuous = self.exact.factorisation.layout.continuous
            integers = self.proposer.kernel.proposal.free & ~continuous
            [start] = self._kernel.stay(dequantised(position[None], integers, rng))
        elif self._is_replaying:  # A block is exact only if one q weighs all of its states.
            [start] = self._kernel.stay(start.position[None])
        return start, *extend(start, move, n, rng)

    def _hold(self, position: Array) -> None:
        """Change kernels if another step method has moved the coordinates that are not free."""
        if (held := position[~self.proposer.free].tobytes()) != self._held:
            self._held, self._kernel, self._known = held, self.proposer.given(position), {}
            self._ahead: dict[int, list[Prefetched]] = {}

    def _prefetched(self, number: int, position: Array) -> Prefetched:
        size = (
            max(32, min(_MAX_PREFETCHED, 2**13 // len(position))) if self.proposer.free.all() else 1
        )
        load, row = divmod(number, size)
        if load not in self._ahead:
            # Not even its rounding may depend on where the chain was when a run resumed.
            held = np.where(self.proposer.free, self.proposer.draws[0], position)
            rng = self._stream(Use.PREFETCH, load)
            self._ahead = {load: self._kernel.prefetch(np.tile(held, (size, 1)), rng)}
        return self._ahead[load][row]

    def _stream(self, use: Use, number: int | None = None) -> np.random.Generator:
        place = int(use), self.n_moves if number is None else number
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=place))

    def _key(self, *place: Any) -> str | None:
        return self._name and repr((self._name, Transition._fields, self._seed, place))

    def _planned(self, key: str | None) -> Plan | None:
        return self.exact.evaluator.plan(key) if key else None

    def _evaluate(self, key: str | None, plan: Plan, batch: Batch) -> Evaluations:
        if key is None:
            return self.exact(batch)
        return self.exact.noting(key, plan)(batch)


def _block(plan: Plan) -> tuple[Transition, list[Transition], int]:
    start, *moves = (
        Transition._make(np.array(field) if isinstance(field, list) else field for field in state)
        for state in plan["states"]
    )
    return start, moves, plan["index"]
