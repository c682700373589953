"""A Gaussian process conditioned on values and gradients (Rasmussen and Williams 2006, ch. 2)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError, blas, cho_solve, lapack, solve_triangular

from pymc_gphmc._types import Array
from pymc_gphmc.gp.covariance import Prior, Sites
from pymc_gphmc.gp.observations import Observations

# Fractions of the diagonal added to it. The first is always there, so that the marginal
# likelihood stays smooth as the noise goes to zero; the rest follow failed factorisations.
JITTERS = (1e-12, 1e-10, 1e-8, 1e-6, 1e-4, 1e-2, 1.0)

_BATCH_ENTRIES = 2**23


@dataclass(frozen=True, eq=False)
class Posterior:
    """The factor L L' = K of the observations' covariance, and the weights alpha = K^-1 y."""

    prior: Prior
    data: Observations
    jitter: float
    L: Array
    alpha: Array

    @classmethod
    def condition(cls, prior: Prior, data: Observations) -> Self:
        """Factorise with the least jitter that succeeds."""
        for jitter in JITTERS:
            L = _cholesky(_noisy_covariance(prior, data, jitter))
            if L is not None:
                return cls(prior, data, jitter, L, _solve(L, data.targets))
        raise LinAlgError(f"The covariance is not finite under {prior}. Rescale X and y.")

    @classmethod
    def unconditioned(cls, prior: Prior) -> Self:
        """Return the prior itself, for one output."""
        sites, targets = Sites.at(np.empty((0, len(prior.length_scale)))), np.empty((0, 1))
        return cls(prior, Observations(sites, targets, np.empty(0)), 0.0, np.empty((0, 0)), targets)

    def extend(self, new: Observations) -> "Posterior":
        """Condition on k more observations in O(N^2 k), by appending rows to L."""
        data = self.data.join(new)
        V = self._whiten(new.sites)
        corner = _cholesky(_noisy_covariance(self.prior, new, self.jitter) - V.T @ V)
        if corner is None:
            return self.condition(self.prior, data)
        n = len(self.L)
        L = np.zeros((n + len(corner),) * 2)
        L[:n, :n], L[n:, :n], L[n:, n:] = self.L, V.T, corner
        return Posterior(self.prior, data, self.jitter, L, _solve(L, data.targets))

    def log_evidence(self) -> float:
        """Return the log marginal likelihood, summed over outputs (equation 2.30)."""
        n, r = self.alpha.shape
        log_normaliser = np.log(self.L.diagonal()).sum() + n / 2 * np.log(2 * np.pi)
        return float(-np.sum(self.data.targets * self.alpha) / 2 - r * log_normaliser)

    def log_evidence_gradient(self) -> dict[str, Array]:
        """Return sum((alpha alpha' - r K^-1) * dK) / 2 by log hyperparameter (equation 5.9)."""
        inverse, _ = lapack.dpotri(self.L.T)
        r = self.alpha.shape[1]
        W = blas.dsyrk(1.0, self.alpha, beta=-r, c=inverse, overwrite_c=True).T
        # One triangle is half the sum once its diagonal is halved. The jitter scales with K.
        W[np.diag_indices_from(W)] *= (1 + self.jitter) / 2
        return self.prior.contract(W, self.data.sites)

    def mean(self, X: Array, *, gradients: bool = False) -> Array:
        """Return the mean (k, 1, r) of the values, or (k, 1 + d, r) with the gradients."""
        batches = self._batches(X, gradients)
        means = [self.prior.covariance(sites, self.data.sites) @ self.alpha for sites in batches]
        return np.concatenate(means).reshape(len(X), -1, self.alpha.shape[1])

    def covariance(self, X: Array) -> Array:
        """Return the covariance (k, k) of the latent values (equation 2.24)."""
        sites = Sites.at(X)
        V = self._whiten(sites)
        return self.prior.covariance(sites, sites) - V.T @ V

    def std(self, X: Array) -> Array:
        """Return the standard deviation (k,) of the latent values."""
        whitened = map(self._whiten, self._batches(X, gradients=False))
        explained = np.concatenate([np.einsum("ij,ij->j", V, V) for V in whitened])
        return np.sqrt(np.maximum(self.prior.variance(X) - explained, 0))

    def std_gradient(self, X: Array) -> Array:
        """Return the gradient (k, d) of `std`, or zero where `std` is."""
        batches = self._batches(X, gradients=True)
        explained = np.concatenate([self._explained_gradient(sites) for sites in batches])
        slope, std = self.prior.variance_gradient(X) - explained, self.std(X)[:, None]
        return np.divide(slope, 2 * std, out=np.zeros_like(slope), where=std > 0)

    def _explained_gradient(self, sites: Sites) -> Array:
        """Return the gradient of k' K^-1 k, the variance that the observations remove."""
        K = self.prior.covariance(sites, self.data.sites).reshape(len(sites.X), -1, len(self.L))
        return 2 * np.einsum("kdn,nk->kd", K[:, 1:], _solve(self.L, K[:, 0].T))

    def _whiten(self, sites: Sites) -> Array:
        """Return L^-1 K(observations, sites)."""
        K = self.prior.covariance(sites, self.data.sites).T
        if not K.size:
            return K
        return solve_triangular(self.L, K, lower=True, overwrite_b=True, check_finite=False)

    def _batches(self, X: Array, gradients: bool) -> Iterator[Sites]:
        """Split the queries so that their covariance with the observations stays small."""
        entries_per_point = (1 + gradients * X.shape[1]) * max(len(self.L), 1)
        size = max(_BATCH_ENTRIES // entries_per_point, 1)
        for start in range(0, len(X), size):
            yield Sites.at(X[start : start + size], gradients=gradients)


def _noisy_covariance(prior: Prior, data: Observations, jitter: float) -> Array:
    """Return the observations' covariance, valid in its lower triangle."""
    K = prior.covariance(data.sites)
    np.fill_diagonal(K, (K.diagonal() + prior.noise_level + data.noise) * (1 + jitter))
    return K


def _cholesky(K: Array) -> Array | None:
    """Overwrite K with its lower factor, or return None if it has none."""
    # LAPACK reads the transpose without a copy.
    U, info = lapack.dpotrf(K.T, overwrite_a=True)
    return U.T if info == 0 and np.isfinite(U.diagonal()).all() else None


def _solve(L: Array, y: Array) -> Array:
    """Return (L L')^-1 y."""
    return cho_solve((L.T, False), y, check_finite=False)
