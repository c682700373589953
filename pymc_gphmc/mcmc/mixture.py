"""A mixture of Student's t distributions, as a heavy-tailed approximation to a posterior."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, gammaln, log_expit, logit
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.adaptation import covariance_factor, whitened

DEGREES_OF_FREEDOM = 6.0


@dataclass(frozen=True)
class Mixture:
    """A mixture of c Student's t distributions in k dimensions.

    It has `weights` (c,), `means` (c, k) and square roots, `factors` (c, k, k), of the scale
    matrices. In the coordinates that `in_box` (c, k) marks, a component lies in a `Box`: it
    describes the probability whose log odds the coordinate is. Its draws outside (0, 1) are NaN.
    """

    weights: Array
    means: Array
    factors: Array
    in_box: Array

    @classmethod
    def single(cls, mean: Array, factor: Array) -> "Mixture":
        return cls(np.ones(1), mean[None], factor[None], np.zeros((1, len(mean)), bool))

    @classmethod
    def of_draws(cls, draws: Array) -> "Mixture":
        """Return one component fitted to whitened `draws` (n, k), which may lie in a subspace."""
        covariance = np.cov(draws.T) + 1e-12 * np.eye(draws.shape[1])
        return cls.single(draws.mean(axis=0), np.linalg.cholesky(covariance))

    @classmethod
    def of(cls, parts: Sequence["Mixture"], weights: Sequence[float] | Array) -> "Mixture":
        """Return the mixture of the mixtures in `parts`, with these relative `weights`."""
        scaled = np.concatenate([w * part.weights for part, w in zip(parts, weights, strict=True)])
        fields = zip(*((part.means, part.factors, part.in_box) for part in parts), strict=True)
        return cls(scaled / scaled.sum(), *map(np.concatenate, fields))

    @classmethod
    def fit(
        cls, draws: Array, factor: Array, n_components: int, in_box: Array | bool = False
    ) -> "Mixture":
        """Return a mixture of `n_components` fitted to `draws` (n, k), plus one broad component.

        `factor` is a square root of the covariance of the draws. The fitted components lie in a box
        along the coordinates in the mask `in_box` (k,).
        """
        points = np.where(in_box, expit(draws), draws)
        mean = points.mean(axis=0)
        root = covariance_factor(points - mean) if np.any(in_box) else factor
        fit = GaussianMixture(n_components, tol=1e-2, max_iter=30, reg_covar=1e-5, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit.fit(whitened(points, root))
        means = mean + fit.means_ @ root.T
        factors = root @ np.linalg.cholesky(fit.covariances_)
        fitted = cls(fit.weights_, means, factors, np.broadcast_to(in_box, means.shape))
        return cls.of([fitted, cls.single(draws.mean(axis=0), 1.2 * factor)], [0.9, 0.1])

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        labels = rng.choice(len(self.weights), n, p=self.weights)
        draws = rng.standard_normal((n, self.means.shape[1]))
        draws /= np.sqrt(rng.chisquare(DEGREES_OF_FREEDOM, (n, 1)) / DEGREES_OF_FREEDOM)
        for label in np.unique(labels):
            rows = labels == label
            draws[rows] = self.means[label] + draws[rows] @ self.factors[label].T
        # In SciPy 1.17, the keyword `where` of `logit` gives wrong values and corrupts memory.
        return np.where(self.in_box[labels], logit(draws), draws)

    def logpdf(self, points: Array) -> Array:
        return np.logaddexp.reduce(self.joint_logpdf(points), axis=0)

    def joint_logpdf(self, points: Array) -> Array:
        """Return the log (c, B) of each component's weight times its density at `points` (B, k)."""
        whiten, log_scale = self._constants
        seen = points
        if self.in_box.any():
            seen = np.where(self.in_box[:, None], expit(points), points)
            log_scale = log_scale + self.in_box @ (2 * log_expit(points) - points).T
        white = (seen - self.means[:, None]) @ whiten
        squares = np.einsum("cbk,cbk->cb", white, white)
        exponent = (DEGREES_OF_FREEDOM + points.shape[1]) / 2
        return log_scale - exponent * np.log1p(squares / DEGREES_OF_FREEDOM)

    @cached_property
    def _constants(self) -> tuple[Array, Array]:
        """Return each component's whitening matrix, and its log weight plus log normaliser."""
        nu = DEGREES_OF_FREEDOM
        k = self.means.shape[1]
        normaliser = gammaln((nu + k) / 2) - gammaln(nu / 2) - k / 2 * np.log(nu * np.pi)
        log_scale = np.log(self.weights) + normaliser - np.linalg.slogdet(self.factors)[1]
        return np.linalg.inv(self.factors).mT.copy(), log_scale[:, None]
