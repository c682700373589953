"""The prior as the search sees it: draws from it, and the units that they give."""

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
_N_REDRAWS = 10
_N_ROWS = 256
_FEW_LEVELS = 16
_MOST_LEVELS = 256
_FAR = 5.0  # prior deviations: an input that keeps its sign so far out is bounded by zero


@dataclass(frozen=True)
class Prior:
    """A model, and `draws` (n, D) from its prior that keep to its constraints.

    Any `hints` (k, D) are draws from an earlier posterior, enough for a linear fit. The first is
    the most central.
    """

    factorisation: Factorisation
    draws: Array
    hints: Array = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def of(cls, factorisation: Factorisation, rng: np.random.Generator, trace: Any = None) -> Self:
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
        """The simulator's inputs (n, d) at the draws."""
        return self.factorisation.before(self.draws)[0]

    @cached_property
    def starts(self) -> Array:
        """The first hint or `initvals`, and PyMC's own initial point if that is another."""
        factorisation = self.factorisation
        return np.array([*self.hints[:1], factorisation.initial, *factorisation.other_starts()])

    @cached_property
    def basis(self) -> Array:
        """A column (D, k) for each continuous coordinate, one prior deviation long."""
        return np.diag(_spread(self.draws, 1.0))[:, self.factorisation.layout.continuous]

    @cached_property
    def n_features(self) -> int:
        """In how many directions the simulator's inputs can change."""
        return min(self.factorisation.simulator.n_inputs, self.basis.shape[1])

    @cached_property
    def moves(self) -> Array:
        """A mask (d, D) of the inputs that each coordinate moves."""
        d = self.factorisation.simulator.n_inputs
        rows = [np.zeros((0, len(self.centre)), bool)]
        for first in range(0, d, _N_ROWS):
            cotangents = np.eye(min(_N_ROWS, d - first), d, first)
            positions = np.tile(self.draws[0], (len(cotangents), 1))
            rows.append(np.nan_to_num(self.factorisation.pullback(positions, cotangents)[1]) != 0)
        return np.concatenate(rows)

    @cached_property
    def is_unread(self) -> Array:
        """A mask (D,) of the continuous coordinates that no input depends on, as a noise level."""
        return self.factorisation.layout.continuous & ~self.moves.any(axis=0)

    def owners(self, blocks: Sequence[Block]) -> Array:
        """For each coordinate, a number that it shares with all that reach the same `blocks`.

        It is -1 for one that reaches none, or more than the root of their number.
        """
        reaches = np.array([self.moves[block.inputs].any(axis=0) for block in blocks])
        counts = reaches.sum(axis=0)
        is_own = (counts > 0) & (counts**2 <= len(blocks))
        links = csr_array(reaches & is_own)
        _, groups = connected_components(links.T @ links)
        return np.where(is_own, groups, -1)

    def other_levels(self, position: Array) -> Array:
        """Positions (n, D) that differ from this one in a single integer that the simulator reads.

        They have every level of one with few levels or with no order, and else the next two.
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
        """The `inputs` (B, d) in prior deviations; logged, where they cannot change sign."""
        warp, unit = self._scales
        return warp(inputs) / unit

    def feature_slopes(self, inputs: Array) -> Array:
        """The derivative (B, d) of each feature by its input."""
        warp, unit = self._scales
        return warp.slope(inputs) / unit

    @cached_property
    @sampler_arithmetic()
    def _scales(self) -> tuple[Warp, Array]:
        inputs = self.inputs
        far = self.factorisation.before(self.centre + _FAR * (self.draws - self.centre))[0]
        is_logged = plausible_kinds(inputs, np.where(far == 0, inputs, far))[LOGARITHM]
        warp = warp_of(LOGARITHM * is_logged, inputs)
        return warp, _spread(warp(inputs), warp.slope(inputs[0]))


@sampler_arithmetic()
def is_allowed(factorisation: Factorisation, positions: Array) -> Array:
    """A mask (B,) of the positions that the model does not rule out before any call."""
    inputs, log_prior = factorisation.before(positions)
    return np.isfinite(log_prior) & np.isfinite(inputs).all(axis=1)


def allowed_draws(factorisation: Factorisation, n: int, rng: np.random.Generator) -> Array:
    """Positions (n, D) from the prior, by rejection where a potential rules some out.

    If that leaves too few, the rest are drawn nearer to a position that is allowed.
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
    """Each draw, moved between a half and nearly all of the way to `centre`."""
    return centre + (draws - centre) * 10 ** rng.uniform(-2, -0.3, (len(draws), 1))


def input_slopes(factorisation: Factorisation, position: Array, directions: Array) -> Array:
    """The derivative (d, k) of the simulator's inputs along the columns of `directions`."""
    n_inputs = factorisation.simulator.n_inputs
    _, rows = factorisation.pullback(np.tile(position, (n_inputs, 1)), np.eye(n_inputs))
    return np.nan_to_num(rows @ directions)


def _spread(draws: Array, default: Array | float) -> Array:
    """Half the width of each column's central 68%, or the `default` where that is zero."""
    low, high = np.quantile(draws, [0.16, 0.84], axis=0)
    return np.where(high > low, (high - low) / 2, default)
