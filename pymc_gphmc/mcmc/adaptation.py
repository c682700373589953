"""Learning a step size, a metric and an integration time. None of this runs after tuning."""

from typing import Literal

import numpy as np
from scipy.sparse import block_diag, csr_array, hstack
from sklearn.covariance import oas

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics, launch, rotation
from pymc_gphmc.mcmc.target import State, Target

TARGET_ACCEPTANCE = 0.8

Metric = Literal["unit", "diagonal", "dense"]


def adapted_step_size(step_size: float, rate: float, target: float, gain: float) -> float:
    """One Robbins-Monro update of the log step size towards an acceptance rate of `target`."""
    return step_size * float(np.exp(gain * (rate - target)))


def falling_gain(n_updates: int) -> float:
    """The gain for a single chain, whose acceptance rates are too noisy for a constant one."""
    return float(2 / n_updates**0.6)


def adapted_factor(draws: Array, factor: Array) -> Array:
    """A square root of the covariance of `draws` (n, k), given the last such estimate (k, k).

    Too few draws are made up for by shrinking towards the last estimate's shape.
    """
    white = np.linalg.solve(factor, (draws - draws.mean(axis=0)).T).T
    covariance, _ = oas(white)
    # Draws that did not move at all must shrink the estimate, not collapse it.
    return factor @ np.linalg.cholesky(covariance + 1e-4 * np.eye(len(factor)))


def fisher_factor(draws: Array, forces: Array, factor: Array) -> Array:
    """Like `adapted_factor`, from the forces too, as in nutpie.

    The covariance is the geometric mean of that of the draws and the inverse of that of the forces.
    For a normal their sampling errors cancel, so a few hundred draws do for as many dimensions.
    It is a diagonal change to the last estimate, and then one of low rank, within the draws' span.
    """
    x, g = np.linalg.solve(factor, (draws - draws.mean(axis=0)).T).T, np.nan_to_num(forces) @ factor
    lengths = np.linalg.norm(g, axis=1, keepdims=True) + 1e-300
    g *= np.minimum(1, 3 * np.median(lengths) / lengths)  # A wall's force says nothing of the bulk.
    g -= g.mean(axis=0)
    scales = np.sqrt((x.std(axis=0) + 1e-6) / (g.std(axis=0) + 1e-6)).clip(0.03, 30)
    x, g = x / scales, g * scales
    span = np.linalg.qr(np.r_[x, g].T)[0] if 2 * len(x) < len(factor) else np.eye(len(factor))
    spread, pull = (
        (a @ span).T @ (a @ span) / len(a) + 0.03 * np.eye(span.shape[1]) for a in (x, g)
    )
    lower = np.linalg.cholesky(pull)
    sizes, axes = np.linalg.eigh(lower.T @ spread @ lower)
    root = np.linalg.solve(lower.T, axes * sizes**0.25)
    change = np.linalg.cholesky(root @ root.T) - np.eye(len(root))
    return factor * scales + (factor * scales) @ span @ change @ span.T


def force_factor(forces: Array, last: Array, widest: Array) -> Array:
    """A root (D, k) of the inverse of the forces' covariance, hardly wider than `widest` (D, k).

    In this metric a few steps cross a bent ridge and every straight direction alike, but go nowhere
    along the ridge. The `last` such root says which forces are outliers.
    """
    forces = np.nan_to_num(forces, posinf=0, neginf=0).clip(-1e100, 1e100)
    lengths = np.linalg.norm(forces @ last, axis=1, keepdims=True) + 1e-300
    white = np.minimum(1, 5 * np.median(lengths) / lengths) * forces @ widest
    sizes, axes = np.linalg.eigh(white.T @ white / len(white))
    return widest @ axes / np.sqrt(np.maximum(sizes, 0.5))


def arrowhead_factor(draws: Array, forces: Array, owners: Array) -> csr_array:
    """Like `adapted_factor`, but sparse: each block is regressed on the shared coordinates alone.

    `owners` (k,) numbers the blocks, and is -1 where shared. A block's forces are uncorrelated
    with other coordinates, and explain nearly all of its own scatter. So as control variates they
    keep a thousand regressions' errors from adding up.
    """
    x = draws - draws.mean(axis=0)
    g = np.nan_to_num(forces)
    is_shared = owners < 0
    shared = x[:, is_shared]
    slopes = np.zeros((len(owners), shared.shape[1]))
    slopes[is_shared] = np.eye(is_shared.sum())
    roots = []
    for owner in np.unique(owners[~is_shared]):
        own = owners == owner
        design = np.c_[shared, g[:, own] - g[:, own].mean(axis=0)]
        slopes[own] = np.linalg.lstsq(design, x[:, own])[0][: shared.shape[1]].T
        roots.append(_root(x[:, own] - shared @ slopes[own].T))
    order = np.argsort(np.argsort(owners, kind="stable"))
    local = block_diag([csr_array((is_shared.sum(), 0)), *roots], format="csr")[order]
    return csr_array(hstack([csr_array(slopes @ _root(shared)), local]))


def _root(offsets: Array) -> Array:
    """Of their covariance, with a little more on its diagonal in case they are few."""
    covariance = offsets.T @ offsets / len(offsets)
    ridge = len(covariance) / len(offsets) ** 2 * np.diag(covariance) + 1e-300
    return np.linalg.cholesky(covariance + np.diag(ridge))


def adapted_n_steps(
    state: State, target: Target, dynamics: Dynamics, most: int, rng: np.random.Generator
) -> int:
    """The steps it takes a population to get as far from its start as independent draws would be.

    For a Gaussian and a perfect metric this is a quarter of a period. It is fewer if the
    trajectories turn back first, but not if that is only their swing across a thin ridge.
    """
    independent = 2 * dynamics.factor.shape[1]
    phase, step_size = launch(state, dynamics, rng)
    reached, travelled = 0.0, 0 * phase.momentum
    for n_steps in range(1, most):
        kicked = phase.momentum + np.tan(step_size / 2) * (phase.force @ dynamics.factor)
        travelled += np.sin(step_size) * kicked
        phase = rotation(phase, target.density, dynamics.factor, step_size)
        squares = np.sum(travelled**2, axis=1)
        # The cap keeps a few divergent trajectories from speaking for the rest.
        distance = np.mean(np.minimum(np.nan_to_num(squares), 4 * independent))
        if distance > 0.8 * independent or 0.2 * independent < distance < reached:
            return n_steps
        reached = distance
    return most


class Warmup:
    """The step size and metric of one chain, learnt from its own draws.

    The metric is refitted at the end of windows that double in length, since the length of
    tuning is not known beforehand. A `step_size` that is given stays fixed.

    Attributes
    ----------
    factor : ndarray of shape (D, k)
        The metric, as `Dynamics` takes it, over the k coordinates in the mask `free`.
    widest : float
        The posterior's largest standard deviation, in the metric's units.
    """

    def __init__(self, free: Array, step_size: float | None, metric: Metric) -> None:
        self.factor, self.widest = np.eye(len(free))[:, free], 1.0
        self.step_size = step_size or 0.25
        self._free, self._metric, self._is_fixed = free, metric, step_size is not None
        self._window: list[Array] = []
        self._length = 25

    def learn(self, position: Array, rate: float, target: float) -> None:
        self._window.append(position[self._free])
        if not self._is_fixed:
            gain = falling_gain(len(self._window))
            self.step_size = adapted_step_size(self.step_size, rate, target, gain)
        if len(self._window) == self._length:
            self._refit(np.array(self._window[self._length // 5 :]))
            self._window, self._length = [], 2 * self._length

    def _refit(self, draws: Array) -> None:
        last = self.factor[self._free]
        # A window that barely moved says little: each scale changes by a bounded ratio.
        ratios = np.maximum(draws.std(axis=0) / np.linalg.norm(last, axis=1), 0.05)
        factor = last if self._metric == "unit" else ratios[:, None] * last
        if self._metric == "dense":
            factor = adapted_factor(draws, factor)
        white = np.linalg.solve(factor, (draws - draws.mean(axis=0)).T)
        self.widest = max(np.linalg.norm(white, ord=2) / np.sqrt(len(draws)), 1e-3)
        self.factor[self._free] = factor
        if not self._is_fixed:
            # Keep the volume that a step covers, in case tuning ends before it can adapt again.
            self.step_size /= np.exp(np.log(np.diag(factor) / np.diag(last)).mean())
