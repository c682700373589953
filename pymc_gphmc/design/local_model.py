"""The model near one evaluated point, with the simulator's outputs linearised."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.target import zero_if_undefined
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation

_DIFFERENCE = 1e-4
_DAMPINGS = np.r_[1e-12, np.geomspace(1e-4, 1e3, 22)]


@dataclass(frozen=True)
class LocalModel:
    """The log density at `centre.position + basis @ step`, with all but the simulator exact.

    The outputs, or their logarithms, change by `slopes @ step`, which makes this Gauss-Newton.
    `curvature` adds what a linearisation cannot see, and is all there is for a log-likelihood.
    """

    factorisation: Factorisation
    centre: Evaluation
    basis: Array  # (D, k)
    slopes: Array  # (m, k)
    curvature: Array  # (k, k)
    in_logs: bool

    def positions(self, steps: Array) -> Array:
        return self.centre.position + steps @ self.basis.T

    @np.errstate(all="ignore")
    def __call__(self, steps: Array) -> tuple[Array, Array]:
        """The log density (B,) and its gradient (B, k) after `steps` (B, k)."""
        positions, start, change = self.positions(steps), self.centre.outputs, steps @ self.slopes.T
        outputs = start * np.exp(change / start) if self.in_logs else start + change
        inputs, before = self.factorisation.before(positions)
        after, direct, by_outputs = self.factorisation.after(positions, outputs)
        direct = direct + self.factorisation.pullback(positions, np.zeros_like(inputs))[0]
        by_change = np.nan_to_num(by_outputs * outputs / start) if self.in_logs else by_outputs
        pull = steps @ self.curvature
        logp = before + after - np.sum(pull * steps, axis=1) / 2
        return zero_if_undefined(logp), direct @ self.basis + by_change @ self.slopes - pull

    def moved_to(self, there: Evaluation) -> "LocalModel":
        """Centred `there`, with Broyden's least change of the slopes that accounts for it."""
        step = np.linalg.lstsq(self.basis, there.position - self.centre.position)[0]
        felt = felt_subspace(input_slopes(self.factorisation, there.position, self.basis))
        step, start, end = felt @ (felt.T @ step), self.centre.outputs, there.outputs
        in_logs = self.in_logs and not np.any(end <= 0)
        change = start * np.log(end / start) if in_logs else end - start
        miss = np.nan_to_num(change, posinf=0, neginf=0) - self.slopes @ step
        slopes = self.slopes + np.outer(miss, step) / (step @ step + 1e-300)
        slopes *= np.nan_to_num(end / start)[:, None] if in_logs else 1
        return replace(self, centre=there, slopes=slopes, in_logs=in_logs)

    @own_algebra()
    def expand(self, step: Array) -> tuple[Array, Array, Array]:
        """The gradient at `step`, and the curvatures' sizes and axes there."""
        _, gradients = self(step + _DIFFERENCE * np.eye(len(step) + 1, len(step), -1))
        gradients = np.nan_to_num(gradients, posinf=0, neginf=0).clip(-1e100, 1e100)
        hessian = (gradients[0] - gradients[1:]) / _DIFFERENCE
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        return gradients[0], np.abs(curvatures), axes

    @own_algebra()
    def best_step(self, radius: float) -> tuple[Array, float]:
        """The best step of at most `radius` that damped Newton iterations find, and its gain."""
        step, gain = np.zeros(self.basis.shape[1]), 0.0
        for _ in range(6):
            gradient, curvatures, axes = self.expand(step)
            damping = _DAMPINGS[:, None] * (np.linalg.norm(gradient) / radius + 1e-100)
            trials = step + (gradient @ axes / (curvatures + damping)) @ axes.T
            trials /= np.maximum(1, np.linalg.norm(trials, axis=1, keepdims=True) / radius)
            gains = self(trials)[0] - self.centre.logp
            best, previous = np.argmax(gains), gain
            if gains[best] > gain:
                step, gain = trials[best], float(gains[best])
            if gain - previous < 0.01:
                break
        return step, gain


def secant_curvature(pairs: list[tuple[Array, Array]], subspace: Array) -> Array:
    """The limited-memory BFGS matrix (Nocedal and Wright 2006, section 7.2).

    Each pair is a step and the fall in gradient across it. The matrix starts from a multiple
    of the identity on the orthonormal columns of `subspace`, and is zero outside it.
    """
    pairs = [(s, y) for s, y in pairs if s @ y > 1e-6 * np.linalg.norm(s) * np.linalg.norm(y)]
    B = subspace @ subspace.T
    if not pairs:
        return 0 * B
    s, y = pairs[-1]
    B *= (s @ y) / max(s @ B @ s, 1e-300)
    for s, y in pairs:
        Bs = B @ s
        B += np.outer(y, y) / (s @ y) - np.outer(Bs, Bs) / max(s @ Bs, 1e-300)
    return B


def input_slopes(factorisation: Factorisation, position: Array, directions: Array) -> Array:
    """The derivative (d, k) of the simulator's inputs along the columns of `directions`."""
    n_inputs = factorisation.simulator.n_inputs
    _, rows = factorisation.pullback(np.tile(position, (n_inputs, 1)), np.eye(n_inputs))
    return np.nan_to_num(rows @ directions)


def felt_subspace(slopes: Array) -> Array:
    """Orthonormal columns that span the directions in which the inputs change, given `slopes`."""
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True)
    _, sizes, rows = np.linalg.svd(slopes / np.maximum(lengths, 1e-300), full_matrices=False)
    return rows[sizes > 1e-6].T
