"""Let the runs decide on which scales the inputs and outputs are easiest to learn."""

import numpy as np
from scipy.linalg import solve_triangular
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Kernel, WhiteKernel

from pymc_gphmc._types import Array
from pymc_gphmc.emulator.inputs import LOGARITHM, InputMap, plausible_kinds
from pymc_gphmc.emulator.outputs import Link, possible_kinds
from pymc_gphmc.emulator.training_set import TrainingSet
from pymc_gphmc.gp import GradientGPR, PolynomialTrend

N_COMPARED = 300
"""Observations enough to compare scales on, and few enough to fit again for every input."""

_TUNING_OBSERVATIONS = 700


def select(
    data: TrainingSet, cloud: Array, warps: Array, links: Array, kernel: Kernel | None
) -> tuple[Array, Array, Kernel]:
    """Improve the warps, the links and the kernel's hyperparameters."""
    n_features = InputMap.fit(warps, cloud, data.runs.inputs).whiten.shape[1]
    n_quadratic = int(0.75 * n_features**2)  # half as many again as a quadratic has terms
    n_compared, size = max(N_COMPARED, n_quadratic), max(_TUNING_OBSERVATIONS, n_quadratic)
    links = choose_links(data.head(n_compared), cloud, warps, links, kernel)
    warps = choose_warps(data.head(n_compared), cloud, warps, links, kernel, n_compared)
    maps = data.maps(warps, links, cloud)
    kernel = kernel if maps[0].whiten.shape[1] == n_features else None
    gp = GradientGPR(kernel, max_iter=15 if kernel else 30, length_scale_spread=1.0)
    return warps, links, data.for_size(size).fit(gp, maps, size).kernel_


def choose_warps(
    data: TrainingSet, cloud: Array, warps: Array, links: Array, kernel: Kernel | None, size: int
) -> Array:
    """Improve `warps` by the marginal likelihood of `size` observations.

    All inputs are changed together and then, if fits are cheap, one at a time.
    """
    plausible = plausible_kinds(cloud, data.runs.inputs)
    if not plausible[1:].any():
        return warps
    input_map, output_map = data.maps(warps, links, cloud)
    # An untuned kernel chooses almost at random, and gradients pin down a quadratic in its place.
    is_quadratic = kernel is None and data.has_gradients

    def misfit(kinds: Array) -> float:
        trial = InputMap.fit(kinds, cloud, data.runs.inputs)
        same_size = trial.whiten.shape == input_map.whiten.shape
        gp = GradientGPR(kernel if same_size else None, optimizer=None)
        gp = data.fit(_polynomial(2) if is_quadratic else gp, (trial, output_map), size)
        # The kernel's amplitude is profiled out, or it would favour the warps it was tuned on.
        squares = np.sum((gp.L_.T @ gp.alpha_) ** 2)
        return len(gp.L_) / 2 * np.log(squares + 1e-300) + np.log(np.diag(gp.L_)).sum()

    everything = np.arange(len(warps))
    changes = [(everything, 0 * warps), (everything, LOGARITHM * plausible[LOGARITHM])]
    if size <= N_COMPARED:
        changes += [(column, kind) for column, kind in np.argwhere(plausible.T)]
    least = misfit(warps)
    for columns, kinds in changes:
        trial = warps.copy()
        trial[columns] = kinds
        if (trial != warps).any() and (score := misfit(trial)) < least - 1:
            warps, least = trial, score
    return warps


def choose_links(
    data: TrainingSet, cloud: Array, warps: Array, links: Array, kernel: Kernel | None
) -> Array:
    """For each output, the link whose leave-one-out errors disturb the log density least."""
    possible = possible_kinds(data.outputs)
    if not possible[1:].any():
        return links
    maps = data.maps(warps, links, cloud)
    # A flexible kernel fits every link about as well, and would miss one that is exactly linear.
    rivals = [GradientGPR(kernel, optimizer=None), _polynomial(1), _polynomial(2)]
    smoothers = [_leave_one_out(data.fit(gp, maps).L_) for gp in rivals]
    harms = []
    for kind, allowed in enumerate(possible):
        link = Link.of(kind * allowed, data.outputs)
        linked = link(data.outputs)
        errors = np.array(smoothers) @ (linked - np.median(linked, axis=0))
        nats = np.abs(errors * link.pullback(data.outputs, data.by_outputs))
        harms.append(np.where(allowed, nats[:, data.is_typical].mean(axis=1).min(axis=0), np.inf))
    return np.argmin(harms, axis=0)


def _polynomial(degree: int) -> GradientGPR:
    """Least squares, in effect."""
    kernel = ConstantKernel(1e-12) * RBF() + WhiteKernel(1e-4) + PolynomialTrend([1e3] * 3)
    return GradientGPR(kernel, trend=["linear", "quadratic"][degree - 1], optimizer=None)


def _leave_one_out(L: Array) -> Array:
    """The matrix from targets to their leave-one-out errors (Rasmussen and Williams, eq. 5.12)."""
    root = solve_triangular(L, np.eye(len(L)), lower=True)
    precision = root.T @ root
    return precision / np.diag(precision)[:, None]
