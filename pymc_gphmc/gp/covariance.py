"""Prior covariance of a function's values and gradients, and its hyperparameter derivatives.

The kernel is k(x, y) = c f0(s) + p(x.y), with f0, f1, ... from `radial` and p a polynomial.
With w = 1 / length_scale^2 and u = w (x - y), differentiating it gives (Rasmussen and
Williams 2006, section 9.4)

    dk/dy_b       =  c f1 u_b + p' x_b
    dk/dx_a       = -c f1 u_a + p' y_a
    d2k/dx_a dy_b = (c f1 w_a + p') [a = b] - c f2 u_a u_b + p'' y_a x_b
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.gp.radial import radial


class Locations(NamedTuple):
    """Points, and whether the gradient is observed at each as well as the value.

    In a covariance matrix, each point has a row for its value, followed by any for its gradient.
    """

    X: Array
    has_gradient: Array

    @classmethod
    def at(cls, X: Array, *, gradients: bool = False) -> Self:
        """Return locations with a value at every point, and a gradient at all points or none."""
        return cls(X, np.full(len(X), gradients))

    @property
    def sizes(self) -> Array:
        """Return the number of rows (n,) that each point has in a covariance matrix."""
        return 1 + self.X.shape[1] * self.has_gradient

    @property
    def rows(self) -> tuple[Array, Array]:
        """Return the row indices of the values (n,) and of the gradients (g, d)."""
        values = np.cumsum(self.sizes) - self.sizes
        return values, values[self.has_gradient, None] + 1 + np.arange(self.X.shape[1])


@dataclass(frozen=True, eq=False)
class PriorCovariance:
    """A GP's prior covariance, with hyperparameters as plain numbers under scikit-learn's names."""

    length_scale: Array
    matern: bool = False
    constant_value: float = 1.0
    noise_level: float = 0.0
    amplitudes: tuple[float, ...] = ()

    @property
    def precision(self) -> Array:
        """Return the inverse squared length scale of each input."""
        return self.length_scale**-2.0

    @property
    def polynomial(self) -> Array:
        """Return the three coefficients of the polynomial p, with zeros beyond its degree."""
        return np.array([*self.amplitudes, 0.0, 0.0, 0.0][:3])

    def covariance(self, rows: Locations, columns: Locations) -> Array:
        """Return the noise-free covariance between the observations at two sets of locations."""
        X, left = rows
        Y, right = columns
        w = self.precision
        a0, a1, a2 = self.polynomial
        has_gradients = bool(left.any() or right.any())
        f = radial(X, Y, w, self.matern, 2 + has_gradients)
        t = X @ Y.T
        values = self.constant_value * f[0] + a0 + t * (a1 + a2 * t)
        if not has_gradients:
            return values
        f1, f2 = self.constant_value * f[1:]
        p1 = a1 + 2 * a2 * t
        row, row_slopes = rows.rows
        column, column_slopes = columns.rows
        K = np.empty((rows.sizes.sum(), columns.sizes.sum()))
        K[row[:, None], column] = values
        u = self._offsets(X, Y[right])
        by_y = f1[:, right, None] * u + p1[:, right, None] * X[:, None]
        K[row[:, None, None], column_slopes] = by_y
        by_x = p1[left, :, None] * Y - f1[left, :, None] * self._offsets(X[left], Y)
        K[row_slopes[:, None], column[:, None]] = by_x
        u = u[left]
        f1, f2, p1 = (each[left][:, right, None] for each in (f1, f2, p1))
        for a, weight in enumerate(w):
            block = 2 * a2 * Y[right, a, None] * X[left, None] - f2 * u[..., [a]] * u
            block[..., [a]] += f1 * weight + p1
            K[row_slopes[:, a, None, None], column_slopes] = block
        return K

    def variance(self, X: Array) -> Array:
        """Return the variance (n,) of the function at each point."""
        return self.constant_value + np.polyval(self.polynomial[::-1], np.sum(X**2, axis=1))

    def variance_gradient(self, X: Array) -> Array:
        """Return the gradient (n, d) of `variance`."""
        _, a1, a2 = self.polynomial
        return 2 * X * (a1 + 2 * a2 * np.sum(X**2, axis=1, keepdims=True))

    def weighted_gradient(self, X: Array, locations: Locations, W: Array) -> Array:
        """Return the gradient (B, d) of covariance(X[i], locations) . W[i] by each X[i]."""
        Y, given = locations
        _, a1, a2 = self.polynomial
        _, f1, f2 = self.constant_value * radial(X, Y, self.precision, self.matern, 3)
        p1 = a1 + 2 * a2 * X @ Y.T
        values, slopes = (W[:, rows] for rows in locations.rows)
        on_u = values * f1
        on_u[:, given] += f2[:, given] * np.sum(slopes * self._offsets(X, Y[given]), axis=2)
        on_y = values * p1
        on_y[:, given] += 2 * a2 * np.einsum("ijb,ib->ij", slopes, X)
        direct = np.sum(slopes * (f1[:, given, None] * self.precision + p1[:, given, None]), axis=1)
        return direct + on_y @ Y + self.precision * (on_u @ Y - on_u.sum(axis=1, keepdims=True) * X)

    def contract(self, W: Array, locations: Locations) -> dict[str, Array]:
        """Return the derivative of sum(W * K) by each log hyperparameter, for lower-triangular W.

        K is the covariance of the `locations`, with the white noise. No derivative of K is ever
        stored.
        """
        X, given = locations
        w = self.precision
        f = radial(X, X, w, self.matern, 4 if given.any() else 2)
        t = X @ X.T
        by_term = np.zeros(4)  # for the terms f0, 1, x.y and (x.y)^2
        by_scale = np.zeros(len(w))
        by_distance = np.zeros_like(t)
        on_values = W
        if given.any():
            values, slopes = locations.rows
            on_values = W[values[:, None], values]
            S = W + W.T
            mixed = S[values[:, None, None], slopes]  # (n, g, d), for both dk/dx and dk/dy
            both = S[slopes[:, None, :, None], slopes[:, None]] / 2  # (g, g, d, d)
            diagonal = np.einsum("ijaa->ija", both)
            u = self._offsets(X, X[given])
            shares = mixed * u
            shares[given] += diagonal * w
            on_f1 = shares.sum(axis=2)
            on_p1 = np.einsum("ijb,ib->ij", mixed, X)
            on_p1[given] += diagonal.sum(axis=2)
            bends = np.zeros_like(u)
            bends[given] = u[given] * np.einsum("ijab,ijb->ija", both, u[given])
            on_f2 = -bends.sum(axis=2)
            on_p2 = np.sum(np.einsum("ijab,ib->ija", both, X[given]) * X[given])
            _, f1, f2, f3 = f[:, :, given]
            by_scale += np.tensordot(4 * f2, bends) - np.tensordot(2 * f1, shares)
            by_distance[:, given] = on_f1 * f2 + on_f2 * f3
            by_term[0] = np.sum(on_f1 * f1 + on_f2 * f2)
            by_term[2:] = on_p1.sum(), 2 * (np.sum(on_p1 * t[:, given]) + on_p2)
        by_distance += on_values * f[1]
        np.fill_diagonal(by_distance, 0)
        centred = X - X.mean(axis=0)
        squares = (by_distance.sum(axis=0) + by_distance.sum(axis=1)) @ centred**2
        by_scale += w * (squares - 2 * np.sum(centred * (by_distance @ centred), axis=0))
        weighted = on_values * t
        by_term += np.vdot(on_values, f[0]), on_values.sum(), weighted.sum(), np.vdot(weighted, t)
        return {
            "constant_value": self.constant_value * by_term[:1],
            "length_scale": self.constant_value * by_scale,
            "noise_level": self.noise_level * np.trace(W)[None],
            "amplitudes": (self.polynomial * by_term[1:])[: len(self.amplitudes)],
        }

    def _offsets(self, X: Array, Y: Array) -> Array:
        """Return u = w (x - y) for each pair of rows, with the shape (len(X), len(Y), d)."""
        return self.precision * (X[:, None] - Y)
