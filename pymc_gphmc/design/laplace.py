"""A local optimum, and the normal distribution that approximates the posterior around it."""

from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.local_model import felt_subspace, input_slopes
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation

_OPEN = 0.3  # of the prior's width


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
    top, factor = laplace
    felt = felt_subspace(input_slopes(history.factorisation, top.position, factor))
    axes, last_call = (factor @ felt).T, history.n_calls + max_calls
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
    return Laplace(top, factor + (axes.T * (scales - 1)) @ felt.T)
