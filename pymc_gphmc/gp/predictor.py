"""A Gaussian process's mean and its gradient, cheap enough to call inside leapfrog."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.gp.posterior import Posterior
from pymc_gphmc.gp.radial import radial


def padded(arrays: Sequence[Array]) -> Array:
    """Return arrays of different shapes stacked on a new first axis, padded with trailing zeros."""
    stack = np.zeros((len(arrays), *np.max([each.shape for each in arrays], axis=0).astype(int)))
    for layer, each in enumerate(arrays):
        stack[layer, ...][tuple(map(slice, each.shape))] = each
    return stack


class Predictor(NamedTuple):
    """A GP's posterior mean, as a quadratic plus a weighted sum of kernels and their slopes.

    Nothing is validated, and a row of X that is not finite gives NaN. In a predictor made by
    `stacked`, all arrays have one more leading axis.

    Attributes
    ----------
    centres : ndarray of shape (n, d)
        The training points, of which those with a gradient come first.
    precision : ndarray of shape (d,)
        Inverse squared length scales.
    matern : ndarray of shape ()
        Whether the kernel is Matérn 5/2 rather than squared-exponential.
    weights : ndarray of shape (n, r)
        The weight of each centre's kernel in each output.
    slopes : ndarray of shape (g, 1 + d, r)
        For each of the first g centres, a linear function of x that multiplies the kernel's
        derivative f1 (see `radial`).
    trend : ndarray of shape (1 + d, 1 + d, r)
        A symmetric quadratic form in (1, x).
    """

    centres: Array
    precision: Array
    matern: Array
    weights: Array
    slopes: Array
    trend: Array

    @classmethod
    def from_expansion(cls, centres: Array, weights: Array, length_scale: float) -> Self:
        """Return the predictor sum_j weights[j] exp(-|x - centres[j]|^2 / (2 length_scale^2))."""
        d = centres.shape[1]
        zeros = np.zeros((1 + d, 1 + d, weights.shape[1]))
        return cls(
            centres, np.full(d, length_scale**-2.0), np.array(False), weights, zeros[:0], zeros
        )

    @classmethod
    def from_posterior(cls, posterior: Posterior) -> Self:
        """Return the predictor of a posterior's mean, with the trend as polynomial coefficients."""
        prior = posterior.prior
        locations = posterior.data.locations
        order = np.argsort(~locations.has_gradient, kind="stable")
        X = locations.X[order]
        values, slopes = (posterior.alpha[rows] for rows in locations.rows)
        values = values[order]
        given = X[: len(slopes)]
        a0, a1, a2 = prior.polynomial
        trend = np.empty((1 + X.shape[1], 1 + X.shape[1], values.shape[1]))
        trend[0, 0] = a0 * values.sum(axis=0)
        trend[0, 1:] = trend[1:, 0] = a1 / 2 * (X.T @ values + slopes.sum(axis=0))
        crossed = np.tensordot(given.T, slopes, 1)
        squares = np.array([(X.T * column) @ values for column in X.T])
        trend[1:, 1:] = a2 * (squares + crossed + crossed.swapaxes(0, 1))
        slopes = prior.constant_value * prior.precision[:, None] * slopes
        slopes = np.concatenate([-given[:, None] @ slopes, slopes], axis=1)
        weights = prior.constant_value * values
        X = np.asfortranarray(X)  # `radial` would otherwise copy it at every prediction.
        return cls(X, prior.precision, np.array(prior.matern), weights, slopes, trend)

    @classmethod
    def stacked(cls, predictors: Sequence[Self]) -> Self:
        """Return one predictor that evaluates all of these, which must have equally many inputs."""
        return cls._make(map(padded, zip(*predictors, strict=True)))

    def mean(self, X: Array) -> Array:
        """Return the mean (B, r) at X (B, d)."""
        return self(X)[0]

    def __call__(self, X: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the mean (B, r) at X (B, d), and its pullback.

        The pullback maps a cotangent (B, r) to the gradient (B, d) of sum(cotangent * mean).
        """
        *stack, g, size, r = self.slopes.shape
        X = np.where(np.isfinite(X), X, np.nan)
        f = radial(X, self.centres, self.precision, self.matern, 3 if g else 2)
        affine = np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)
        slopes = self.slopes.reshape(*stack, g, size * r)
        from_trend = affine @ self.trend.reshape(*stack, size, size * r)
        linear = from_trend + f[1][..., :g] @ slopes if g else from_trend
        shape = *affine.shape, r

        def pullback(cotangent: Array) -> Array:
            by_centre = cotangent @ self.weights.mT
            by_centre *= f[1]
            if g:
                products = (affine[..., None] * cotangent[..., None, :]).reshape(from_trend.shape)
                by_centre[..., :g] += f[2][..., :g] * (products @ slopes.mT)
            towards = by_centre @ self.centres - by_centre.sum(axis=-1, keepdims=True) * X
            direct = np.einsum("...dr,...r->...d", (linear + from_trend).reshape(shape), cotangent)
            return self.precision[..., None, :] * towards + direct[..., 1:]

        polynomial = np.einsum("...dr,...d->...r", linear.reshape(shape), affine)
        return f[0] @ self.weights + polynomial, pullback
