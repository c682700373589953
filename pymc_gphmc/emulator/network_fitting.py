"""Fit a `Network` to all the runs, each weighted by how near its outputs are to the posterior's.

Runs far from the posterior count for little, but they teach the direction across a thin sheet.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.descent import descended
from pymc_gphmc.emulator.network import Basis, Network

_WIDTHS = 64, 64  # the units in each hidden layer
_N_RESIDUALS = 32  # the terms in a log-likelihood's sum of squares
_N_LEADING = 32  # the components that shape the hidden layers; the rest only use them
_N_STEPS = 450  # A network that starts from random weights takes twice as many.
_BATCH = 1500  # the most runs in one step
_RATE = 0.06
_DECAY = 1e-4  # the penalty on the squared hidden weights, beside the log of the squared error
_RIDGE = 1e-7  # the penalty on the squared coefficients, beside the mean squared error
_DEPTH = 5.0  # nats under the best run, beyond which a log-likelihood is compressed
_LARGEST = 1e6  # the largest value that is learnt, so that single precision does not overflow


class Examples(NamedTuple):
    """The runs as a network sees them: `features` (n, k), `components` (n, r) and `weights` (n,).

    If `is_loglik`, the only component is the log-likelihood in nats, less that of the best run.
    """

    features: Array
    components: Array
    weights: Array
    is_loglik: bool

    @classmethod
    def of(cls, features: Array, components: Array, is_loglik: bool) -> "Examples":
        """Return examples whose weights are even near the posterior, and fall steeply beyond it."""
        features = features.clip(-_LARGEST, _LARGEST)
        components = components.clip(-_LARGEST, _LARGEST)
        k = features.shape[1]
        if is_loglik:
            weights = (k + components.max() - components[:, 0]) ** -2.0
        else:
            weights = (k + np.sum(components**2, axis=1)) ** -1.5
        return cls(features, components, weights / weights.sum(), is_loglik)


def fit_network(examples: Examples, axes: Array, start: Network | None) -> Network:
    """Return a network fitted to the `examples`, from the weights of `start` if it is given.

    The weights move, and are penalised, as if they read the inputs `features @ axes`. Those inputs
    should not be whitened, as a hinge's direction is simple in the simulator's own inputs.
    """
    features, components, weights, is_loglik = examples
    rng = np.random.default_rng(len(features))
    scale = np.sqrt(weights @ (features @ axes) ** 2)
    axes = axes / np.where(scale > 0, scale, 1)
    X = (features @ axes).astype(np.float32)
    targets = components[:, :_N_LEADING].astype(np.float32)

    def gradients(matrices: list[Array]) -> list[Array]:
        rows = rng.permutation(len(X))[:_BATCH]
        basis = Basis.at(X[rows], matrices[: len(_WIDTHS)])
        by_head: list[Array] = []
        if is_loglik:
            by_values, *by_head = loglik_gradients(basis.values, targets[rows, 0], matrices[-1])
        else:
            by_values = projected_gradient(basis.values, targets[rows], weights[rows])
        pairs = zip(basis.pullback(by_values)[1], basis.layers, strict=True)
        hidden = [by @ basis.values[: W.shape[1]].T + 2 * _DECAY * W for by, W in pairs]
        return hidden + by_head

    if start is None:
        matrices = _random_matrices(X.shape[1], is_loglik, rng)
    else:
        head = [np.r_[start.coefficients, start.squares]] if is_loglik else []
        matrices = [*start.layers, *head]
        matrices = [reading(each, np.linalg.pinv(axes)) for each in matrices]
    matrices = [each.astype(np.float32) for each in matrices]
    matrices = descended(gradients, matrices, _N_STEPS * (1 if start else 2), _RATE)
    return _with_coefficients(examples, axes, [each.astype(float) for each in matrices])


def reading(weights: Array, change: Array, shift: Array | float = 0.0) -> Array:
    """Return `weights` rewritten to read x, given that they read the inputs x @ change + shift."""
    constant, linear, hidden = np.split(weights, [1, 1 + change.shape[1]], axis=1)
    offset = np.sum(linear * shift, axis=1, keepdims=True)
    return np.c_[constant + offset, linear @ change.T, hidden]


def _random_matrices(n_inputs: int, is_loglik: bool, rng: np.random.Generator) -> list[Array]:
    """Return random hidden layers and, for a log-likelihood, a random head."""
    heights = [*_WIDTHS, *[1 + _N_RESIDUALS] * is_loglik]
    widths = np.cumsum([1 + n_inputs, *_WIDTHS])
    return [rng.normal(0, n**-0.5, (m, n)) for m, n in zip(heights, widths, strict=False)]


def projected_gradient(values: Array, targets: Array, weights: Array) -> Array:
    """Return the gradient (p, n) of the log squared error by the basis functions' `values`.

    The coefficients are solved for, and so need no gradient. This is variable projection (Golub and
    Pereyra 1973).
    """
    coefficients = _ridge(values, targets, weights)[0].astype(values.dtype)
    errors = coefficients @ values - targets.T
    weighted = errors * (weights / weights.sum()).astype(values.dtype)
    loss = np.vdot(errors, weighted) + _RIDGE * np.vdot(coefficients, coefficients) + 1e-20
    return coefficients.T @ (2 / loss * weighted)


def loglik_gradients(values: Array, targets: Array, head: Array) -> tuple[Array, Array]:
    """Return the gradients of the log squared error, by the basis `values` and by the `head`.

    The head's first row gives a linear term, and the rest give residuals. Errors are measured on
    a scale that is logarithmic far below the best run, and count for less there.
    """
    terms = head @ values
    predicted = (terms[0] - np.sum(terms[1:] ** 2, axis=0) / 2) / _DEPTH
    errors = np.arcsinh(predicted) - np.arcsinh(targets / _DEPTH)
    weighted = errors / np.hypot(1, targets / _DEPTH)
    by_predicted = 2 * weighted / (weighted @ errors + 1e-20) / np.hypot(1, predicted) / _DEPTH
    terms[0] = -1
    by_terms = -terms * by_predicted
    return head.T @ by_terms, by_terms @ values.T


def _ridge(values: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """Return the coefficients (r, p) of a ridge regression, and the root of their precision."""
    root_weights = np.sqrt(weights / weights.sum())
    design = values * root_weights
    precision = design @ design.T
    precision[np.diag_indices_from(precision)] *= 1 + 1e-12
    precision[np.diag_indices_from(precision)] += _RIDGE
    root = cho_factor(precision, lower=True, check_finite=False)
    moments = design @ (targets * root_weights[:, None])
    return cho_solve(root, moments, check_finite=False).T, root[0]


def _with_coefficients(examples: Examples, axes: Array, matrices: list[Array]) -> Network:
    """Return the network that has these trained `matrices`, and coefficients from all the runs.

    Its errors are as large, on average over the runs, as its residuals.
    """
    features, components, weights, is_loglik = examples
    layers = matrices[: len(_WIDTHS)]
    values = Basis.at(features @ axes, layers).values
    squares = matrices[-1][1:] if is_loglik else np.zeros((0, len(values)))
    targets = components + np.sum((squares @ values) ** 2, axis=0)[:, None] / 2
    coefficients, root = _ridge(values, targets, weights)
    variance = weights @ np.sum((targets - (coefficients @ values).T) ** 2, axis=1)
    spread = solve_triangular(root, np.eye(len(root)), lower=True)
    spread *= np.sqrt(variance / (weights @ np.sum((spread @ values) ** 2, axis=0)))
    head = (reading(each, axes) for each in (coefficients, squares, spread))
    return Network([reading(each, axes) for each in layers], *head)
