"""From the simulator's inputs to the features that the Gaussian process sees."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array


class Warp(NamedTuple):
    """asinh((u - offset) / width) for each input: straight within the width, then a logarithm.

    One formula gives the identity, the logarithm and a compression of heavy tails, and unlike
    the logarithm it is defined wherever a walker may stray.
    """

    offset: Array
    width: Array

    def __call__(self, inputs: Array) -> Array:
        return np.arcsinh((inputs - self.offset) / self.width)

    def slope(self, inputs: Array) -> Array:
        return 1 / np.hypot(inputs - self.offset, self.width)


STRAIGHT, LOGARITHM, HEAVY_TAILS = range(3)


def warp_of(kinds: Array, draws: Array) -> Warp:
    """The warp of the given kinds (d,), scaled to posterior `draws` (n, d) of the inputs."""
    low, median, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
    spread = np.where(high > low, high - low, 1.0)
    offsets = median, np.zeros_like(median), median
    widths = 1e7 * spread, 1e-4 * np.abs(median) + 1e-300, spread / 2
    return Warp(np.choose(kinds, offsets), np.choose(kinds, widths))


def plausible_kinds(draws: Array, seen: Array) -> Array:
    """Which kinds of warp (3, d) are worth trying, given the draws and the inputs called."""
    both = np.r_[draws, seen]
    one_sign = (both > 0).all(axis=0) | (both < 0).all(axis=0)
    far_low, low, high, far_high = np.quantile(draws, [0.005, 0.16, 0.84, 0.995], axis=0)
    is_heavy = far_high - far_low > 3.5 * (high - low)  # the ratio is 2.6 for a normal
    return np.array([np.ones_like(one_sign), one_sign & (high > low), is_heavy & (high > low)])


@dataclass(frozen=True)
class InputMap:
    """Warp, then whiten: over the posterior, features have mean zero and unit covariance.

    A Gaussian process has a length scale for each of its `axes`, along which it sees the features.
    """

    kinds: Array  # (d,), of the warps
    warp: Warp
    centre: Array  # (d,)
    whiten: Array  # (d, k), where k < d if the inputs depend on each other
    axes: Array  # (k, k)

    @classmethod
    def fit(cls, kinds: Array, draws: Array, seen: Array) -> "InputMap":
        """Whiten `draws` (n, d). An input that only varies among those `seen` is kept as well."""
        warp = warp_of(kinds, draws)
        warped = warp(draws)
        centre, is_still = warped.mean(axis=0), np.ptp(warped, axis=0) == 0
        scale = np.where(is_still, warp(seen).std(axis=0), warped.std(axis=0))
        scale = np.where(np.ptp(np.r_[draws, seen], axis=0) > 0, scale, np.inf)
        standard = (warped - centre) / scale
        correlation = standard.T @ standard / len(draws) + np.diag(is_still & (scale < np.inf))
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
        """For more inputs than `draws` could whiten."""
        warp = warp_of(kinds, draws)
        scale = np.where(np.ptp(draws, axis=0) > 0, warp(draws).std(axis=0), np.inf)
        return cls(kinds, warp, warp(draws).mean(axis=0), np.diag(1 / scale), np.eye(len(scale)))

    def __call__(self, inputs: Array) -> Array:
        return (self.warp(inputs) - self.centre) @ self.whiten

    def along_inputs(self) -> "InputMap":
        """With the standardised inputs for axes, so that a kernel can ignore one of them."""
        if self.whiten.shape[0] != self.whiten.shape[1] or not self.whiten.any():
            return self
        colour = np.linalg.inv(self.whiten)
        return replace(self, axes=colour / np.linalg.norm(colour, axis=0))

    def pullback(self, inputs: Array, by_features: Array) -> Array:
        """Turn gradients by the features (B, k) into gradients by the inputs (B, d)."""
        return (by_features @ self.whiten.T) * self.warp.slope(inputs)

    def tangents(self, inputs: Array) -> Array:
        """The derivative (B, d, k) of the inputs by the features."""
        scale = np.linalg.norm(self.whiten, axis=1, keepdims=True) + 1e-300
        is_used = self.whiten.any(axis=1, keepdims=True)
        colour = np.linalg.pinv(self.whiten / scale).T / scale * is_used
        return colour / self.warp.slope(inputs)[..., None]


def spread_rows(points: Array, n: int, n_taken: int = 0) -> list[int]:
    """Up to `n` rows, each the furthest from those before and from the first `n_taken`.

    With none taken, the most central comes first. If too few differ, the last picks are row 0.
    """
    picks = [*range(n_taken)] or [int(np.argmin(np.sum(points**2, axis=1)))]
    gaps = np.full(len(points), np.inf)
    for turn in range(min(len(points), n_taken + n) - 1):
        gaps = np.minimum(gaps, np.sum((points - points[picks[turn]]) ** 2, axis=1))
        if turn == len(picks) - 1:
            picks.append(int(np.argmax(gaps)))
    return picks[n_taken : n_taken + n]
