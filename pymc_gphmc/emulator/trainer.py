"""The one trainer, through which every GP of this package learns from runs.

Experts, blocks, a subspace, a coarse model's discrepancy and the prior-wide fit differ only in the
runs, the nuggets and the `Design` that they pass to `train`.
"""

from typing import NamedTuple

import numpy as np
from sklearn.gaussian_process.kernels import Kernel

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import InputMap
from pymc_gphmc.emulator.network import Network
from pymc_gphmc.emulator.outputs import OutputMap, imputed
from pymc_gphmc.emulator.trend import Polynomial
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.runs.run import Runs


class Design(NamedTuple):
    """What a GP sees of the simulator: features, and what a fixed `trend` leaves of components.

    The GP adds a polynomial of this `degree`, whose coefficients it learns.
    """

    input_map: InputMap
    output_map: OutputMap
    trend: Polynomial | Network | None = None
    degree: str = "quadratic"

    def points(self, inputs: Array) -> Array:
        """Return the coordinates (B, j) at which the GP sees these `inputs`."""
        return self.input_map(inputs) @ self.input_map.axes

    def outputs(self, gp: GradientGPR, inputs: Array) -> Array:
        """Return the outputs (B, m) that `gp` predicts at `inputs`, with no guards."""
        return self.output_map.invert(gp.predictor().mean(self.points(inputs)) + self.mean(inputs))

    def mean(self, inputs: Array) -> Array | float:
        """Return the trend's components (B, r) at `inputs`."""
        return self.trend(self.input_map(inputs))[0] if self.trend else 0.0


def train(
    design: Design,
    runs: Runs,
    nugget: Array,
    kernel: Kernel | None = None,
    *,
    n_tuning: int = 0,
    size: int = 0,
    offsets: Array | float = 0.0,
    spread: float = 1.0,
) -> GradientGPR:
    """Return a GP that is conditioned on the `runs`, each of which it may miss by its `nugget`.

    Parameters
    ----------
    kernel : Kernel, optional
        By default a squared-exponential kernel, scaled to the runs.
    n_tuning : int
        The kernel is first tuned, by marginal likelihood, on this many of the first runs.
    size : int
        The runs' gradients are added while values and gradient entries number no more than this.
    offsets : ndarray of shape (n, r)
        These are added to the components.
    spread : float
        The prior's standard deviation for the logarithms of the length scales.
    """
    inputs = runs.inputs
    X = design.points(inputs)
    y = design.output_map(imputed(runs.outputs)) + offsets - design.mean(inputs)
    gradients = _gradients(design, runs, max(0, size - len(X)) // X.shape[1])
    noise = nugget**2
    if n_tuning:
        head = slice(n_tuning)
        gp = GradientGPR(
            kernel, trend=design.degree, max_iter=15 if kernel else 30, length_scale_spread=spread
        )
        gp.fit(X[head], y[head], None if gradients is None else gradients[head], noise[head])
        if n_tuning >= len(X):
            return gp
        kernel = gp.kernel_
    return GradientGPR(kernel, trend=design.degree, optimizer=None).fit(X, y, gradients, noise)


def _gradients(design: Design, runs: Runs, most: int) -> Array | None:
    """Return the components' gradients (n, r, j) at the first runs that have one, and else NaN."""
    input_map, output_map, *_ = design
    rows = [i for i, run in enumerate(runs if most else ()) if run.finite_jacobian is not None]
    if not (rows := rows[:most]):
        return None
    tangents = input_map.tangents(runs.inputs[rows])
    jacobians = np.array([runs[i].jacobian for i in rows]) @ tangents
    gradients = np.full((len(runs), len(output_map.expand), tangents.shape[-1]), np.nan)
    gradients[rows] = output_map.push_forward(imputed(runs.outputs)[rows], jacobians)
    return gradients
