"""Moves that need no gradient: long jumps, and steps of integer coordinates."""

from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.state import State, Target, acceptance_probability


class Weighted(NamedTuple):
    """States with their importance weights, log(target / proposal)."""

    state: State
    log_weight: Array


class Proposal(NamedTuple):
    """Independent draws from `mixture` for the coordinates in the mask `free`."""

    mixture: Mixture
    free: Array

    def weigh(self, state: State) -> Weighted:
        return Weighted(state, state.logp - self.mixture.logpdf(state.position[:, self.free]))

    def candidates(
        self, position: Array, n: int, target: Target, rng: np.random.Generator
    ) -> Weighted:
        """`n` candidates for each row of `position`, row after row."""
        candidates = np.repeat(position, n, axis=0)
        candidates[:, self.free] = self.mixture.sample(len(candidates), rng)
        return self.weigh(target.at(candidates))


def jump(current: Weighted, candidates: Weighted, rng: np.random.Generator) -> State:
    """Choose by weight among each walker's state and its candidates.

    This is iterated importance resampling (Andrieu, Doucet and Holenstein 2010): a Gibbs step,
    and so reversible, that crosses between modes as easily as it moves within one.
    """
    n_walkers = len(current.log_weight)
    log_weights = np.column_stack(
        [current.log_weight, candidates.log_weight.reshape(n_walkers, -1)]
    )
    choice = np.argmax(log_weights + rng.gumbel(size=log_weights.shape), axis=1)
    rows = np.arange(n_walkers) * (log_weights.shape[1] - 1) + choice - 1
    return candidates.state.rows(rows).where(choice > 0, current.state)


def integer_step(state: State, target: Target, column: int, rng: np.random.Generator) -> State:
    """A Metropolis step of one integer coordinate, mostly by one and sometimes much further."""
    n_walkers = len(state.logp)
    position = state.position.copy()
    distance = np.minimum(rng.zipf(2.0, n_walkers), 1000)
    position[:, column] += rng.choice([-1, 1], n_walkers) * distance
    proposal = target.at(position)
    accepted = rng.random(n_walkers) < acceptance_probability(proposal.logp - state.logp)
    return proposal.where(accepted, state)
