"""Let the calls decide on which scales the inputs and outputs are easiest to learn."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Kernel, WhiteKernel

from pymc_gphmc._types import Array
from pymc_gphmc.emulation.inputs import LOGARITHM, InputMap, plausible_kinds
from pymc_gphmc.emulation.outputs import Link, OutputMap, possible_kinds
from pymc_gphmc.gp import GradientGPR, PolynomialTrend

N_COMPARED = 300
"""Observations enough to compare scales on, and few enough to fit again for every input."""


@dataclass(frozen=True)
class Calls:
    """Training data. `depths` says how far below the posterior's edge each log density lies."""

    inputs: Array  # (n, d)
    outputs: Array  # (n, m)
    after: Array  # (n,), the part of the log density that reads the outputs
    by_outputs: Array  # (n, m), its gradient by them
    jacobians: list[Array | None]
    depths: Array
    slack: Array  # (n,), by how many nats the fit may miss each call

    def head(self, n: int) -> "Calls":
        return Calls(*(field[:n] for field in vars(self).values()))

    def for_size(self, n_observations: int) -> "Calls":
        """The first calls, as many as make a fair sample of that many observations."""
        per_call = 1 if self.jacobians[0] is None else 1 + self.inputs.shape[1] / 2
        return self.head(int(n_observations / per_call))

    @property
    def is_typical(self) -> Array:
        return self.depths <= max(0, np.quantile(self.depths, 0.2))

    def maps(self, warps: Array, links: Array, cloud: Array) -> tuple[InputMap, OutputMap]:
        output_map = OutputMap.fit(links, self.outputs, self.by_outputs, self.is_typical)
        return InputMap.fit(warps, cloud, self.inputs), output_map

    def fit(
        self, gp: GradientGPR, input_map: InputMap, output_map: OutputMap, n_observations: int = 0
    ) -> GradientGPR:
        """Fit `gp` to all values, and to as many gradients as `n_observations` leaves room for."""
        X, y = input_map(self.inputs), output_map(self.outputs)
        room = max(0, n_observations - len(X)) // X.shape[1]
        rows = [i for i, jacobian in enumerate(self.jacobians) if jacobian is not None][:room]
        gradients = None
        if rows:
            jacobians = np.array([self.jacobians[i] for i in rows])
            jacobians = jacobians @ input_map.tangents(self.inputs[rows])
            gradients = np.full((*y.shape, X.shape[1]), np.nan)
            gradients[rows] = output_map.push_forward(self.outputs[rows], jacobians)
        return gp.fit(X, y, gradients, noise=self.slack**2)


def choose_warps(
    calls: Calls, cloud: Array, warps: Array, links: Array, kernel: Kernel | None, size: int
) -> Array:
    """Improve `warps` by the marginal likelihood of `size` observations.

    All inputs are changed together and then, if fits are cheap, one at a time.
    """
    plausible = plausible_kinds(cloud, calls.inputs)
    if not plausible[1:].any():
        return warps
    input_map, output_map = calls.maps(warps, links, cloud)
    # An untuned kernel chooses almost at random, and gradients pin down a quadratic in its place.
    is_quadratic = kernel is None and calls.jacobians[0] is not None

    def misfit(kinds: Array) -> float:
        trial = InputMap.fit(kinds, cloud, calls.inputs)
        same_size = trial.whiten.shape == input_map.whiten.shape
        gp = GradientGPR(kernel if same_size else None, optimizer=None)
        gp = calls.fit(_polynomial(2) if is_quadratic else gp, trial, output_map, size)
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
    calls: Calls, cloud: Array, warps: Array, links: Array, kernel: Kernel | None
) -> Array:
    """For each output, the link whose leave-one-out errors disturb the log density least."""
    possible = possible_kinds(calls.outputs)
    if not possible[1:].any():
        return links
    maps = calls.maps(warps, links, cloud)
    # A flexible kernel fits every link about as well, and would miss one that is exactly linear.
    rivals = [GradientGPR(kernel, optimizer=None), _polynomial(1), _polynomial(2)]
    smoothers = [_leave_one_out(calls.fit(gp, *maps).L_) for gp in rivals]
    harms = []
    for kind, allowed in enumerate(possible):
        link = Link.of(kind * allowed, calls.outputs)
        linked = link(calls.outputs)
        errors = np.array(smoothers) @ (linked - np.median(linked, axis=0))
        nats = np.abs(errors * link.pullback(calls.outputs, calls.by_outputs))
        harms.append(np.where(allowed, nats[:, calls.is_typical].mean(axis=1).min(axis=0), np.inf))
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
