"""Regress a target on a measurement, and judge the regression on draws that it has not seen.

The regression is a sum of ever rougher blocks of basis functions. Each block has a ridge penalty of
its own, and is kept only if it predicts held-out draws better. So a linear link costs one
coefficient, and noise gets none. Nearest neighbours then correct what is too sharp for the blocks.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import (
    OneHotEncoder,
    PolynomialFeatures,
    SplineTransformer,
    StandardScaler,
    normalize,
)
from sklearn.utils import gen_even_slices

from pymc_gphmc.common.types import Array

_FINE = 120  # about how many basis functions a nonlinear block has
_COARSE = 16  # the same, in a regression that only ranks candidates
_N_FOLDS = 5
_N_NEIGHBOURS = 6
_PENALTIES = np.array([1e-8, 1e-4, 1e-2, 0.3, 3, 30, 300])
_MAX_WIDTH = 64  # the most numbers of a measurement that the nonlinear blocks read
_N_LEADING = 2, 4, 6  # numbers of principal components that get radial functions of their own
_MAX_KNOTS = 32


class Fit(NamedTuple):
    """A regression's held-out `residuals` (n, m), and its `overfit`.

    The overfit is the amount by which the mean squared error on held-out draws exceeds that on the
    draws that were learnt from.
    """

    residuals: Array
    overfit: float


def regress(measured: Array, target: Array) -> Fit:
    """Return the regression of `target` (n, m) on `measured` (n, p)."""
    values, lost = summary(measured, target)
    residuals, overfit = _ridge(_blocks(values, _FINE, _N_LEADING), target)
    missed = _neighbours_mean(_scores(values), residuals)
    weight = np.sum(missed * residuals) / (np.sum(missed**2) or 1)
    return Fit(residuals - max(weight, 0) * missed, overfit + lost)


def rough_error(measured: Array, target: Array) -> float:
    """Return the held-out mean squared error of a quick regression, which serves for ranking."""
    residuals = _ridge(_blocks(summary(measured, target)[0], _COARSE), target).residuals
    return np.sum(residuals**2) / len(target)


def summary(measured: Array, target: Array) -> tuple[Array, float]:
    """Return the standardised columns of `measured` or, if they are too many, a few summaries.

    Those are the leading principal components, and the held-out linear prediction of `target`,
    which keeps whatever the other components tell in a straight line. The second result is that
    prediction's overfit.
    """
    measured = StandardScaler().fit_transform(measured)
    if measured.shape[1] <= _MAX_WIDTH:
        return measured, 0.0
    residuals, overfit = _ridge([measured], target)
    predicted = _components(target - residuals, _MAX_WIDTH // 4, whiten=True)
    leading = _components(measured, _MAX_WIDTH - predicted.shape[1])
    return np.c_[predicted, leading / leading[:, 0].std()], overfit


def _blocks(values: Array, size: int, n_leading: Sequence[int] = ()) -> Iterator[Array]:
    """Yield the blocks (n, k) of basis functions of `values` (n, p), the smoothest first.

    Some blocks read the whitened principal components, which show the small differences between
    similar measurements. Others read normal scores, which no skew or heavy tail can upset.
    """
    n, width = values.shape
    scores = _scores(values)
    yield values
    yield scores
    white = _components(values, math.isqrt(2 * size), whiten=True)
    yield PolynomialFeatures((2, 2), include_bias=False).fit_transform(white)
    yield _radial(scores, size)
    yield from (_radial(white[:, :k] / 2, size) for k in n_leading if k <= width)
    if sum(len(np.unique(column)) for column in values.T) <= size:
        yield OneHotEncoder(sparse_output=False).fit_transform(values)
    n_knots = np.clip(size // width, 3, _MAX_KNOTS)
    knots = ndtri(np.linspace(0.5 / n, 1 - 0.5 / n, n_knots))[:, None]
    splines = SplineTransformer(knots=knots, degree=2, extrapolation="continue")
    yield splines.fit_transform(scores.reshape(-1, 1)).reshape(n, -1)


def _radial(points: Array, size: int) -> Array:
    """Return up to `size` radial basis functions of `points` (n, p), which are of unit scale."""
    n, width = points.shape
    n_centres = min(12 * width**2, size, n)
    return Nystroem(gamma=1 / width, n_components=n_centres, random_state=0).fit_transform(points)


def _scores(values: Array) -> Array:
    """Return the normal scores of each column: the normal quantiles at the values' ranks."""
    return ndtri(rankdata(values, axis=0) / (len(values) + 1))


def _components(values: Array, n: int, *, whiten: bool = False) -> Array:
    """Return up to `n` leading principal components of `values`."""
    pca = PCA(min(n, *values.shape), whiten=whiten, svd_solver="covariance_eigh")
    return pca.fit_transform(values)


def _neighbours_mean(points: Array, values: Array) -> Array:
    """Return the mean of `values` over those of each point's nearest neighbours in other folds."""
    fold = np.arange(len(points)) * _N_FOLDS // len(points)
    graph = kneighbors_graph(points, _N_NEIGHBOURS).tocoo()
    graph.data *= fold[graph.row] != fold[graph.col]
    return normalize(graph, "l1") @ values


def _ridge(blocks: Iterable[Array], target: Array) -> Fit:
    """Return the ridge regression on those `blocks` that lower the held-out error, taken in turn.

    A fold is a stretch of consecutive draws, because a chain's neighbours give each other away.
    All folds and penalties share one Gram matrix, which `cross_val_predict` would form for each.
    """
    folds = [*gen_even_slices(len(target), _N_FOLDS)]
    design = np.ones((len(target), 1))
    penalties = np.zeros(1)
    [weights], [best] = _solutions(design, target, folds, penalties[None])
    for block in blocks:
        block = block - block.mean(axis=0)
        wider = np.c_[design, block / (np.sqrt(np.sum(block**2) / len(block)) or 1)]
        options = np.array([np.r_[penalties, np.full(block.shape[1], a)] for a in _PENALTIES])
        solutions, gains = _solutions(wider, target, folds, options)
        chosen = gains.argmax()
        # A block must gain more than one draw's squared error, or half of the useless ones would
        # stay.
        if gains[chosen] - best > (np.sum(target**2) - best) / len(target):
            design = wider
            penalties, weights, best = options[chosen], solutions[chosen], gains[chosen]
    predicted = [design[fold] @ each for fold, each in zip(folds, weights, strict=True)]
    residuals = target - np.concatenate(predicted)
    learnt = target - design @ weights.mean(axis=0)
    return Fit(residuals, max(np.sum(residuals**2 - learnt**2) / len(target), 0))


def _solutions(X: Array, y: Array, folds: list[slice], penalties: Array) -> tuple[Array, Array]:
    """Return the weights (a, fold, k, m) that are fitted without each fold, for `penalties` (a, k).

    The second result (a,) is the amount by which they lower the held-out sum of squares.
    """
    XX = np.array([X[fold].T @ X[fold] for fold in folds])
    Xy = np.array([X[fold].T @ y[fold] for fold in folds])
    ridges = penalties[:, None, None] * np.eye(X.shape[1])
    W = np.linalg.solve(XX.sum(axis=0) - XX + ridges, Xy.sum(axis=0) - Xy)
    return W, np.sum(W * (2 * Xy - XX @ W), axis=(1, 2, 3))
