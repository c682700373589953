"""Draws of a non-centred hierarchy's hyperparameters, as if it were centred (Yu and Meng 2011).

Where data pin down each subject's inputs, a hyperparameter can change only if all the subjects'
deviates make up for it. That is a thin, bent ridge, and trajectories creep along it. Holding the
inputs still follows the ridge exactly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.resampling import Proposal, choose
from pymc_gphmc.mcmc.target import Target, zero_if_undefined

_N_CANDIDATES = 12
_MAX_ITERATIONS = 12
_CLOSE = 1e-8


class Inputs(NamedTuple):
    """A map from positions (B, D) to inputs (B, d), and its vector-Jacobian product."""

    value: Callable[[Array], Array]
    pullback: Callable[[Array, Array], Array]


class Level(NamedTuple):
    """Some inputs, and for each a deviate: a coordinate that moves it and no other of these."""

    inputs: Array
    deviates: Array


@dataclass(frozen=True)
class Interweaving:
    """Importance resampling of the hyperparameters, with the deviates solved to keep the inputs.

    No deviate moves the inputs of an earlier level, so the Jacobian is triangular. Correlated
    effects have several levels, and independent ones have one.
    """

    inputs: Inputs
    levels: Sequence[Level]
    proposal: Proposal  # of the hyperparameters
    origin: Array  # where every solution starts, so that none depends on the walker's deviates

    @classmethod
    def find(
        cls, inputs: Inputs, mixture: Mixture, origin: Array, movable: Array
    ) -> "Interweaving | None":
        """Among the coordinates in the mask `movable`, which `mixture` covers."""
        d = inputs.value(origin[None]).shape[1]
        moves = (inputs.pullback(np.tile(origin, (d, 1)), np.eye(d)) != 0) & movable
        is_hyper = moves.sum(axis=0) >= np.sqrt(d)
        levels, left = list[Level](), moves & ~is_hyper
        while (columns := np.flatnonzero(left.sum(axis=0) == 1)).size:
            rows, first = np.unique(left[:, columns].argmax(axis=0), return_index=True)
            levels.insert(0, Level(rows, columns[first]))
            left[rows] = False
        if not (levels and is_hyper.any()):
            return None
        return cls(inputs, levels, Proposal(mixture.marginal(is_hyper[movable]), is_hyper), origin)

    def step(self, positions: Array, target: Target, rng: np.random.Generator) -> Array:
        """A Gibbs step, and so reversible. Walkers whose own deviates are not recovered stay."""
        n, copies = len(positions), (1 + _N_CANDIDATES, 1)
        options, wanted = np.tile(positions, copies), np.tile(self.inputs.value(positions), copies)
        options[n:, self.proposal.free] = self.proposal.mixture.sample(n * _N_CANDIDATES, rng)
        options, log_volume = self._solved(options, wanted)
        is_recovered = np.isclose(options[:n], positions, rtol=0, atol=100 * _CLOSE).all(axis=1)
        options[:n] = positions
        logp = zero_if_undefined(target.logp(options) + log_volume)
        chosen, _ = choose(self.proposal.weigh(options, logp), n, rng)
        return np.where((is_recovered & (logp[:n] > -np.inf))[:, None], chosen.position, positions)

    @np.errstate(all="ignore")
    def _solved(self, positions: Array, wanted: Array) -> tuple[Array, Array]:
        """By Newton's method; also the log volume of deviates per input, or -inf if it fails."""
        positions, log_volume = positions.copy(), np.zeros(len(positions))
        for _, deviates in self.levels:
            positions[:, deviates] = self.origin[deviates]
        for rows, deviates in self.levels:
            ones = np.zeros_like(wanted)
            ones[:, rows] = 1
            for _ in range(_MAX_ITERATIONS):
                slopes = self.inputs.pullback(positions, ones)[:, deviates]
                steps = (wanted - self.inputs.value(positions))[:, rows] / slopes
                positions[:, deviates] += np.nan_to_num(steps, posinf=0, neginf=0)
                if (is_solved := (np.abs(steps) < _CLOSE).all(axis=1)).all():
                    break
            log_volume += np.where(is_solved, -np.log(np.abs(slopes)).sum(axis=1), -np.inf)
        return positions, log_volume
