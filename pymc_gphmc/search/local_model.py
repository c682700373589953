"""Local models: the log density near one run, with a cheap fit in place of the simulator.

Predictions are regressed on the runs nearby, as in the cluster Gauss-Newton method (Aoki et al.
2020), here by a cubic spline (Wild, Regis and Shoemaker 2008). A log-likelihood is modelled by
BFGS, from its gradient or from finite differences.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.outputs import imputed
from pymc_gphmc.mcmc.target import zero_if_undefined
from pymc_gphmc.posterior.evaluations import Evaluation
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.state.prior import Prior

_DIFFERENCE = 1e-4  # the step, in prior deviations, of the finite differences for the Hessian
_DAMPINGS = np.r_[1e-12, np.geomspace(1e-3, 1e2, 11)]  # in units of gradient norm / radius
_MOST_CURVATURE = 1e22  # Draws from a narrower normal would all round to its centre.
_N_NEWTON = 6  # the most Newton iterations for one step
_NEIGHBOURS_PER_FEATURE = 10
_SMOOTHING = 0.3  # the weight of the spline's nugget, which grows with distance from the centre
_EXPLOSIVE = 100.0  # the multiple of the usual slope beyond which a run is an outlier


class Spline(NamedTuple):
    """A linear function of offsets (B, d) plus cubic radial terms at `knots`, zero at zero."""

    slopes: Array  # (d, m)
    knots: Array  # (n, d)
    weights: Array  # (n, m)

    @classmethod
    def linear(cls, slopes: Array) -> Self:
        return cls(slopes, np.zeros((0, slopes.shape[0])), np.zeros((0, slopes.shape[1])))

    @classmethod
    def fit(cls, knots: Array, values: Array, weights: Array) -> Self:
        """Return a smoothing spline that follows `values` most closely at the knots near zero.

        A knot with a small weight, from 0 to 1, is followed less.
        """
        n, d = knots.shape
        unit = np.median(np.linalg.norm(knots, axis=1)) or 1.0
        X = knots / unit
        nugget = _SMOOTHING * np.linalg.norm(X, axis=1) ** 4
        K = np.outer(weights, weights) * cdist(X, X) ** 3 + np.diag(nugget)
        P = weights[:, None] * np.c_[np.ones(n), X]
        system = np.block([[K, P], [P.T, np.zeros((d + 1, d + 1))]])
        inverse = np.linalg.pinv(system, rcond=1e-13, hermitian=True)
        solution = inverse[:, :n] @ (weights[:, None] * values)
        return cls(solution[n + 1 :] / unit, knots, weights[:, None] * solution[:n] / unit**3)

    def __call__(self, offsets: Array) -> Array:
        radial = cdist(offsets, self.knots) ** 3 - np.linalg.norm(self.knots, axis=1) ** 3
        return offsets @ self.slopes + radial @ self.weights

    def pullback(self, offsets: Array, by_values: Array) -> Array:
        """Return gradients with respect to the offsets (B, d), from those for values (B, m)."""
        pulls = 3 * cdist(offsets, self.knots) * (by_values @ self.weights.T)
        return by_values @ self.slopes.T + pulls.sum(axis=1)[:, None] * offsets - pulls @ self.knots

    def tangent(self) -> Self:
        """Return the linear function that is tangent to the spline at zero."""
        pulls = 3 * np.linalg.norm(self.knots, axis=1, keepdims=True) * self.knots
        return self.linear(self.slopes - pulls.T @ self.weights)


@dataclass(frozen=True)
class LocalModel:
    """The log density near `centre`, with only the simulator approximated.

    A step leads to the position `centre.position + prior.basis @ step`. The spline `change` gives
    the change in the outputs, or in their logarithms if `in_logs`, as a function of the change in
    the features. A log-likelihood has no residuals to give it curvature, so its `curvature` (d, d)
    in the features is a separate term.
    """

    prior: Prior
    centre: Evaluation
    change: Spline
    in_logs: bool = False
    curvature: Array | float = 0.0

    def positions(self, steps: Array) -> Array:
        return self.centre.position + steps @ self.prior.basis.T

    def __call__(self, steps: Array) -> tuple[Array, Array]:
        """Return the log density (B,) and its gradient (B, k) after `steps` (B, k)."""
        return self.at(self.positions(steps))

    def at(self, positions: Array) -> tuple[Array, Array]:
        """Return the log density (B,) at `positions`, and its gradient (B, k) in step units."""
        prior = self.prior
        inputs, log_prior = prior.factorisation.before(positions)
        offsets = prior.features(inputs) - prior.features(self.centre.inputs)
        change = self.change(offsets)
        start = self.centre.outputs
        outputs = start * np.exp(change) if self.in_logs else start + change
        loglik, direct, by_outputs = prior.factorisation.after(positions, outputs)
        by_change = np.nan_to_num(by_outputs * outputs) if self.in_logs else by_outputs
        pull = np.dot(offsets, self.curvature)
        by_inputs = (self.change.pullback(offsets, by_change) - pull) * prior.feature_slopes(inputs)
        gradient = sum(prior.factorisation.pullback(positions, by_inputs), direct)
        logp = log_prior + loglik - np.sum(pull * offsets, axis=1) / 2
        return zero_if_undefined(logp), gradient @ prior.basis

    def linearised(self) -> Self:
        """Return the Gauss-Newton model, as a spline's curvature is too rough to give a width."""
        return replace(self, change=self.change.tangent())

    def expand(self, step: Array) -> tuple[Array, Array, Array]:
        """Return the gradient at `step`, and the Hessian's absolute eigenvalues and its axes."""
        _, gradients = self(step + _DIFFERENCE * np.eye(len(step) + 1, len(step), -1))
        gradients = np.nan_to_num(gradients, posinf=0, neginf=0).clip(-1e100, 1e100)
        hessian = (gradients[0] - gradients[1:]) / _DIFFERENCE
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        return gradients[0], np.abs(curvatures), axes

    def factor(self, step: Array, radius: float) -> Array:
        """Return a square root (D, k) of the covariance of the Laplace approximation at `step`.

        A flat direction gets a standard deviation of about three times `radius`, or three prior
        deviations if that is more.
        """
        _, curvatures, axes = self.linearised().expand(step)
        curvatures = np.minimum(curvatures, _MOST_CURVATURE) + 0.1 / max(1.0, radius) ** 2
        return self.prior.basis @ axes / np.sqrt(curvatures)

    def best_level(self) -> tuple[Array, float]:
        """Return the best position that differs in one ordered integer alone, and its gain."""
        here = self.centre.position
        others = self.prior.other_levels(here)
        others = others[(others == here)[:, self.prior.factorisation.categorical].all(axis=1)]
        if not len(others):
            return here, -np.inf
        logp = self.at(others)[0]
        return others[logp.argmax()], float(logp.max() - self.centre.logp)

    def best_step(self, radius: float) -> tuple[Array, float]:
        """Return the best step within `radius` that damped Newton steps find, and its gain."""
        step = np.zeros(self.prior.basis.shape[1])
        gain = 0.0
        for _ in range(_N_NEWTON):
            gradient, curvatures, axes = self.expand(step)
            damping = _DAMPINGS[:, None] * (np.linalg.norm(gradient) / radius + 1e-100)
            trials = step + (gradient @ axes / (curvatures + damping)) @ axes.T
            trials /= np.maximum(1, np.linalg.norm(trials, axis=1, keepdims=True) / radius)
            gains = self(trials)[0] - self.centre.logp
            progress = gains.max() - gain
            if progress > 0:
                step = trials[gains.argmax()]
                gain = float(gains.max())
            if not progress > 0.01:
                break
        return step, gain


def has_residuals(prior: Prior, centre: Evaluation) -> bool:
    """Return whether the log density is nonlinear in the outputs, as it is for predictions.

    Outputs that are log-likelihoods are only added up.
    """
    outputs = centre.outputs * np.array([[1.0], [0.99]]) + np.array([[0.0], [1e-3]])
    slopes = prior.factorisation.after(np.tile(centre.position, (2, 1)), outputs)[2]
    return not np.array_equal(*slopes)


def jacobian_slopes(prior: Prior, centre: Evaluation) -> Array:
    """Return the derivatives (d, m) of the outputs in the features, from the run's Jacobian."""
    assert centre.jacobian is not None
    return (centre.jacobian / prior.feature_slopes(centre.inputs)).T


@np.errstate(all="ignore")
def regression_model(
    prior: Prior, centre: Evaluation, runs: Runs, *, has_jacobian: bool
) -> LocalModel:
    """Return the local model that fits the good `runs` near `centre`, or uses its Jacobian.

    The outputs are modelled on a log scale if they are closer to linear there.
    """
    assert centre.run is not None
    offsets = prior.features(runs.inputs) - prior.features(centre.inputs)
    distances = np.linalg.norm(offsets, axis=1)
    nearest = np.argsort(distances)[: _NEIGHBOURS_PER_FEATURE * (prior.n_features + 1)]
    outputs = imputed(Runs([centre.run, *runs.take(nearest)]).outputs)
    effects = np.abs(outputs[1:] - outputs[0]) @ np.abs(by_outputs(prior, centre))
    trust = _robust_weights(effects, distances[nearest], prior.n_features)
    weights = np.nan_to_num(distances[nearest] ** -2 * trust, posinf=0)[:, None]
    design = weights * offsets[nearest]

    def changes(in_logs: bool) -> Array:
        return np.log(outputs[1:] / outputs[0]) if in_logs else outputs[1:] - outputs[0]

    def unexplained(in_logs: bool) -> float:
        y = weights * changes(in_logs)
        rest = y - design @ np.linalg.lstsq(design, y, rcond=1e-8)[0]
        return np.nansum(np.sum(rest**2, axis=0) / np.sum(y**2, axis=0))

    in_logs = bool((outputs > 0).all() and unexplained(True) < unexplained(False))
    if has_jacobian:
        change = Spline.linear(jacobian_slopes(prior, centre) / (outputs[0] if in_logs else 1))
    else:
        change = Spline.fit(offsets[nearest], changes(in_logs), trust)
    return LocalModel(prior, centre, change, in_logs)


def _robust_weights(effects: Array, distances: Array, n_features: int) -> Array:
    """Return weights that are 1, except for runs whose outputs have exploded.

    `effects` says how far each run's outputs are from the centre's. Most of the runs may have
    exploded, so the usual slope is taken from just enough of the gentlest to fix a linear fit.
    """
    slopes = np.nan_to_num(effects / distances)
    moved = np.sort(slopes[slopes > 0])
    usual = moved[min(2 * n_features, len(moved) // 2)] if len(moved) else 1.0
    return 1 / np.maximum(1, slopes / (_EXPLOSIVE * usual)) ** 2


def quasi_newton(
    prior: Prior, centre: Evaluation, path: Array, gradients: Array, deficit: float
) -> LocalModel:
    """Return the local model of a log-likelihood, from `gradients` (n, d) along a `path`.

    The path is in features. The curvature is that of limited-memory BFGS (Nocedal and Wright 2006,
    section 7.2). Until a step has shown any curvature, it is Polyak's guess: that of an isotropic
    quadratic whose maximum lies `deficit` nats higher.
    """
    pairs = zip(np.diff(path, axis=0), -np.diff(gradients, axis=0), strict=True)
    concave = [(s, y) for s, y in pairs if s @ y > 1e-6 * np.linalg.norm(s) * np.linalg.norm(y)]
    B = np.eye(path.shape[1]) * (gradients[-1] @ gradients[-1]) / (2 * deficit)
    if concave:
        s, y = concave[-1]
        np.fill_diagonal(B, (s @ y) / (s @ s))
    for s, y in concave[-2 * prior.n_features - 2 :]:
        Bs = B @ s
        B += np.outer(y, y) / (s @ y) - np.outer(Bs, Bs) / max(s @ Bs, 1e-300)
    weights = by_outputs(prior, centre)
    slopes = np.outer(gradients[-1], weights / (weights @ weights + 1e-300))
    return LocalModel(prior, centre, Spline.linear(slopes), curvature=B)


def by_outputs(prior: Prior, centre: Evaluation) -> Array:
    """Return the gradient (m,) of the log density with respect to the outputs, at `centre`."""
    return prior.factorisation.after(centre.position[None], centre.outputs[None])[2][0]
