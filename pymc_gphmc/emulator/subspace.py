"""Fit an expert for hundreds of inputs: linear in all of them, and nonlinear in a few directions.

This works because data inform only a few directions of a field (Cui et al. 2014; Constantine 2015).
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.expert import Expert, Hyperparameters
from pymc_gphmc.emulator.inputs import LOGARITHM, InputMap, plausible_kinds
from pymc_gphmc.emulator.outputs import Link, OutputMap
from pymc_gphmc.emulator.selection import least_harmful_links
from pymc_gphmc.emulator.trainer import Design, train
from pymc_gphmc.emulator.training import MAX_POINTS, ModeDraws, PosteriorSummary
from pymc_gphmc.emulator.training_set import TrainingSet
from pymc_gphmc.emulator.trend import Polynomial
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.runs.run import Runs

MAX_DENSE = 64
"""The most inputs for which a GP is nonlinear in all of them, since its trend is quadratic."""

MAX_EFFICIENT = 50
"""The most inputs in which such a GP learns quickly.

It replaces `MAX_DENSE` for a single output with a gradient, whose fit would hold only a hundred
runs, and take a minute.
"""

MAX_LEARNT = 2 * MAX_POINTS
"""The most runs that a subspace learns from. Until it has that many, it gains from every run."""

_MAX_ACTIVE = 20  # directions that gradients give, which are those along which the outputs bend
_ALIKE = 0.1  # the spread of the principal axes' log length scales, too many to tune one by one
_N_TUNING = 500  # runs on which the kernel is tuned


def needs_subspace(n_features: int, n_outputs: int, has_gradients: bool) -> bool:
    """Return whether there are too many features for a GP that is nonlinear in all of them."""
    return n_features > (MAX_EFFICIENT if has_gradients and n_outputs == 1 else MAX_DENSE)


def train_in_subspace(runs: Runs, posterior: PosteriorSummary, mode_draws: ModeDraws) -> Expert:
    """Return an expert with a trend in all the features, and a GP in a few directions.

    The trend is fitted first, and gives the directions. If the runs have no gradients, it is then
    fitted again with the GP's covariance.
    """
    rows, data = _training_set(runs, posterior, mode_draws.inputs)
    input_map, output_map = _maps(data)
    features = input_map(data.runs.inputs)
    y = output_map(data.outputs)
    draws = input_map(data.draws)
    if data.has_gradients:
        trend, bends = _trend_from_gradients(data, input_map, output_map)
        axes, spread = _active_axes(bends, draws), 1.0
    else:
        trend = Polynomial(_ridge_slopes(features, y, 1 / np.hypot(1, data.nugget)))
        axes, spread = _principal_axes(trend, draws), _ALIKE
    design = Design(replace(input_map, axes=axes), output_map, trend)
    gp = train(design, data.runs, data.nugget, n_tuning=_N_TUNING, spread=spread)
    if not data.has_gradients:
        trend = _refitted_trend(trend, gp, features, axes)
    radius = 1.5 * np.linalg.norm(features, axis=1).max()
    design = design._replace(trend=trend)
    hyper = Hyperparameters(design, gp.kernel_, rows, data.nugget, 0, radius, data.ceiling)
    return Expert.conditioned(hyper, runs)


def _training_set(
    runs: Runs, posterior: PosteriorSummary, draws: Array
) -> tuple[Array, TrainingSet]:
    """Return the rows of the good runs, newest first, and their training set.

    Runs whose log density is far below that of the latest runs get a nugget, as in any expert.
    """
    rows = np.flatnonzero(posterior.logp > -np.inf)[::-1][:MAX_LEARNT]
    logp = posterior.logp[rows]
    deficits = np.median(logp[:30]) - 2 * np.sqrt(posterior.n_parameters / 2) - logp
    runs = runs.take(rows)
    has_gradients = posterior.trusts_jacobians and runs[0].finite_jacobian is not None
    nugget = 0.1 * np.maximum(deficits, 0)
    return rows, TrainingSet(
        runs, draws, *posterior.loglik(rows, runs.outputs), deficits, nugget, has_gradients
    )


def _maps(data: TrainingSet) -> tuple[InputMap, OutputMap]:
    """Return the input map and the output map under which a linear fit has the least error.

    Either no input is logged, or every input is logged that can be.
    """
    inputs = data.runs.inputs
    weights = 1 / np.hypot(1, data.nugget)
    trials = []
    for kinds in np.unique(
        np.outer([0, LOGARITHM], plausible_kinds(data.draws, inputs)[LOGARITHM]), axis=0
    ):
        input_map = InputMap.standardising(kinds, data.draws)
        design = np.c_[np.ones(len(inputs)), input_map(inputs)] * weights[:, None]
        basis = np.linalg.qr(design[:, : max(1, len(inputs) // 2)])[0]

        def residuals(y: Array, basis: Array = basis) -> Array:
            return (y * weights[:, None] - basis @ (basis.T @ (y * weights[:, None])))[None]

        links, harm = least_harmful_links(data, residuals)
        trials.append((harm, input_map, links))
    _, input_map, links = min(trials, key=lambda trial: trial[0])
    return input_map, data.output_map(Link.of(links, data.outputs))


def _ridge_slopes(features: Array, y: Array, weights: Array) -> Array:
    """Return slopes (k, r) by ridge regression, repeated with features scaled by their effects.

    Generalised cross-validation chooses the penalty. The runs are read once, for their moments.
    """
    X, Y = (weights[:, None] * (a - np.average(a, 0, weights**2)) for a in (features, y))
    gram, moments = X.T @ X, X.T @ Y
    penalties = np.geomspace(1e-6, 1e4, 21)[:, None]
    scales = np.ones((X.shape[1], 1))
    for _ in range(3):
        sizes, axes = np.linalg.eigh(scales * gram * scales.T)
        rotated = axes.T @ (scales * moments)
        gains = 1 / (sizes.clip(0) + penalties)
        errors = np.sum(Y**2) - (gains + penalties * gains**2) @ np.sum(rotated**2, axis=1)
        n_spare = len(X) - 1 - gains @ sizes
        scores = np.where(n_spare > 1, errors / n_spare**2, np.inf)
        slopes = scales * (axes * gains[::-1][scores[::-1].argmin()] @ rotated)
        effects = np.linalg.norm(slopes, axis=1, keepdims=True)
        scales = effects / (effects.mean() + 1e-300) + 0.1
    return slopes


def _trend_from_gradients(
    data: TrainingSet, input_map: InputMap, output_map: OutputMap
) -> tuple[Polynomial, Array]:
    """Return a trend that fits the Jacobians, and the summed outer product of its residuals."""
    rows = [i for i, run in enumerate(data.runs) if run.finite_jacobian is not None]
    runs = data.runs.take(rows)
    weights = 1 / (1 + data.nugget[rows] ** 2)
    stretch = 1 / (np.diag(input_map.whiten) * input_map.warp.slope(runs.inputs) + 1e-300)
    jacobians = np.array([run.jacobian for run in runs]) * stretch[:, None]
    jacobians = output_map.push_forward(data.outputs[rows], jacobians)
    trend = Polynomial(np.average(jacobians, axis=0, weights=weights).T)
    rest = jacobians - trend.slopes.T
    if data.outputs.shape[1] == 1:
        features = input_map(runs.inputs)
        trend = _quadratic_trend(
            features, jacobians[:, 0], weights, np.sign(output_map.reduce.item())
        )
        rest = (jacobians[:, 0] - trend(features)[1](np.ones((len(rows), 1))))[:, None]
    rest = np.concatenate(rest * np.sqrt(weights)[:, None, None])
    return trend, rest.T @ rest


def _quadratic_trend(features: Array, gradients: Array, weights: Array, sign: float) -> Polynomial:
    """Return the quadratic trend whose gradient fits `gradients` by weighted least squares.

    The symmetric Hessian solves a Lyapunov equation. The fitted output is `sign` times a
    log-likelihood, which is constrained to be concave.
    """
    centre, mean = (np.average(each, axis=0, weights=weights) for each in (features, gradients))
    offsets = (features - centre) * weights[:, None] / weights.sum()
    variances, axes = np.linalg.eigh(offsets.T @ (features - centre))
    cross = axes.T @ offsets.T @ (gradients - mean) @ axes
    hessian = axes @ ((cross + cross.T) / (np.add.outer(variances, variances) + 1e-3)) @ axes.T
    curvatures, axes = np.linalg.eigh(hessian)
    # Walkers would climb without limit along any direction of positive curvature.
    hessian = axes * (sign * np.minimum(sign * curvatures, 0)) @ axes.T
    return Polynomial((mean - centre @ hessian)[:, None], hessian)


def _active_axes(bends: Array, draws: Array) -> Array:
    """Return the leading eigenvectors (k, j) of `bends` plus its diagonal, scaled to `draws`."""
    axes = _leading_eigenvectors(bends + np.diag(np.diag(bends)), _MAX_ACTIVE)
    return axes / ((draws @ axes).std(axis=0) + 1e-300)


def _principal_axes(trend: Polynomial, draws: Array) -> Array:
    """Return the principal axes (k, j) of `draws`, after weighting each feature by its slopes.

    The outputs bend most along inputs that matter and still vary. The slopes' own directions would
    miss that, as the data have left the least room along them.
    """
    weights = np.sqrt(np.linalg.norm(trend.slopes, axis=1))
    weighted = draws * (weights := weights / (weights.max() + 1e-300) + 1e-6)
    axes = weights[:, None] * _leading_eigenvectors(weighted.T @ weighted, MAX_DENSE)
    return axes / ((draws @ axes).std() + 1e-300)


def _leading_eigenvectors(matrix: Array, most: int) -> Array:
    sizes, axes = np.linalg.eigh(matrix)
    return axes[:, np.flatnonzero(sizes >= 1e-3 * sizes[-1])[::-1][:most]]


def _refitted_trend(trend: Polynomial, gp: GradientGPR, features: Array, axes: Array) -> Polynomial:
    """Return `trend` refitted by generalised least squares, with the GP's covariance.

    The nonlinear part of the outputs then no longer counts as noise.
    """
    design, rest = (solve_triangular(gp.L_, a, lower=True) for a in (features, gp.y_train_))
    prior = np.mean(trend.slopes**2, axis=1)
    precision = design.T @ design + np.diag(1 / (prior + 1e-3 * prior.mean() + 1e-300))
    change = np.linalg.solve(precision, design.T @ rest)
    own = gp.predict_gradient(features[:100] @ axes).mean(axis=0)
    return Polynomial(trend.slopes + change + axes @ own.T)
