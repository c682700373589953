"""A Gaussian process conditioned on values and gradients (Rasmussen and Williams 2006, ch. 2)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import LinAlgError, blas, cho_solve, lapack

from pymc_gphmc.common.types import Array
from pymc_gphmc.gp.covariance import Locations, PriorCovariance

# A jitter is the fraction by which the covariance's diagonal is increased. The first is always
# used, so that the marginal likelihood stays smooth as the noise goes to zero. The others are tried
# in turn if the factorisation fails.
JITTERS = (1e-12, 1e-10, 1e-8, 1e-6, 1e-4, 1e-2, 1.0)

_BATCH_ENTRIES = 2**23  # the most entries in one batch's covariance with the observations


class Observations(NamedTuple):
    """Targets (N, r) and their known noise variances (N,), in the row order of `locations`."""

    locations: Locations
    targets: Array
    noise: Array

    @classmethod
    def stack(
        cls, X: Array, y: Array, gradients: ArrayLike | None, noise: ArrayLike | None, alpha: float
    ) -> Self:
        """Return validated observations, in which each value is followed by its gradient.

        A gradient that contains NaN is left out. `alpha` is added to every noise variance.
        """
        n, d = X.shape
        noise = np.zeros(n) if noise is None else np.asarray(noise, dtype=float)
        if noise.shape != (n,):
            raise ValueError(f"noise has shape {noise.shape}, but X needs {(n,)}: one per point.")
        if (bad := ~np.isfinite(noise) | (noise < 0)).any():
            raise ValueError(f"noise contains {noise[bad][0]}; variances must be finite and >= 0.")
        values = y.reshape(n, -1)
        variances = alpha + noise
        if gradients is None:
            return cls(Locations.at(X), values, variances)
        slopes = np.asarray(gradients, dtype=float)
        shape = (*y.shape, d)
        if slopes.shape != shape:
            raise ValueError(f"gradients has shape {slopes.shape}, but X and y need {shape}.")
        if np.isinf(slopes).any():
            raise ValueError("gradients contains infinity. Mark a missing gradient with NaN.")
        slopes = slopes.reshape(n, -1, d)
        locations = Locations(X, np.count_nonzero(np.isnan(slopes), axis=(1, 2)) == 0)
        blocks = np.concatenate([values[:, None], slopes.swapaxes(1, 2)], axis=1)
        observed = np.arange(1 + d) < locations.sizes[:, None]
        return cls(locations, blocks[observed], np.repeat(variances, locations.sizes))

    def join(self, other: "Observations") -> "Observations":
        """Return these observations followed by `other`."""
        return Observations(
            Locations(*map(np.concatenate, zip(self.locations, other.locations, strict=True))),
            np.concatenate([self.targets, other.targets]),
            np.concatenate([self.noise, other.noise]),
        )


@dataclass(frozen=True, eq=False)
class Posterior:
    """A conditioned GP: the factor L L' = K of the observations' covariance, and alpha = K^-1 y."""

    prior: PriorCovariance
    data: Observations
    jitter: float
    L: Array
    alpha: Array

    @classmethod
    def condition(cls, prior: PriorCovariance, data: Observations) -> Self:
        """Return the posterior given `data`, with the least jitter that lets K be factorised."""
        for jitter in JITTERS:
            L = _cholesky(_noisy_covariance(prior, data, jitter))
            if L is not None:
                return cls(prior, data, jitter, L, _solve(L, data.targets))
        raise LinAlgError(f"The covariance is not finite under {prior}. Rescale X and y.")

    def extend(self, new: Observations) -> "Posterior":
        """Return the posterior given k more observations, in O(N^2 k) by appending rows to L."""
        data = self.data.join(new)
        V = self._whiten(new.locations)
        corner = _cholesky(_noisy_covariance(self.prior, new, self.jitter) - V.T @ V)
        if corner is None:
            return self.condition(self.prior, data)
        n = len(self.L)
        L = np.zeros((n + len(corner),) * 2)
        L[:n, :n] = self.L
        L[n:, :n] = V.T
        L[n:, n:] = corner
        return Posterior(self.prior, data, self.jitter, L, _solve(L, data.targets))

    def log_marginal_likelihood(self) -> float:
        """Return the log marginal likelihood, summed over outputs (equation 2.30)."""
        n, r = self.alpha.shape
        log_normaliser = np.log(self.L.diagonal()).sum() + n / 2 * np.log(2 * np.pi)
        return float(-np.sum(self.data.targets * self.alpha) / 2 - r * log_normaliser)

    def hyperparameter_gradient(self) -> dict[str, Array]:
        """Return the log marginal likelihood's derivative by each log hyperparameter.

        The derivative is sum((alpha alpha' - r K^-1) * dK) / 2 (equation 5.9).
        """
        inverse, _ = lapack.dpotri(self.L.T)
        r = self.alpha.shape[1]
        W = blas.dsyrk(1.0, self.alpha, beta=-r, c=inverse, overwrite_c=True).T
        # One triangle is half the sum once its diagonal is halved. The jitter scales with K.
        W[np.diag_indices_from(W)] *= (1 + self.jitter) / 2
        return self.prior.contract(W, self.data.locations)

    def mean(self, X: Array, *, gradients: bool = False) -> Array:
        """Return the mean (B, 1, r) of the values, or (B, 1 + d, r) with the gradients."""
        batches = self._batches(X, gradients)
        means = [
            self.prior.covariance(locations, self.data.locations) @ self.alpha
            for locations in batches
        ]
        return np.concatenate(means).reshape(len(X), -1, self.alpha.shape[1])

    def covariance(self, X: Array) -> Array:
        """Return the covariance (B, B) of the latent values (equation 2.24)."""
        locations = Locations.at(X)
        V = self._whiten(locations)
        return self.prior.covariance(locations, locations) - V.T @ V

    def std(self, X: Array) -> Array:
        """Return the standard deviation (B,) of the latent values."""
        whitened = map(self._whiten, self._batches(X))
        explained = np.concatenate([np.einsum("ij,ij->j", V, V) for V in whitened])
        return np.sqrt(np.maximum(self.prior.variance(X) - explained, 0))

    def std_and_gradient(self, X: Array) -> tuple[Array, Array]:
        """Return `std` (B,) and its gradient (B, d), which is taken as zero where `std` is zero."""
        explained = []
        slopes = []
        for locations in self._batches(X):
            V = self._whiten(locations)
            explained.append(np.einsum("ij,ij->j", V, V))
            weights = blas.dtrsm(1.0, self.L.T, V, overwrite_b=True).T
            slopes.append(self.prior.weighted_gradient(locations.X, self.data.locations, weights))
        std = np.sqrt(np.maximum(self.prior.variance(X) - np.concatenate(explained), 0))
        slope = self.prior.variance_gradient(X) / 2 - np.concatenate(slopes)
        return std, slope / np.where(std == 0, np.inf, std)[:, None]

    def _whiten(self, locations: Locations) -> Array:
        """Return L^-1 K(observations, locations)."""
        K = self.prior.covariance(locations, self.data.locations).T
        return blas.dtrsm(1.0, self.L.T, K, trans_a=True, overwrite_b=True)

    def _batches(self, X: Array, gradients: bool = False) -> Iterator[Locations]:
        """Yield the queries in batches whose covariance with the observations stays small."""
        size = max(_BATCH_ENTRIES // ((1 + gradients * X.shape[1]) * len(self.L)), 1)
        for start in range(0, max(len(X), 1), size):
            yield Locations.at(X[start : start + size], gradients=gradients)


def _noisy_covariance(prior: PriorCovariance, data: Observations, jitter: float) -> Array:
    """Return the observations' covariance, with noise and jitter on its diagonal."""
    K = prior.covariance(data.locations, data.locations)
    np.fill_diagonal(K, (K.diagonal() + prior.noise_level + data.noise) * (1 + jitter))
    return K


def _cholesky(K: Array) -> Array | None:
    """Return the lower Cholesky factor of K, or None if there is none. K is overwritten."""
    # LAPACK reads the transpose without a copy.
    U, info = lapack.dpotrf(K.T, overwrite_a=True)
    return U.T if info == 0 and np.isfinite(U.diagonal()).all() else None


def _solve(L: Array, y: Array) -> Array:
    """Return (L L')^-1 y."""
    return cho_solve((L.T, False), y, check_finite=False)
