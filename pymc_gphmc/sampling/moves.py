"""The swap and Rasmussen's move, in two halves: before the real run, and after it.

A chain of `pm.sample` makes the run between the halves. A campaign keeps the first half in its
store until the run is told.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.kernel import Moves
from pymc_gphmc.mcmc.rasmussen import Offers, depart, final_kinetic
from pymc_gphmc.mcmc.records import ungrouped
from pymc_gphmc.mcmc.swap import NEGLIGIBLE, swap_rate
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.sampling.proposer import Proposer


class Draw(NamedTuple):
    """The chain's next state, `here`, and the proposal that was evaluated on the way to it."""

    here: Evaluation
    proposal: Evaluation
    move: Moves  # one row
    surrogate_error: float  # log p - log q at the proposal
    acceptance_rate: float

    @classmethod
    def tested(
        cls, here: Evaluation, proposal: Evaluation, move: Moves, offset: float, uniform: float
    ) -> "Draw":
        """Return the draw from the Metropolis test that ends every move.

        Its log ratio is log p(proposal) - log p(here) + `offset`. For a swap, the offset is
        log q(here) - log q(proposal).
        """
        rate = float(swap_rate(here.logp, proposal.logp + offset))
        error = proposal.logp - float(move.logp)
        if uniform < rate:
            return cls(proposal, proposal, move, error, rate)
        # A divergence in a place that the surrogate has invented says nothing of the posterior.
        move = move._replace(diverging=move.diverging & (error > NEGLIGIBLE))
        return cls(here, proposal, move, error, rate)

    def stats(self, n_inputs: int) -> dict[str, Any]:
        """Return this draw's entries in a trace's `sample_stats`."""
        proposal = self.proposal
        return {
            "lp": self.here.logp,
            "acceptance_rate": self.acceptance_rate,
            "step_size": self.move.step_size,
            "n_steps": self.move.n_steps,
            "energy": self.move.kinetic - self.here.logp,
            "diverging": self.move.diverging,
            "surrogate_error": self.surrogate_error,
            "failed_inputs": proposal.inputs if proposal.failure else np.full(n_inputs, np.nan),
        }


@dataclass(frozen=True)
class RasmussenMove:
    """Rasmussen's move on the `proposer`'s surrogate, of the coordinates in the mask `free`."""

    proposer: Proposer
    free: Array

    @cached_property
    def dynamics(self) -> list[Dynamics]:
        """Return the walkers' dynamics in each region, for the free coordinates."""
        return [each.holding(~self.free) for each in self.proposer.kernel.dynamics]

    @sampler_arithmetic()
    def offers(self, starts: Evaluations, reach: float, rng: np.random.Generator) -> Offers:
        """Return a proposal from each of the `starts`, in the region of that start.

        Its trajectory is up to `reach` times as long as a walker's. Half of them follow q, which is
        accepted most often, and half the walkers' wider density, which reaches the tails sooner.
        Integers that the simulator does not read take steps on q before it and after it.
        """
        kernel = self.proposer.kernel
        targets = self.proposer.q.density.target, kernel.target
        correction = self.proposer.q.density.correction(starts)
        positions, offset = self._unread_jump(starts.positions, rng)
        groups = 2 * kernel.region_of(positions) + rng.integers(2, size=len(positions))
        parts = []
        for group in np.unique(groups):
            rows = groups == group
            region, is_wide = divmod(group, 2)
            target = targets[is_wide].confined(kernel.region_of, region)
            dynamics = self.dynamics[region]
            length = reach * dynamics.step_size * dynamics.n_steps
            parts.append(depart(positions[rows], correction[rows], target, dynamics, length, rng))
        offers = ungrouped(parts, groups)
        positions, last_offset = self._unread_jump(offers.position, rng)
        return offers._replace(position=positions, offset=offers.offset + offset + last_offset)

    @sampler_arithmetic()
    def jumps(self, starts: Evaluations, rng: np.random.Generator) -> Offers:
        """Return a swap for each of the `starts`, with a walker that has jumped from that start.

        A jump is reversible, so this swap is exact whether or not walkers can sample q.
        """
        positions, offset = self.proposer.kernel.jump(starts.positions, rng)
        has_moved = np.any(positions != starts.positions, axis=1)
        return self.at(positions)._replace(offset=np.where(has_moved, offset, -np.inf))

    def at(self, positions: Array) -> Offers:
        """Return offers at these `positions` that come from no trajectory."""
        zeros = np.zeros(len(positions))
        momentum = np.zeros((len(positions), self.dynamics[0].factor.shape[1]))
        return Offers(positions, zeros, momentum, zeros, zeros, zeros.astype(int))

    def _unread_jump(self, positions: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the `jump` of the free integers that the simulator does not read, if any."""
        if not len(unread := np.flatnonzero(self.free & ~self.proposer.q.modes[0].joint)):
            return positions, np.zeros(len(positions))
        return replace(self.proposer.kernel, proposal=None, integers=unread).jump(positions, rng)

    @sampler_arithmetic()
    def ends(self, offers: Offers, proposals: Evaluations) -> Moves:
        """Return the ends of the trajectories, given the real runs there.

        The offset of each Metropolis test is that of its offer, less the kinetic energy at its end.
        """
        kernel = self.proposer.kernel
        correction = self.proposer.q.density.correction(proposals)
        regions = kernel.region_of(offers.position)
        kinetic = np.empty(len(regions))
        for region in np.unique(regions):
            rows = regions == region
            kinetic[rows] = final_kinetic(
                offers.rows(rows), correction[rows], self.dynamics[region]
            )
        return offers.ended(kernel.target.logp(offers.position), kinetic)
