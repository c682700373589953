"""The scikit-learn kernels that `GradientGPR` accepts, and their translation to plain numbers."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.gaussian_process.kernels import (
    RBF,
    ConstantKernel,
    Hyperparameter,
    Kernel,
    Matern,
    Product,
    Sum,
    WhiteKernel,
)

from pymc_gphmc.common.types import Array
from pymc_gphmc.gp.covariance import PriorCovariance

TREND_TERMS = {None: 0, "constant": 1, "linear": 2, "quadratic": 3}

_VARIANCE_BOUNDS = (1e-12, 1e12)
_LENGTH_SCALE_BOUNDS = (1e-2, 1e3)


class PolynomialTrend(Kernel):
    """The kernel of a polynomial with normal coefficients: sum_j amplitudes[j] (x . y)^j.

    Parameters
    ----------
    amplitudes : float or array-like of shape (degree + 1,)
        Prior variance of the coefficients of each degree, constant first.
    amplitudes_bounds : pair of floats or "fixed"
        Limits on the amplitudes while they are learnt.
    """

    def __init__(
        self,
        amplitudes: ArrayLike = (1.0, 1.0, 1.0),
        amplitudes_bounds: tuple[float, float] | str = _VARIANCE_BOUNDS,
    ) -> None:
        self.amplitudes = amplitudes
        self.amplitudes_bounds = amplitudes_bounds

    @property
    def hyperparameter_amplitudes(self) -> Hyperparameter:
        size = np.size(self.amplitudes)
        return Hyperparameter("amplitudes", "numeric", self.amplitudes_bounds, size)

    def __call__(
        self, X: Array, Y: Array | None = None, eval_gradient: bool = False
    ) -> Array | tuple[Array, Array]:
        """Return k(X, Y) and, if asked, its gradient by the log amplitudes."""
        terms = self._terms(np.inner(X, X if Y is None else Y))
        if not eval_gradient:
            return terms.sum(axis=-1)
        return terms.sum(axis=-1), terms[..., : self.n_dims]

    def diag(self, X: Array) -> Array:
        """Return the diagonal of k(X, X)."""
        return self._terms(np.square(X).sum(axis=1)).sum(axis=-1)

    def is_stationary(self) -> bool:
        """Return False: the variance grows with distance from the origin."""
        return False

    def __repr__(self) -> str:
        amplitudes = ", ".join(f"{amplitude:.3g}" for amplitude in np.ravel(self.amplitudes))
        return f"{type(self).__name__}(amplitudes=[{amplitudes}])"

    def _terms(self, products: Array) -> Array:
        """Return each degree's term of the kernel, along a new last axis."""
        amplitudes = np.ravel(self.amplitudes)
        return amplitudes * products[..., None] ** np.arange(len(amplitudes))


def starting_kernel(kernel: Kernel | None, trend: str | None, X: Array, y: Array) -> Kernel:
    """Return a copy of `kernel` with the terms of `trend`, and any new term scaled to the data."""
    variance = np.mean(y**2) or 1.0
    squared_radius = np.mean(np.sum(X**2, axis=1)) or 1.0
    kernel = _default_kernel(variance, X.shape[1]) if kernel is None else clone(kernel)
    terms = list(_operands(kernel, Sum))
    given = next((term for term in terms if isinstance(term, PolynomialTrend)), None)
    n_terms = TREND_TERMS[trend]
    amplitudes = np.clip(variance / squared_radius ** np.arange(n_terms), *_VARIANCE_BOUNDS)
    polynomial = PolynomialTrend(amplitudes)
    if given is not None:
        if np.size(given.amplitudes) == n_terms:
            return kernel
        terms.remove(given)
        kept = np.ravel(given.amplitudes)[:n_terms]
        amplitudes[: len(kept)] = kept
        polynomial.amplitudes_bounds = given.amplitudes_bounds
    return reduce(Sum, [*terms, polynomial] if n_terms else terms or [kernel])


def latent_kernel(kernel: Kernel) -> Kernel:
    """Return `kernel` without its white noise."""
    return reduce(Sum, [k for k in _operands(kernel, Sum) if not isinstance(k, WhiteKernel)])


def _default_kernel(variance: float, n_features: int) -> Kernel:
    """Return a smooth kernel for inputs of unit scale and targets of the given variance."""
    signal, noise = np.clip([variance, 1e-4 * variance], *_VARIANCE_BOUNDS)
    shape = RBF(np.full(n_features, 2 * np.sqrt(n_features)), _LENGTH_SCALE_BOUNDS)
    return ConstantKernel(signal, _VARIANCE_BOUNDS) * shape + WhiteKernel(noise, _VARIANCE_BOUNDS)


class Parametrization:
    """The map from a kernel's `theta` to a `PriorCovariance`, without scikit-learn's cost per call.

    Attributes
    ----------
    free : dict of str to slice
        Where each hyperparameter that is not fixed lies in `theta`.
    """

    def __init__(self, kernel: Kernel, n_features: int) -> None:
        parts = _parts(kernel)
        self.n_features = n_features
        self.matern = any(isinstance(part, Matern) for part in parts)
        self.values: dict[str, Array] = {}
        self.free: dict[str, slice] = {}
        start = 0
        for part in parts:
            (hyperparameter,) = part.hyperparameters
            name = hyperparameter.name
            size = hyperparameter.n_elements
            self.values[name] = np.ravel(getattr(part, name)).astype(float)
            if not hyperparameter.fixed:
                self.free[name] = slice(start, start + size)
                start += size
        if (n_scales := len(self.values["length_scale"])) not in (1, n_features):
            raise ValueError(
                f"The kernel has {n_scales} length scales but X has {n_features} features. "
                "Give one length scale, or one per feature."
            )

    def prior(self, theta: Array | None = None) -> PriorCovariance:
        """Return the prior covariance at `theta`, which by default is the kernel's own."""
        values = self.values
        if theta is not None:
            values = values | {name: np.exp(theta[span]) for name, span in self.free.items()}
        return PriorCovariance(
            length_scale=np.resize(values["length_scale"], self.n_features),
            matern=self.matern,
            constant_value=float(values.get("constant_value", [1.0])[0]),
            noise_level=float(values.get("noise_level", [0.0])[0]),
            amplitudes=tuple(values.get("amplitudes", ())),
        )

    def pull_back(self, gradient: dict[str, Array]) -> Array:
        """Return the gradient by `theta`, given the gradient by the prior's log hyperparameters."""
        pieces = [
            gradient[name].reshape(len(self.values[name]), -1).sum(axis=1) for name in self.free
        ]
        return np.concatenate([np.empty(0), *pieces])


def _operands(kernel: Kernel, operator: Any) -> Iterator[Kernel]:
    """Yield the operands of nested sums or products, in the order of `theta`."""
    if isinstance(kernel, operator):
        yield from _operands(kernel.k1, operator)
        yield from _operands(kernel.k2, operator)
    else:
        yield kernel


def _parts(kernel: Kernel) -> list[Kernel]:
    """Return the elementary kernels in the order of `theta`, or raise if they are unsupported."""
    terms = [list(_operands(term, Product)) for term in _operands(kernel, Sum)]
    parts = [part for term in terms for part in term]
    form = [{type(part) for part in term} for term in terms]
    signal = [kinds for kinds in form if kinds not in ({WhiteKernel}, {PolynomialTrend})]
    if (
        len(signal) != 1
        or signal[0] - {ConstantKernel} not in ({RBF}, {Matern})
        or len({type(part) for part in parts}) != len(parts)
        or any(isinstance(part, Matern) and part.nu != 2.5 for part in parts)
    ):
        raise ValueError(
            f"GradientGPR cannot differentiate the kernel {kernel}. Use one of the form "
            "[ConstantKernel *] (RBF | Matern(nu=2.5)) [+ WhiteKernel] [+ PolynomialTrend]."
        )
    return parts
