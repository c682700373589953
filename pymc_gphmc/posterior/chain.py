"""One exact chain: moves on the surrogate, corrected by the true density."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.correction import extend, sweep
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.kernel import Kernel, Prefetched, Transition
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.resampling import Proposal
from pymc_gphmc.mcmc.target import zero_if_undefined
from pymc_gphmc.posterior.approximation import Approximation
from pymc_gphmc.posterior.exact import Batch, Evaluation, ExactDensity

_DEFENSIVE_SHARE = 0.03
_N_TUNING_DRAWS = 512
_MAX_PREFETCHED = 256


class Draw(NamedTuple):
    """The chain's next state, and the proposal that was paid for on the way."""

    here: Evaluation
    proposal: Evaluation
    transition: Transition
    surrogate_error: float  # log p - log q at the proposal
    acceptance_rate: float


@dataclass(frozen=True)
class Proposer:
    """The frozen kernel that all chains share, over some coordinates and given the others.

    Its density is q plus a little of the heavy-tailed proposal: a defensive mixture (Hesterberg
    1995). So a chain can reach and leave any place that the surrogate has got wrong.
    """

    kernel: Kernel  # on q alone
    anchors: Array  # fixed draws from the proposal, which scale it to q
    draws: Array  # from q

    @classmethod
    @own_algebra()
    def tuned(cls, q: Approximation, free: Array) -> "Proposer":
        rng, continuous = np.random.default_rng(0), q.modes[0].continuous
        mixture = Mixture.of([mode.mixture for mode in q.modes], q.shares + 0.01)
        proposal = Proposal(mixture.marginal(free[continuous]), free)
        dynamics = [_holding_others(mode.dynamics, free) for mode in q.modes]
        draws = q.pooled_draws(_N_TUNING_DRAWS, rng)
        anchors = proposal.mixture.sample(256 if free.all() else 16, rng)
        untuned = cls(Kernel(q.density.target, proposal, q.regions, dynamics), anchors, draws)
        kernel = untuned.given(draws[0]).tuned(draws, rng)
        return cls(replace(kernel, target=q.density.target), anchors, draws)

    @property
    def free(self) -> Array:
        return self.kernel.proposal.free

    def given(self, position: Array) -> Kernel:
        """The kernel that holds the other coordinates where they are in `position`."""
        target, proposal = self.kernel.target, self.kernel.proposal
        positions = np.tile(position, (len(self.anchors), 1))
        positions[:, self.free] = self.anchors
        log_weights = proposal.weigh(positions, target.logp(positions)).log_weight
        log_mass = max(np.logaddexp.reduce(log_weights) - np.log(len(positions)), -1e10)

        def defended(positions: Array, logp: Array) -> Array:
            floor = log_mass + np.log(_DEFENSIVE_SHARE) + proposal.logpdf(positions)
            return np.logaddexp(zero_if_undefined(logp), floor)

        return replace(self.kernel, target=target._replace(reshape=defended))


class Chain:
    """Exact transitions of the coordinates that `proposer` frees; the others stay as given."""

    def __init__(self, proposer: Proposer, exact: ExactDensity, rng: np.random.Generator) -> None:
        self.proposer, self.exact, self.rng = proposer, exact, rng
        self._held: bytes | None = None
        self._known: dict[bytes, Transition] = {}  # the last states, any of which may come back

    def advance(self, here: Evaluation, n: int, phase: str) -> list[Draw]:
        """Make `n` draws for `n` calls, all of which can run at once. `here` has density."""
        with own_algebra():
            self._hold(here.position)
            start = self._known.get(here.position.tobytes())
            start = start or self._kernel.stay(here.position[None])[0]
            moves, index = extend(start, self._move, n, self.rng)
        proposals = self.exact(Batch(np.array([move.position for move in moves]), phase))
        self._known = {move.position.tobytes(): move for move in (start, *moves)}
        errors = [p.logp - move.logp for p, move in zip(proposals, moves, strict=True)]
        own_error = here.logp - start.logp
        states = [*proposals[:index], here, *proposals[index:]]
        visits = sweep(np.array([*errors[:index], own_error, *errors[index:]]), index, self.rng)
        rates = [math.exp(min(0.0, error - own_error)) for error in errors]
        return list(map(Draw, [states[visit] for visit in visits], proposals, moves, errors, rates))

    def fresh_start(self, position: Array) -> Array:
        """`position`, with its free coordinates taken from a draw from the surrogate."""
        return np.where(self.proposer.free, self.rng.choice(self.proposer.draws), position)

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


def _holding_others(dynamics: Dynamics, free: Array) -> Dynamics:
    """The dynamics with the conditional covariance of the `free` coordinates as its metric."""
    held = dynamics.factor[~free]
    n_constraints = int(held.any(axis=1).sum())
    if not n_constraints:
        return dynamics
    axes = np.linalg.qr(held[held.any(axis=1)].T, mode="complete")[0]
    return dynamics._replace(factor=free[:, None] * dynamics.factor @ axes[:, n_constraints:])
