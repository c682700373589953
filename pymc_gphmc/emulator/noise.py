"""Estimate the noise of a stochastic log-likelihood, which may vary with the inputs."""

import numpy as np
from scipy.linalg import cho_solve
from scipy.special import logsumexp
from sklearn.linear_model import GammaRegressor

from pymc_gphmc.common.types import Array
from pymc_gphmc.gp import GradientGPR

# The bias is estimated for at most this standard deviation, in nats. With more noise, a few hundred
# runs say nothing of the upper tail that sets the mean.
_MAX_NOISE_SD = 2.5


def learn_noise(gp: GradientGPR, deficits: Array) -> tuple[Array, Array]:
    """Return the noise's standard deviation, and the log-likelihood's bias, at each run of `gp`.

    The bias is how far the log of the mean likelihood lies above the mean log-likelihood. It is
    found by Duan's (1983) smearing estimate, which gives half the variance for normal noise, and
    less for noise with a long lower tail. The variance is log-linear in the features and in a
    compressed form of the `deficits`.
    """
    precision = np.diag(cho_solve((gp.L_, True), np.eye(len(gp.L_))))
    residuals = np.ravel(gp.alpha_) / precision  # leave-one-out residuals
    covariates = np.c_[gp.X_train_.clip(-4, 4), np.arcsinh(deficits.clip(0) / 3) * 3]
    # Only this share of a residual's variance is noise. The rest is the fit's own error.
    share = (1 + np.sqrt(np.clip(1 - 4 * gp.latent_std(gp.X_train_) ** 2 * precision, 0, 1))) / 2
    squares = share * residuals**2 + 1e-12
    fit = GammaRegressor(alpha=20 / len(squares)).fit(covariates, squares)
    sd = np.sqrt(fit.predict(covariates))
    standard = (np.sign(residuals) * np.sqrt(squares) / sd)[deficits <= max(0, np.median(deficits))]
    standard = (standard - standard.mean()).clip(max=3.5)
    log_noise = np.outer(np.minimum(sd, _MAX_NOISE_SD), standard)
    biases = logsumexp(log_noise, axis=1) - np.log(len(standard))
    return sd, biases
