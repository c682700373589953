"""The noise in a random estimate of a log-likelihood, which may vary with the inputs."""

import numpy as np
from scipy.linalg import cho_solve
from scipy.special import logsumexp
from sklearn.linear_model import GammaRegressor

from pymc_gphmc.common.types import Array
from pymc_gphmc.gp import GradientGPR

_LARGEST = 2.5  # nats: with more noise, a few hundred runs say nothing of the mean's upper tail


def learn_noise(gp: GradientGPR, deficits: Array) -> tuple[Array, Array]:
    """At each run of `gp`: the noise's sd, and how far the log of the mean lies above the mean log.

    The variance is log-linear in the features and in the depth. The gap is Duan's (1983) smearing
    estimate: half the variance for normal noise, and less for noise with a long lower tail.
    """
    precision = np.diag(cho_solve((gp.L_, True), np.eye(len(gp.L_))))
    residuals = np.ravel(gp.alpha_) / precision  # left out one at a time
    covariates = np.c_[gp.X_train_.clip(-4, 4), np.arcsinh(deficits.clip(0) / 3) * 3]
    # The rest of a residual's variance is the fit's own error.
    share = (1 + np.sqrt(np.clip(1 - 4 * gp.latent_std(gp.X_train_) ** 2 * precision, 0, 1))) / 2
    squares = share * residuals**2 + 1e-12
    fit = GammaRegressor(alpha=20 / len(squares)).fit(covariates, squares)
    sd = np.sqrt(fit.predict(covariates))
    standard = (np.sign(residuals) * np.sqrt(squares) / sd)[deficits <= max(0, np.median(deficits))]
    standard = (standard - standard.mean()).clip(max=3.5)
    gaps = logsumexp(np.outer(np.minimum(sd, _LARGEST), standard), axis=1) - np.log(len(standard))
    return sd, gaps
