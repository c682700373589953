"""Adapt the step size, the metric and the trajectory length. None of this runs after tuning."""

from typing import Literal

import numpy as np
from scipy.sparse import block_diag, csr_array, hstack
from sklearn.covariance import oas

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.box import Box
from pymc_gphmc.mcmc.hamiltonian import LONGEST_STEP, Dynamics, Outcome, energy, launch, rotation
from pymc_gphmc.mcmc.target import State, Target

TARGET_ACCEPTANCE = 0.8
_UNSTABLE = 20.0  # the energy error at which a trajectory says nothing of how far others travel
_BOX_GAIN = 3.0  # the least fall in the typical force for which a box is worth its cost

Metric = Literal["unit", "diagonal", "dense"]


def adapted_step_size(step_size: float, rate: float, target: float, gain: float) -> float:
    """Return the step size after one Robbins-Monro update towards the acceptance rate `target`.

    The update is made to the logarithm of the step size.
    """
    return step_size * float(np.exp(gain * (rate - target)))


def with_adapted_step(dynamics: Dynamics, outcome: Outcome, longest: float) -> Dynamics:
    """Return the dynamics with the step size adapted to the walkers' `outcome`, up to `longest`."""
    rate = outcome.acceptance_rate.mean()
    step_size = adapted_step_size(dynamics.step_size, rate, TARGET_ACCEPTANCE, gain=1.5)
    return dynamics._replace(step_size=min(step_size, longest))


def falling_gain(n_updates: int) -> float:
    """Return a Robbins-Monro gain that decays with the number of updates.

    A single chain's acceptance rates are too noisy for a constant gain.
    """
    return float(2 / n_updates**0.6)


def whitened(draws: Array, factor: Array) -> Array:
    """Return the offsets of `draws` (n, k) from their mean, in the units of `factor` (k, k)."""
    return np.linalg.solve(factor, (draws - draws.mean(axis=0)).T).T


def adapted_factor(draws: Array, factor: Array) -> Array:
    """Return a square root of the covariance of `draws` (n, k), given the last `factor` (k, k).

    The estimate is shrunk towards the shape of the last one, which makes up for too few draws.
    """
    covariance, _ = oas(whitened(draws, factor))
    # Draws that did not move at all must shrink the estimate, not collapse it.
    return factor @ np.linalg.cholesky(covariance + 1e-4 * np.eye(len(factor)))


def fisher_factor(draws: Array, forces: Array, factor: Array) -> Array:
    """Return a square root of a covariance estimated from both draws and forces, as in nutpie.

    The estimate is the geometric mean of the draws' covariance and the inverse of the forces'
    covariance. For a normal their sampling errors cancel, so a few hundred draws are enough for as
    many dimensions. The last `factor` gets a diagonal update, and then a low-rank update within the
    span of the draws and forces.
    """
    x = whitened(draws, factor)
    g = np.nan_to_num(forces) @ factor
    lengths = np.linalg.norm(g, axis=1, keepdims=True) + 1e-300
    # The huge forces at a steep wall are capped, because they say nothing about the bulk.
    g *= np.minimum(1, 3 * np.median(lengths) / lengths)
    g -= g.mean(axis=0)
    scales = np.sqrt((x.std(axis=0) + 1e-6) / (g.std(axis=0) + 1e-6)).clip(0.03, 30)
    x = x / scales
    g = g * scales
    span = np.linalg.qr(np.r_[x, g].T)[0] if 2 * len(x) < len(factor) else np.eye(len(factor))
    draw_cov, force_cov = (
        (a @ span).T @ (a @ span) / len(a) + 0.03 * np.eye(span.shape[1]) for a in (x, g)
    )
    lower = np.linalg.cholesky(force_cov)
    sizes, axes = np.linalg.eigh(lower.T @ draw_cov @ lower)
    root = np.linalg.solve(lower.T, axes * sizes**0.25)
    change = np.linalg.cholesky(root @ root.T) - np.eye(len(root))
    return factor * scales + (factor * scales) @ span @ change @ span.T


def force_factor(forces: Array, last: Array, widest: Array) -> Array:
    """Return a square root (D, k) of the inverse of the covariance of `forces`.

    In this metric, a few steps cross a curved ridge and every straight direction alike, but make no
    progress along the ridge. The result is at most sqrt(2) times as wide as the factor `widest` (D,
    k) in any direction. The previous result, `last`, says which forces are outliers to be capped.
    """
    forces = np.nan_to_num(forces, posinf=0, neginf=0).clip(-1e100, 1e100)
    lengths = np.linalg.norm(forces @ last, axis=1, keepdims=True) + 1e-300
    white = np.minimum(1, 5 * np.median(lengths) / lengths) * forces @ widest
    sizes, axes = np.linalg.eigh(white.T @ white / len(white))
    return widest @ axes / np.sqrt(np.maximum(sizes, 0.5))


def arrowhead_factor(draws: Array, forces: Array, owners: Array) -> csr_array:
    """Return a sparse square root of the covariance of `draws`, for blocks of coordinates.

    `owners` (k,) gives each coordinate's block, or -1 if the coordinate is shared. Each block is
    regressed on the shared coordinates alone, so the cost of a leapfrog step with this metric is
    linear in the number of blocks.

    A block's forces are uncorrelated with the other coordinates, and explain nearly all of the
    block's own scatter. They serve as control variates, which keep the errors of a thousand
    regressions from adding up.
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
        roots.append(covariance_factor(x[:, own] - shared @ slopes[own].T))
    order = np.argsort(np.argsort(owners, kind="stable"))
    local = block_diag([csr_array((is_shared.sum(), 0)), *roots], format="csr")[order]
    return csr_array(hstack([csr_array(slopes @ covariance_factor(shared)), local]))


def covariance_factor(offsets: Array) -> Array:
    """Return the Cholesky factor of the covariance of `offsets`, with a ridge for small samples."""
    covariance = offsets.T @ offsets / len(offsets)
    ridge = len(covariance) / len(offsets) ** 2 * np.diag(covariance) + 1e-300
    return np.linalg.cholesky(covariance + np.diag(ridge))


def with_adapted_box(dynamics: Dynamics, draws: State, is_bounded: Array) -> Dynamics:
    """Return the dynamics with a box fitted to `draws`, or with none if it would not help.

    A step has to be shorter, the larger the typical force is in the units of the metric. The step
    size is rescaled by that rule whenever a box is taken up or dropped.
    """
    free = dynamics.factor.any(axis=1)
    inside = Box(is_bounded, dynamics.factor).enter(draws)
    points = inside.position[:, free]
    factor = np.zeros_like(dynamics.factor)
    factor[free] = covariance_factor(points - points.mean(axis=0))
    pairs = draws.force @ dynamics.factor, inside.force @ factor
    without, within = (np.sqrt(free.sum() + np.median(np.vecdot(g, g))) for g in pairs)
    gain = float(np.nan_to_num(without / within, nan=1.0, posinf=1.0))
    box = Box(is_bounded, factor) if without > within + _BOX_GAIN else None
    step_size = dynamics.step_size * gain ** (bool(box) - bool(dynamics.box))
    return dynamics._replace(step_size=min(step_size, LONGEST_STEP), box=box)


def adapted_n_steps(
    state: State, target: Target, dynamics: Dynamics, most: int, rng: np.random.Generator
) -> int:
    """Return how many steps take walkers as far from their starts as independent draws would be.

    For a normal target and a perfect metric, this is a quarter of a period. The result is smaller
    if the trajectories turn back first, unless they are only oscillating across a thin ridge. The
    result never exceeds `most`.
    """
    state, target, factor = dynamics.enter(state, target)
    independent = 2 * factor.shape[1]
    phase, step_size = launch(state, dynamics, rng)
    before = energy(phase)
    reached = 0.0
    travelled = 0 * phase.momentum
    for n_steps in range(1, most):
        white_force = phase.force @ factor
        half_step_momentum = phase.momentum + np.tan(step_size / 2) * white_force
        travelled += np.sin(step_size) * half_step_momentum
        phase = rotation(phase, target.density, factor, step_size, dynamics.box)
        squares = np.sum(travelled**2, axis=1)
        is_stable = energy(phase) - before < _UNSTABLE
        if not is_stable.any():
            return n_steps
        distance = np.mean(np.minimum(squares[is_stable], 4 * independent))
        if distance > 0.8 * independent or 0.2 * independent < distance < reached:
            return n_steps
        reached = distance
    return most


class Warmup:
    """The adaptation of one chain's step size and metric, from the chain's own draws.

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
        self.factor = np.eye(len(free))[:, free]
        self.widest = 1.0
        self.step_size = step_size or 0.25
        self._free = free
        self._metric = metric
        self._is_fixed = step_size is not None
        self._window: list[Array] = []
        self._length = 25

    def learn(self, position: Array, rate: float, target: float) -> None:
        """Record a draw, and adapt the step size from its acceptance `rate` towards `target`."""
        self._window.append(position[self._free])
        if not self._is_fixed:
            gain = falling_gain(len(self._window))
            self.step_size = adapted_step_size(self.step_size, rate, target, gain)
        if len(self._window) == self._length:
            self._refit(np.array(self._window[self._length // 5 :]))
            self._window, self._length = [], 2 * self._length

    def _refit(self, draws: Array) -> None:
        """Update the metric from one window's `draws`, and rescale the step size to match."""
        last = self.factor[self._free]
        # A window in which the chain barely moved says little, so no scale may shrink too far.
        ratios = np.maximum(draws.std(axis=0) / np.linalg.norm(last, axis=1), 0.05)
        factor = last if self._metric == "unit" else ratios[:, None] * last
        if self._metric == "dense":
            factor = adapted_factor(draws, factor)
        white = whitened(draws, factor).T
        self.widest = max(np.linalg.norm(white, ord=2) / np.sqrt(len(draws)), 1e-3)
        self.factor[self._free] = factor
        if not self._is_fixed:
            # Keep the volume that a step covers, in case tuning ends before it can adapt again.
            self.step_size /= np.exp(np.log(np.diag(factor) / np.diag(last)).mean())
