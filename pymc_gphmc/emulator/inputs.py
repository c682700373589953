"""The map from the simulator's inputs to the features that the GP sees."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array


class Warp(NamedTuple):
    """The transform asinh((u - offset) / width) of each input u.

    The transform is linear within `width` of `offset`, and logarithmic further out. So one formula
    gives the identity, the logarithm and a compression of heavy tails. Unlike the logarithm, it is
    defined wherever a walker may stray.
    """

    offset: Array
    width: Array

    def __call__(self, inputs: Array) -> Array:
        return np.arcsinh((inputs - self.offset) / self.width)

    def slope(self, inputs: Array) -> Array:
        """Return the derivative (B, d) of each warped input with respect to that input."""
        return 1 / np.hypot(inputs - self.offset, self.width)


STRAIGHT, LOGARITHM, HEAVY_TAILS = range(3)  # the kinds of warp


def warp_of(kinds: Array, draws: Array) -> Warp:
    """Return the warp of these `kinds` (d,), scaled to posterior `draws` (n, d) of the inputs."""
    low, median, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
    spread = np.where(high > low, high - low, 1.0)
    offsets = median, np.zeros_like(median), median
    widths = 1e7 * spread, 1e-4 * np.abs(median) + 1e-300, spread / 2
    return Warp(np.choose(kinds, offsets), np.choose(kinds, widths))


def plausible_kinds(draws: Array, seen: Array) -> Array:
    """Return a mask (3, d) of the kinds of warp that are worth trying for each input.

    `draws` are posterior draws of the inputs, and `seen` are the inputs of the runs.
    """
    both = np.r_[draws, seen]
    one_sign = (both > 0).all(axis=0) | (both < 0).all(axis=0)
    far_low, low, high, far_high = np.quantile(draws, [0.005, 0.16, 0.84, 0.995], axis=0)
    has_heavy_tails = far_high - far_low > 3.5 * (high - low)  # The ratio is 2.6 for a normal.
    return np.array(
        [np.ones_like(one_sign), one_sign & (high > low), has_heavy_tails & (high > low)]
    )


@dataclass(frozen=True)
class InputMap:
    """A map from inputs to features, which warps the inputs and then whitens them.

    Over the posterior, the features have mean zero and unit covariance. The GP sees `features @
    axes`, and so has one length scale for each column of `axes`.
    """

    kinds: Array  # (d,), the kind of each input's warp
    warp: Warp
    centre: Array  # (d,)
    whiten: Array  # (d, k), where k < d if the inputs depend on each other
    axes: Array  # (k, k), or with fewer columns if the GP works in a subspace

    @classmethod
    def fit(cls, kinds: Array | int, draws: Array, seen: Array) -> "InputMap":
        """Return the map that whitens `draws` (n, d) after warps of these `kinds`, or of one kind.

        An input that is constant among the draws is kept if it varies among the inputs `seen`.
        """
        kinds = np.full(draws.shape[1], kinds)
        warp = warp_of(kinds, draws)
        warped = warp(draws)
        centre = warped.mean(axis=0)
        is_constant = np.ptp(warped, axis=0) == 0
        scale = np.where(is_constant, warp(seen).std(axis=0), warped.std(axis=0))
        scale = np.where(np.ptp(np.r_[draws, seen], axis=0) > 0, scale, np.inf)
        standard = (warped - centre) / scale
        correlation = standard.T @ standard / len(draws) + np.diag(is_constant & (scale < np.inf))
        variances, axes = np.linalg.eigh(correlation)
        kept = variances > 1e-10
        whiten = axes[:, kept] / np.sqrt(variances[kept])
        if kept.all():
            # Of all whitenings, this one keeps each feature closest to one input.
            whiten = whiten @ axes.T
        if not kept.any():
            whiten = np.zeros((len(centre), 1))
        return cls(kinds, warp, centre, whiten / scale[:, None], np.eye(whiten.shape[1]))

    @classmethod
    def standardising(cls, kinds: Array, draws: Array) -> "InputMap":
        """Return a map that only standardises, for more inputs than `draws` could whiten."""
        warp = warp_of(kinds, draws)
        scale = np.where(np.ptp(draws, axis=0) > 0, warp(draws).std(axis=0), np.inf)
        return cls(kinds, warp, warp(draws).mean(axis=0), np.diag(1 / scale), np.eye(len(scale)))

    def __call__(self, inputs: Array) -> Array:
        return (self.warp(inputs) - self.centre) @ self.whiten

    @property
    def n_features(self) -> int:
        return len(self.axes)

    @property
    def is_subspace(self) -> bool:
        """Return whether the GP sees fewer directions than there are features."""
        return self.axes.shape[1] < self.n_features

    def along_inputs(self) -> "InputMap":
        """Return a copy whose axes are the standardised inputs, so a kernel can ignore an input."""
        if self.whiten.shape[0] != self.whiten.shape[1] or not self.whiten.any():
            return self
        colour = np.linalg.inv(self.whiten)
        return replace(self, axes=colour / np.linalg.norm(colour, axis=0))

    def pullback(self, inputs: Array, by_features: Array) -> Array:
        """Return the gradients by the inputs (B, d), given those by the features (B, k)."""
        return (by_features @ self.whiten.T) * self.warp.slope(inputs)

    def tangents(self, inputs: Array) -> Array:
        """Return the derivatives (B, d, k) of the inputs with respect to `features @ axes`."""
        scale = np.linalg.norm(self.whiten, axis=1, keepdims=True) + 1e-300
        is_used = self.whiten.any(axis=1, keepdims=True)
        colour = np.linalg.pinv(self.whiten / scale).T / scale * is_used
        return colour / self.warp.slope(inputs)[..., None] @ np.linalg.inv(self.axes).T


def spread_rows(points: Array, n: int, n_taken: int = 0) -> list[int]:
    """Return the indices of up to `n` well-separated `points`, by farthest-point sampling.

    Each pick is the furthest from the earlier picks and from the first `n_taken` rows. If `n_taken`
    is zero, the first pick is the point nearest the origin. If too few points are distinct, the
    last picks are row 0.
    """
    picks = [*range(n_taken)] or [int(np.argmin(np.sum(points**2, axis=1)))]
    gaps = np.full(len(points), np.inf)
    for turn in range(min(len(points), n_taken + n) - 1):
        gaps = np.minimum(gaps, np.sum((points - points[picks[turn]]) ** 2, axis=1))
        if turn == len(picks) - 1:
            picks.append(int(np.argmax(gaps)))
    return picks[n_taken : n_taken + n]


def first_of_each(rows: Array, labels: Array) -> Array:
    """Return those of the `rows` that are the first with their entry of `labels`, in order."""
    return rows[np.sort(np.unique(labels[rows], axis=0, return_index=True)[1])]
