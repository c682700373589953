"""Draws from the prior, and the scales and coordinates that the search derives from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.emulator.inputs import LOGARITHM, Warp, plausible_kinds, warp_of
from pymc_gphmc.model.factorisation import Factorisation

_N_DRAWS = 400
_N_REDRAWS = 10  # attempts at plain rejection sampling, before draws are shrunk
_N_ROWS = 256  # rows of the inputs' Jacobian that are computed at once
_FEW_LEVELS = 16  # An integer with fewer other values than this has all of them tried.
_MOST_LEVELS = 256  # the largest change in an integer that is considered
# An input that keeps its sign when the draws are spread this many times wider may be logged.
_FAR = 5.0


@dataclass(frozen=True)
class Prior:
    """A model together with `draws` (n, D) from its prior that satisfy its constraints.

    Any `hints` (k, D) are draws from an earlier posterior, enough for a linear fit, with the most
    central one first. The simulator is called at the hints as well as at the draws from the prior,
    because an earlier posterior says nothing about modes elsewhere.
    """

    factorisation: Factorisation
    draws: Array
    hints: Array = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def of(cls, factorisation: Factorisation, rng: np.random.Generator, trace: Any = None) -> Self:
        """Return the model's prior, with hints from the `trace` of an earlier study if given."""
        n = max(_N_DRAWS, factorisation.simulator.n_inputs + 64)
        prior = cls(factorisation, allowed_draws(factorisation, n, rng))
        if trace is None:
            return prior
        hints = factorisation.positions_in(trace, prior.draws, rng)
        hints = np.where(factorisation.joint, hints, factorisation.initial)
        hints = hints[is_allowed(factorisation, hints)]
        if not len(hints):
            return prior
        white = (hints - np.median(hints, axis=0)) / _spread(hints, 1.0)
        central = np.argmin(np.sum(white**2, axis=1))
        return replace(prior, hints=np.roll(hints, -central, axis=0)[: prior.n_features + 4])

    @cached_property
    def centre(self) -> Array:
        return np.median(self.draws, axis=0)

    @cached_property
    def inputs(self) -> Array:
        """Return the simulator's inputs (n, d) at the draws."""
        return self.factorisation.before(self.draws)[0]

    @cached_property
    def starts(self) -> Array:
        """Return the first starts: any first hint, the initial point, and PyMC's if it differs."""
        factorisation = self.factorisation
        return np.array([*self.hints[:1], factorisation.initial, *factorisation.other_starts()])

    @cached_property
    def basis(self) -> Array:
        """Return a matrix (D, k) that steps one prior deviation in each continuous coordinate."""
        return np.diag(_spread(self.draws, 1.0))[:, self.factorisation.layout.continuous]

    @cached_property
    def n_features(self) -> int:
        """Return an upper bound on the number of directions in which the inputs can vary."""
        return min(self.factorisation.simulator.n_inputs, self.basis.shape[1])

    @cached_property
    def moves(self) -> Array:
        """Return a mask (d, D) of which inputs depend on which coordinates."""
        d = self.factorisation.simulator.n_inputs
        rows = [np.zeros((0, len(self.centre)), bool)]
        for first in range(0, d, _N_ROWS):
            cotangents = np.eye(min(_N_ROWS, d - first), d, first)
            positions = np.tile(self.draws[0], (len(cotangents), 1))
            rows.append(np.nan_to_num(self.factorisation.pullback(positions, cotangents)[1]) != 0)
        return np.concatenate(rows)

    @cached_property
    def is_unread(self) -> Array:
        """Return a mask (D,) of the continuous coordinates that affect no input.

        A noise level is a typical example.
        """
        return self.factorisation.layout.continuous & ~self.moves.any(axis=0)

    def owners(self, blocks: Sequence[Block]) -> Array:
        """Return a group label (D,) for each coordinate, shared by those that feed a common block.

        The label is -1 for a coordinate that feeds no block, or more blocks than the square root of
        their number.
        """
        reaches = np.array([self.moves[block.inputs].any(axis=0) for block in blocks])
        counts = reaches.sum(axis=0)
        is_own = (counts > 0) & (counts**2 <= len(blocks))
        links = csr_array(reaches & is_own)
        _, groups = connected_components(links.T @ links)
        return np.where(is_own, groups, -1)

    def other_levels(self, position: Array) -> Array:
        """Return positions (n, D) that differ from `position` in one integer the simulator reads.

        A level is a value of an integer parameter. Every level is included if the parameter is
        categorical or has few levels, and otherwise only the two adjacent ones.
        """
        factorisation = self.factorisation
        steps = np.setdiff1d(np.arange(-_MOST_LEVELS, _MOST_LEVELS + 1), 0)
        others = [np.zeros((0, len(position)))]
        for column in np.flatnonzero(factorisation.joint & ~factorisation.layout.continuous):
            line = position + np.outer(steps, np.arange(len(position)) == column)
            is_level = is_allowed(factorisation, line)
            tries_all = factorisation.categorical[column] or is_level.sum() < _FEW_LEVELS
            others.append(line[is_level & (tries_all | (np.abs(steps) == 1))])
        return np.concatenate(others)

    def features(self, inputs: Array) -> Array:
        """Return `inputs` (B, d) in prior deviations, on a log scale if they cannot change sign."""
        warp, unit = self._scales
        return warp(inputs) / unit

    def feature_slopes(self, inputs: Array) -> Array:
        """Return the derivative (B, d) of each feature with respect to its input."""
        warp, unit = self._scales
        return warp.slope(inputs) / unit

    @cached_property
    @sampler_arithmetic()
    def _scales(self) -> tuple[Warp, Array]:
        """Return the transform of the inputs, and the prior deviation of each transformed input."""
        inputs = self.inputs
        far = self.factorisation.before(self.centre + _FAR * (self.draws - self.centre))[0]
        is_logged = plausible_kinds(inputs, np.where(far == 0, inputs, far))[LOGARITHM]
        warp = warp_of(LOGARITHM * is_logged, inputs)
        return warp, _spread(warp(inputs), warp.slope(inputs[0]))


@sampler_arithmetic()
def is_allowed(factorisation: Factorisation, positions: Array) -> Array:
    """Return a mask (B,) of the positions that have a finite log prior and finite inputs."""
    inputs, log_prior = factorisation.before(positions)
    return np.isfinite(log_prior) & np.isfinite(inputs).all(axis=1)


def allowed_draws(factorisation: Factorisation, n: int, rng: np.random.Generator) -> Array:
    """Return positions (n, D) from the prior, rejecting any that a potential rules out.

    If rejection leaves too few, the rest are shrunk towards a position that is allowed.
    """
    kept = np.zeros((0, factorisation.layout.size))
    for attempt in range(2 * _N_REDRAWS):
        draws = factorisation.prior_draws(max(n, 64), rng)
        if attempt >= _N_REDRAWS:
            allowed = kept[rng.integers(len(kept))] if len(kept) else factorisation.initial
            draws = shrunk(draws, allowed, rng)
        kept = np.r_[kept, draws[is_allowed(factorisation, draws)]]
        if len(kept) >= n:
            break
    if not len(kept):
        raise ValueError(
            "No finite start: the prior is zero at every point tried. Pass initvals= with a point "
            "where the model has a finite log density."
        )
    return np.resize(kept, (n, kept.shape[1]))


def shrunk(draws: Array, centre: Array, rng: np.random.Generator) -> Array:
    """Return the draws, each moved at random between 50% and 99% of the way to `centre`."""
    return centre + (draws - centre) * 10 ** rng.uniform(-2, -0.3, (len(draws), 1))


def input_slopes(factorisation: Factorisation, position: Array, directions: Array) -> Array:
    """Return the derivative (d, k) of the simulator's inputs along the columns of `directions`."""
    n_inputs = factorisation.simulator.n_inputs
    _, rows = factorisation.pullback(np.tile(position, (n_inputs, 1)), np.eye(n_inputs))
    return np.nan_to_num(rows @ directions)


def _spread(draws: Array, default: Array | float) -> Array:
    """Return half the width of each column's central 68%, or `default` where that is zero."""
    low, high = np.quantile(draws, [0.16, 0.84], axis=0)
    return np.where(high > low, (high - low) / 2, default)
