"""Bayesian probit regression, by expectation propagation (Rasmussen and Williams 2006, 3.6).

A *site* is the Gaussian factor that stands in for one row's likelihood. A row's *cavity* is the
approximate posterior of its latent value with its own site left out.

scikit-learn offers only Laplace's approximation, which is poor when the classes can be separated
(Kuss and Rasmussen 2005), as a simulator's failures mostly can.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import erfcx, log_ndtr

from pymc_gphmc.common.types import Array

_N_SWEEPS = 30
_DAMPING = 0.5  # All rows are updated at once, so a full step would overshoot.


class Probit(NamedTuple):
    """A normal posterior over the weights, with a mean (r,) and a covariance factor (r, r)."""

    mean: Array
    factor: Array
    log_evidence: float


def fit_probit(design: Array, labels: Array) -> Probit:
    """Return the posterior of the weights w, where P(label) = Phi(f) and f = `design` (n, r) @ w.

    The weights have a standard normal prior.
    """
    signed = np.where(labels[:, None], design, -design)
    identity = np.eye(design.shape[1])
    # Each row's site is exp(shift f - precision f^2 / 2).
    precision, shift = new_precision, new_shift = np.zeros((2, len(design)))
    for _ in range(_N_SWEEPS):
        precision = precision + _DAMPING * (new_precision - precision)
        shift = shift + _DAMPING * (new_shift - shift)
        lower = np.linalg.cholesky(identity + (signed.T * precision) @ signed)
        factor = solve_triangular(lower, identity, lower=True).T
        white = signed @ factor
        mean = factor @ (shift @ white)
        variances = np.sum(white**2, axis=1)
        # Dividing out each row's own site gives the mean and variance of its cavity.
        kept = 1 - precision * variances
        centres = (signed @ mean - shift * variances) / kept
        variances = variances / kept
        new_precision, new_shift = _moment_matched_sites(centres, variances)
    # The evidence is the integral of the sites, corrected for each site's error under its cavity.
    whole = shift @ signed @ mean / 2 - np.log(np.diag(lower)).sum()
    exponents = shift * (2 * centres + shift * variances) - precision * centres**2
    misses = log_ndtr(centres / np.sqrt(1 + variances)) - (np.log(kept) + kept * exponents) / 2
    return Probit(mean, factor, float(whole + misses.sum()))


def _moment_matched_sites(centres: Array, variances: Array) -> tuple[Array, Array]:
    """Return the sites' precisions and shifts that match the moments of each cavity times Phi."""
    scale = np.sqrt(1 + variances)
    slope = np.sqrt(2 / np.pi) / erfcx(-centres / scale / np.sqrt(2)) / scale
    curvature = slope * (slope + centres / scale**2)
    shrinkage = 1 - curvature * variances
    return curvature / shrinkage, (slope + curvature * centres) / shrinkage
