"""Moves that need no gradient: importance resampling, and steps of integer coordinates."""

from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.records import joined
from pymc_gphmc.mcmc.target import Target, acceptance_probability


class Weighted(NamedTuple):
    """Positions (B, D), their log density, and their log importance weight."""

    position: Array
    logp: Array
    log_weight: Array


class Proposal(NamedTuple):
    """An independence proposal, which draws the coordinates in the mask `free` from `mixture`."""

    mixture: Mixture
    free: Array

    def logpdf(self, position: Array) -> Array:
        return self.mixture.logpdf(position[:, self.free])

    def weigh(self, position: Array, logp: Array) -> Weighted:
        """Return the positions with their log densities and their log importance weights."""
        return Weighted(position, logp, logp - self.logpdf(position))

    def candidates(
        self, position: Array, n: int, target: Target, rng: np.random.Generator
    ) -> Weighted:
        """Return `n` weighted candidates for each row of `position`, as `n` groups of B rows."""
        candidates = np.tile(position, (n, 1))
        candidates[:, self.free] = self.mixture.sample(len(candidates), rng)
        is_inside = np.isfinite(candidates).all(axis=1)  # A component in a box can miss the box.
        logp, log_weight = np.full((2, len(candidates)), -np.inf)
        if len(inside := candidates[is_inside]):
            _, logp[is_inside], log_weight[is_inside] = self.weigh(inside, target.logp(inside))
        return Weighted(candidates, logp, log_weight)

    def resample(
        self, position: Array, logp: Array, n: int, target: Target, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return, for each walker, a choice by weight among its own position and `n` candidates.

        This is iterated importance resampling (Andrieu, Doucet and Holenstein 2010). It is a Gibbs
        step, and so is reversible, and it crosses between modes as easily as it moves within one.
        Like the start, the choice is given as positions and their log densities.
        """
        options = joined([self.weigh(position, logp), self.candidates(position, n, target, rng)])
        log_weights = options.log_weight.reshape(1 + n, -1)
        choice = np.argmax(log_weights + rng.gumbel(size=log_weights.shape), axis=0)
        rows = choice * len(choice) + np.arange(len(choice))
        return options.position[rows], options.logp[rows]


def dequantised(position: Array, integers: Array, rng: np.random.Generator) -> Array:
    """Return `position` with the coordinates in the mask `integers` redrawn in their unit cells."""
    position = position.copy()
    cells = np.rint(position[:, integers])
    position[:, integers] = cells + rng.uniform(-0.5, 0.5, cells.shape)
    return position


def integer_step(
    position: Array, logp: Array, target: Target, column: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the positions and log densities after a Metropolis step of one integer coordinate.

    The proposed jump is usually by one, and sometimes much further.
    """
    proposal = position.copy()
    distance = np.minimum(rng.zipf(2.0, len(logp)), 1000)
    proposal[:, column] += rng.choice([-1, 1], len(logp)) * distance
    proposed = target.logp(proposal)
    accepted = rng.random(len(logp)) < acceptance_probability(proposed - logp)
    return np.where(accepted[:, None], proposal, position), np.where(accepted, proposed, logp)
