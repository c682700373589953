"""A local optimum, and the normal distribution that approximates the posterior around it."""

from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.local_model import felt_subspace, input_slopes
from pymc_gphmc.posterior.exact import Evaluation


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
        """Whether `other` lies within this normal's bulk."""
        is_near = self.distance(other) ** 2 < self.factor.shape[1] + 10
        return is_near and other.logp < self.optimum.logp + 1


def measure_width(history: History, laplace: Laplace, max_calls: float) -> Asking[Laplace]:
    """Rescale each axis that the simulator feels until the density falls by about 1/2 along it.

    An optimiser knows the curvature only where it has stepped, and none if it began at the top.
    """
    top, factor = laplace
    felt = felt_subspace(input_slopes(history.factorisation, top.position, factor))
    axes, last_call = (factor @ felt).T, history.n_calls + max_calls
    scales, pending = np.ones(len(axes)), np.arange(len(axes))
    for _ in range(5):
        if not pending.size or history.n_calls + 2 * pending.size > last_call:
            break
        steps = scales[pending, None] * axes[pending]
        probes = yield from history.evaluate(top.position + np.r_[steps, -steps], "explore")
        falls = top.logp - probes.logp.reshape(2, -1)
        # A cliff on one side says nothing about the width of the other.
        fall = np.minimum(falls.mean(axis=0), 4 * np.abs(falls).min(axis=0))
        scales[pending] /= np.sqrt(2 * np.clip(fall, 0.02, 500))
        pending = pending[(fall < 0.02) | (fall > 10)]
    return Laplace(top, factor + (axes.T * (scales - 1)) @ felt.T)
