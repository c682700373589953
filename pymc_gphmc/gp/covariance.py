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

from pymc_gphmc._types import Array
from pymc_gphmc.gp.radial import compiled, inner, radial


class Sites(NamedTuple):
    """Points, and the rows that each takes in a covariance matrix: value, then any gradient."""

    X: Array
    has_gradient: Array

    @classmethod
    def at(cls, X: Array, *, gradients: bool = False) -> Self:
        """Take the same quantities at every point."""
        return cls(X, np.full(len(X), gradients))

    @property
    def sizes(self) -> Array:
        """The number of rows of each point."""
        return 1 + self.X.shape[1] * self.has_gradient

    @property
    def offsets(self) -> Array:
        """The first row of each point, followed by the number of rows."""
        return np.concatenate([[0], np.cumsum(self.sizes)])


@dataclass(frozen=True, eq=False)
class Prior:
    """A kernel's hyperparameters as plain numbers, under their scikit-learn names."""

    length_scale: Array
    matern: bool = False
    constant_value: float = 1.0
    noise_level: float = 0.0
    amplitudes: tuple[float, ...] = ()

    @property
    def precision(self) -> Array:
        """The inverse squared length scale of each input."""
        return self.length_scale**-2.0

    @property
    def polynomial(self) -> Array:
        """The three coefficients of p, zero beyond the trend's degree."""
        return np.array([*self.amplitudes, 0.0, 0.0, 0.0][:3])

    def covariance(self, rows: Sites, columns: Sites | None = None) -> Array:
        """Return the noise-free covariance; without `columns`, only its lower triangle is valid."""
        lower, columns = columns is None, columns or rows
        K = np.zeros((rows.sizes.sum(), columns.sizes.sum()))
        X, centres = _writable(rows.X), _writable(columns.X.T)
        _fill(K, lower, X, rows.offsets, centres, columns.offsets, *self._numbers())
        return K

    def variance(self, X: Array) -> Array:
        """Return the variance (n,) of the function at each point."""
        return self.constant_value + np.polyval(self.polynomial[::-1], np.sum(X**2, axis=1))

    def variance_gradient(self, X: Array) -> Array:
        """Return the gradient (n, d) of `variance`."""
        _, a1, a2 = self.polynomial
        return 2 * X * (a1 + 2 * a2 * np.sum(X**2, axis=1, keepdims=True))

    def weighted_gradient(self, X: Array, sites: Sites, W: Array) -> Array:
        """Return the gradient (k, d) by each X[i] of covariance(X[i], sites) . W[i]."""
        return _pull(W, _writable(X), _writable(sites.X.T), sites.offsets, *self._numbers())

    def contract(self, W: Array, sites: Sites) -> dict[str, Array]:
        """Differentiate sum(W * K) by each log hyperparameter, for lower-triangular W.

        K includes the white noise. No derivative of K is ever stored.
        """
        X, centres = _writable(sites.X), _writable(sites.X.T)
        by_term, by_scale = np.zeros(4), np.zeros(X.shape[1])
        _contract(W, X, centres, sites.offsets, self.precision, self.matern, by_term, by_scale)
        return {
            "constant_value": self.constant_value * by_term[:1],
            "length_scale": self.constant_value * by_scale,
            "noise_level": self.noise_level * np.trace(W)[None],
            "amplitudes": (self.polynomial * by_term[1:])[: len(self.amplitudes)],
        }

    def _numbers(self) -> tuple[Array, bool, float, Array]:
        return self.precision, self.matern, self.constant_value, self.polynomial


def _writable(X: Array) -> Array:
    """Copy to the one array type that the loops are compiled for."""
    return np.array(X, dtype=np.float64, order="C")


@inner
def _dot_products(x: Array, centres: Array, n: int, t: Array) -> None:
    """Set t[j] = x . centres[:, j] for j < n."""
    for j in range(n):
        t[j] = 0.0
    for k in range(len(x)):
        coordinate = x[k]
        for j in range(n):
            t[j] += coordinate * centres[k, j]


@compiled
def _fill(
    K: Array,
    lower: bool,
    X: Array,
    rows: Array,
    centres: Array,
    columns: Array,
    w: Array,
    matern: bool,
    c: float,
    p: Array,
) -> None:
    """Write the block of each pair of points, by the module's formulas."""
    d, n = centres.shape
    f, t, u = np.empty((4, n)), np.empty(n), np.empty(d)
    for i in range(len(X)):
        x, row, height = X[i], rows[i] + 1, rows[i + 1] - rows[i] - 1
        stop = i + 1 if lower else n
        radial(x, centres, stop, w, matern, f)
        _dot_products(x, centres, stop, t)
        for j in range(stop):
            column, width = columns[j] + 1, columns[j + 1] - columns[j] - 1
            K[row - 1, column - 1] = c * f[0, j] + p[0] + t[j] * (p[1] + t[j] * p[2])
            if height + width == 0:
                continue
            f1, f2, p1, p2 = c * f[1, j], c * f[2, j], p[1] + 2 * p[2] * t[j], 2 * p[2]
            for k in range(d):
                u[k] = w[k] * (x[k] - centres[k, j])
            for b in range(width):
                K[row - 1, column + b] = f1 * u[b] + p1 * x[b]
            for a in range(height):
                K[row + a, column - 1] = p1 * centres[a, j] - f1 * u[a]
                for b in range(width):
                    K[row + a, column + b] = p2 * centres[a, j] * x[b] - f2 * u[a] * u[b]
                if width:
                    K[row + a, column + a] += f1 * w[a] + p1


@compiled
def _pull(
    W: Array, X: Array, centres: Array, offsets: Array, w: Array, matern: bool, c: float, p: Array
) -> Array:
    """Sum each point's gradient rows against its row of W, without storing them."""
    d, n = centres.shape
    f, t, out = np.empty((4, n)), np.empty(n), np.zeros(X.shape)
    on_u, on_y = np.empty(n), np.empty(n)
    for i in range(len(X)):
        x = X[i]
        radial(x, centres, n, w, matern, f)
        _dot_products(x, centres, n, t)
        for j in range(n):
            column, f1, p1 = offsets[j], c * f[1, j], p[1] + 2 * p[2] * t[j]
            on_u[j], on_y[j] = W[i, column] * f1, W[i, column] * p1
            for b in range(offsets[j + 1] - column - 1):
                weight = W[i, column + 1 + b]
                on_u[j] += weight * c * f[2, j] * w[b] * (x[b] - centres[b, j])
                on_y[j] += weight * 2 * p[2] * x[b]
                out[i, b] += weight * (f1 * w[b] + p1)
        for a in range(d):
            total = 0.0
            for j in range(n):
                total += on_y[j] * centres[a, j] - on_u[j] * w[a] * (x[a] - centres[a, j])
            out[i, a] += total
    return out


@compiled
def _contract(
    W: Array,
    X: Array,
    centres: Array,
    offsets: Array,
    w: Array,
    matern: bool,
    by_term: Array,
    by_scale: Array,
) -> None:
    """Sum W against the terms f0, 1, x.y and (x.y)^2, and against df0/dlog(length_scale)."""
    d, n = centres.shape
    f, t, u, by_distance = np.empty((4, n)), np.empty(n), np.empty(d), np.empty(n)
    for i in range(n):
        x, row, height = X[i], offsets[i] + 1, offsets[i + 1] - offsets[i] - 1
        radial(x, centres, i + 1, w, matern, f)
        _dot_products(x, centres, i + 1, t)
        for j in range(i + 1):
            column, width = offsets[j] + 1, offsets[j + 1] - offsets[j] - 1
            # What multiplies f0 (and p), f1, f2, p' and p'' in this block's share of the sum.
            on_f0, on_f1, on_f2, on_p1, on_p2 = W[row - 1, column - 1], 0.0, 0.0, 0.0, 0.0
            for k in range(d if height + width else 0):
                u[k] = w[k] * (x[k] - centres[k, j])
            for k in range(d if height + width else 0):
                right = W[row - 1, column + k] if width else 0.0
                below = W[row + k, column - 1] if height else 0.0
                diagonal = W[row + k, column + k] if height * width else 0.0
                share = (right - below) * u[k] + diagonal * w[k]
                on_f1 += share
                on_p1 += right * x[k] + below * X[j, k] + diagonal
                by_scale[k] -= 2 * f[1, j] * share
            for a in range(height if width else 0):
                along_u = across_u = along_x = 0.0
                for b in range(width):
                    along_u += W[row + a, column + b] * u[b]
                    across_u += W[row + b, column + a] * u[b]
                    along_x += W[row + a, column + b] * x[b]
                on_f2 -= u[a] * along_u
                on_p2 += X[j, a] * along_x
                by_scale[a] += 2 * f[2, j] * u[a] * (along_u + across_u)
            by_distance[j] = on_f0 * f[1, j] + on_f1 * f[2, j] + on_f2 * f[3, j]
            by_term[0] += on_f0 * f[0, j] + on_f1 * f[1, j] + on_f2 * f[2, j]
            by_term[1] += on_f0
            by_term[2] += on_f0 * t[j] + on_p1
            by_term[3] += (on_f0 * t[j] + 2 * on_p1) * t[j] + 2 * on_p2
        for k in range(d):
            total = 0.0
            for j in range(i + 1):
                total += by_distance[j] * (x[k] - centres[k, j]) ** 2
            by_scale[k] += w[k] * total
