"""A local optimum, and the normal distribution that approximates the posterior around it."""

from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from pymc_gphmc._types import Array
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.local_model import felt_subspace, input_slopes
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation

_OPEN = 0.3  # of the prior's width
_STEEP = 8.0  # nats in one step, past which a parabola is no guide
_MAX_SHRINKS = 5


class Laplace(NamedTuple):
    """An optimum, and a square root (D, k) of the covariance there."""

    optimum: Evaluation
    factor: Array

    @property
    def log_mass(self) -> float:
        volume = np.log(np.linalg.svd(self.factor, compute_uv=False)).sum()
        return self.optimum.logp + float(volume)

    def distance(self, other: Evaluation) -> float:
        """In standard deviations."""
        offset = other.position - self.optimum.position
        return float(np.linalg.norm(np.linalg.lstsq(self.factor, offset)[0]))

    def felt_axes(self, factorisation: Factorisation) -> Array:
        """Axes (j, D), one deviation long, that span all that the simulator's inputs feel."""
        slopes = input_slopes(factorisation, self.optimum.position, self.factor)
        return (self.factor @ felt_subspace(slopes)).T

    def stretched(self, axes: Array, scales: Array) -> "Laplace":
        """With each of the `felt_axes` multiplied by its scale."""
        white = np.linalg.lstsq(self.factor, axes.T)[0]
        return self._replace(factor=self.factor + (axes.T * (scales - 1)) @ white.T)

    def covers(self, other: Evaluation) -> bool:
        """Whether `other` lies within this normal's bulk, which has no width along an integer."""
        held = ~self.factor.any(axis=1)
        is_near = self.distance(other) ** 2 < self.factor.shape[1] + 10
        is_level = np.array_equal(other.position[held], self.optimum.position[held])
        return is_near and is_level and other.logp < self.optimum.logp + 1


def plateau_probes(factorisation: Factorisation, laplace: Laplace, draws: Array) -> Array:
    """The optimum, with whatever the data leave open there taken from each of the prior's `draws`.

    On a plateau every search ends at the prior's centre. Plain draws do not show the way off it
    either, as their heights depend most on their luck in the other coordinates.
    """
    top, factor = laplace
    widths = 1 / np.linalg.norm(np.linalg.pinv(factor), axis=0).clip(1e-300)
    is_open = factorisation.layout.continuous & (widths > _OPEN * draws.std(axis=0))
    positions = np.where(is_open, draws, top.position)
    inputs = factorisation.before(positions)[0]
    return positions if (inputs != inputs[:1]).any() else draws[:0]


def measure_width(
    history: History, laplace: Laplace, max_calls: float, fall: float = 0.5
) -> Asking[Laplace]:
    """Rescale each axis that the simulator feels, by steps that lose about `fall` nats.

    An optimiser knows the curvature only where it has stepped, and none if it began at the top.
    """
    top, axes = laplace.optimum, laplace.felt_axes(history.factorisation)
    last_call = history.n_calls + max_calls
    scales, pending = np.ones(len(axes)), np.arange(len(axes))
    for _ in range(5):
        if not pending.size or history.n_calls + 2 * pending.size > last_call:
            break
        steps = np.sqrt(2 * fall) * scales[pending, None] * axes[pending]
        probes = yield from history.evaluate(top.position + np.r_[steps, -steps], "explore")
        falls = top.logp - probes.logp.reshape(2, -1)
        # Failure on one side says nothing of the other, and a gentle side may be another mode.
        least, most = np.sort(np.abs(falls), axis=0)
        most = np.where(most < np.inf, most, 4 * least)
        ratio = np.minimum(falls.mean(axis=0), 2 * np.sqrt(least * most)) / fall
        scales[pending] /= np.sqrt(np.clip(ratio, 0.04, 1000))
        pending = pending[(ratio < 0.04) | (ratio > 20)]
    return laplace.stretched(axes, scales)


def measure_if_typical(history: History, guess: Laplace) -> Asking[Laplace | None]:
    """Fit a parabola along each felt axis. None if the slopes put the point out on a flank.

    At a draw from the posterior, a slope times the width along it is about standard normal.
    """
    here, axes = guess.optimum, guess.felt_axes(history.factorisation)

    def falls(steps: Array, rows: Array) -> Asking[Array]:
        positions = here.position + steps[rows, None] * axes[rows]
        return here.logp - (yield from history.evaluate(positions, "search")).logp

    steps, ahead = np.full(len(axes), 0.3), np.zeros(len(axes))
    steep = every = np.arange(len(axes))
    for attempt in count():
        if attempt == _MAX_SHRINKS or history.remaining < 2 * (len(axes) + len(steep)):
            return None
        ahead[steep] = yield from falls(steps, steep)
        if not (steep := steep[np.abs(ahead[steep]) > _STEEP]).size:
            break
        steps[steep] /= -np.sqrt(np.minimum(np.abs(ahead[steep]), 1000))
    back = -np.clip(1 / np.sqrt(np.abs(ahead) + 1e-9), 0.5, 3)  # as a multiple of the first step
    behind = np.minimum((yield from falls(back * steps, every)), 20)
    curvatures = 2 * (behind / back - ahead) / (back - 1)
    slopes, curvatures = ahead - curvatures / 2, np.maximum(np.abs(curvatures), steps**2)
    if np.sum(slopes**2 / curvatures) > 2 * chi2.isf(1e-3, len(axes)):
        return None
    return guess.stretched(axes, np.abs(steps) / np.sqrt(curvatures))
