"""The walkers that one chain swaps with, each in its turn."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.kernel import Moves
from pymc_gphmc.sampling.proposer import Proposer


class Walkers:
    """One chain's walkers, which take turns to offer it a swap.

    The walkers all move together once each has had its turn, so all their calls are known in
    advance. A move is computed only when it is asked for, since a store may have it already.

    Parameters
    ----------
    proposer : Proposer
    n_parallel : int
        How many calls run at once.
    stream : callable
        Gives the random numbers for a move, from the count of turns before it.
    """

    def __init__(
        self, proposer: Proposer, n_parallel: int, stream: Callable[[int], np.random.Generator]
    ) -> None:
        self.n_turns = 0
        self._n_parallel = n_parallel
        self._stream = stream
        self._kernel = proposer.kernel
        n = n_parallel * math.ceil(proposer.q.modes[0].n_walkers / n_parallel)
        if not proposer.q.mixes:
            # With few walkers, their autocorrelation shows at a lag short enough for ArviZ to see.
            self._kernel = replace(proposer.kernel, n_sweeps=min(4, self._kernel.n_sweeps))
            n = n_parallel
        self._starts = proposer.q.walkers(n, stream(0))
        self._ends = self._starts.copy()
        self._moves: Moves | None = None

    @sampler_arithmetic()
    def next_batch(self) -> list[Moves]:
        """Return the moves of the next walkers in turn, as many as can be called at once."""
        first = self.n_turns % len(self._starts)
        if self._moves is None:
            self._moves = self._kernel.move(self._starts, self._stream(1 + self.n_turns - first))
        return [
            *map(self._moves.rows, range(first, min(first + self._n_parallel, len(self._starts))))
        ]

    def end_turn(self, position: Array) -> None:
        """Leave the current walker at `position`, which is the chain's old one after a swap."""
        self._ends[self.n_turns % len(self._starts)] = position
        self.n_turns += 1
        if self.n_turns % len(self._starts) == 0:
            self._starts = self._ends.copy()
            self._moves = None
