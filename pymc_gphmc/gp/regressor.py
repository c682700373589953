"""scikit-learn's Gaussian-process regressor, extended to observe and predict gradients."""

import warnings
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Kernel
from sklearn.utils.validation import check_scalar, validate_data

from pymc_gphmc.common.types import Array
from pymc_gphmc.gp.kernels import TREND_TERMS, Parametrization, latent_kernel, starting_kernel
from pymc_gphmc.gp.marginal_likelihood import Loss, descend
from pymc_gphmc.gp.posterior import Observations, Posterior
from pymc_gphmc.gp.predictor import Predictor


class GradientGPR(GaussianProcessRegressor):
    """Gaussian-process regression with a polynomial trend, gradient data and gradient predictions.

    This extends scikit-learn's `GaussianProcessRegressor`. Unlike that class, it predicts the
    uncertainty of the latent function, which leaves out the white noise. All outputs share one
    kernel, so they also share one uncertainty.

    Shapes use n for training points, B for query points, d for inputs and r for outputs. N counts
    the observations of one output: its values and the entries of its gradients.

    Parameters
    ----------
    kernel : Kernel, optional
        ``[ConstantKernel *] (RBF | Matern(nu=2.5)) [+ WhiteKernel] [+ PolynomialTrend]``. The
        default has all four, one RBF length scale per input, and suits inputs of unit scale.
        Pass an earlier fit's `kernel_` to start from all of its hyperparameters.
    trend : {"quadratic", "linear", "constant", None}
        Degree of the `PolynomialTrend` in `kernel_`. Amplitudes that `kernel` does not
        supply start from the scale of the data.
    alpha : float
        Variance added to every observation.
    optimizer : "fmin_l_bfgs_b", callable or None
        As in scikit-learn. None keeps the starting hyperparameters.
    n_restarts_optimizer : int
        The number of further starts, drawn log-uniformly within the kernel's bounds.
    max_iter : int
        Limit on L-BFGS-B iterations from each start. Reaching it is not an error.
    length_scale_spread : float, optional
        Standard deviation of a normal prior on the log length scales about their mean.
    random_state : int or RandomState, optional
        Seeds the restarts.

    Attributes
    ----------
    kernel_ : Kernel
        The fitted kernel, trend included.
    L_, alpha_ : ndarray of shapes (N, N) and (N,) or (N, r)
        The Cholesky factor of the observations' covariance, and their weights, as in scikit-learn.
        Each point's value is followed by its gradient, where that was observed.
    log_marginal_likelihood_value_ : float
        The log marginal likelihood of all observations, without the prior on length scales.
    n_iter_ : int
        L-BFGS-B iterations taken, over all starts.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        trend: str | None = "quadratic",
        alpha: float = 1e-10,
        optimizer: Any = "fmin_l_bfgs_b",
        n_restarts_optimizer: int = 0,
        max_iter: int = 50,
        length_scale_spread: float | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        super().__init__(kernel, alpha=alpha, optimizer=optimizer, random_state=random_state)
        self.n_restarts_optimizer = n_restarts_optimizer
        self.max_iter = max_iter
        self.trend = trend
        self.length_scale_spread = length_scale_spread

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        gradients: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> Self:
        """Learn the hyperparameters, condition on the observations and return this regressor.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The training points.
        y : array-like of shape (n,) or (n, r)
            The values observed at those points.
        gradients : array-like of shape (n, d) or (n, r, d), optional
            The gradients observed at those points. A point with NaN anywhere in its gradient
            contributes only its value.
        noise : array-like of shape (n,), optional
            Known variance of each point's value and of each entry of its gradient.
        """
        self._check_parameters()
        X, y = self._validate_targets(X, y, reset=True)
        data = Observations.stack(X, y, gradients, noise, self.alpha)
        kernel = starting_kernel(self.kernel, self.trend, X, y)
        self.n_iter_ = 0
        self.kernel_ = kernel if self.optimizer is None else self._optimised_kernel(kernel, data)
        prior = Parametrization(self.kernel_, X.shape[1]).prior()
        return self._adopt(Posterior.condition(prior, data), y)

    def update(
        self,
        X: ArrayLike,
        y: ArrayLike,
        gradients: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> Self:
        """Add observations, given as to `fit`, and return this regressor.

        The Cholesky factor is extended, and the hyperparameters do not change. The result equals a
        fit to all the observations at the hyperparameters of `kernel_`.
        """
        posterior = self._fitted
        X, y = self._validate_targets(X, y, reset=False)
        if y.shape[1:] != self.y_train_.shape[1:]:
            expected = (len(y), *self.y_train_.shape[1:])
            raise ValueError(f"y has shape {y.shape}, but the fitted outputs need {expected}.")
        new = Observations.stack(X, y, gradients, noise, self.alpha)
        return self._adopt(posterior.extend(new), np.concatenate([self.y_train_, y]))

    def predict(
        self, X: ArrayLike, return_std: bool = False, return_cov: bool = False
    ) -> Array | tuple[Array, Array]:
        """Return the mean at X and, if asked, the latent standard deviation or covariance.

        The shapes are those of scikit-learn. Before `fit`, the predictions come from the prior.
        """
        X = self._validate_queries(X)
        if not hasattr(self, "_posterior") or (return_std and return_cov):
            # scikit-learn's class predicts from the prior, and raises if asked for both.
            kernel = starting_kernel(self.kernel, self.trend, np.ones_like(X), np.ones(1))
            parent = GaussianProcessRegressor(latent_kernel(kernel))
            return parent.predict(X, return_std, return_cov)
        mean = self._posterior.mean(X)[:, 0]
        mean = mean[:, 0] if mean.shape[1] == 1 else mean
        if not (return_std or return_cov):
            return mean
        shared = self._posterior.std(X) if return_std else self._posterior.covariance(X)
        return mean, np.multiply.outer(shared, np.ones(mean.shape[1:]))

    def latent_std(self, X: ArrayLike) -> Array:
        """Return the noise-free standard deviation (B,) that all outputs share at X (B, d)."""
        return self._fitted.std(self._validate_queries(X))

    def latent_cov(self, X: ArrayLike) -> Array:
        """Return the noise-free covariance (B, B) that all outputs share at X (B, d)."""
        return self._fitted.covariance(self._validate_queries(X))

    def predict_gradient(self, X: ArrayLike) -> Array:
        """Return the gradient of the mean at X (B, d).

        Its shape is (B, d) if the fitted y had the shape (n,), and (B, r, d) if y had (n, r).
        """
        gradient = self._fitted.mean(self._validate_queries(X), gradients=True)[:, 1:]
        return gradient[..., 0] if self.y_train_.ndim == 1 else gradient.swapaxes(1, 2)

    def predict_std_gradient(self, X: ArrayLike) -> Array:
        """Return the gradient (B, d) of `latent_std`, taken as zero where `latent_std` is zero."""
        return self.latent_std_and_gradient(self._validate_queries(X))[1]

    def latent_std_and_gradient(self, X: Array) -> tuple[Array, Array]:
        """Return `latent_std` (B,) and its gradient (B, d), in two triangular solves.

        This method is meant for inner loops such as leapfrog, so only the shape of X is checked. A
        row that is not finite gives NaN.
        """
        posterior = self._fitted
        X = np.asarray(X, dtype=float)
        if X.shape[1:] != (self.n_features_in_,):
            raise ValueError(f"X has shape {X.shape}, but must be (k, {self.n_features_in_}).")
        return posterior.std_and_gradient(X)

    def predictor(self) -> Predictor:
        """Return a snapshot of the current mean, which is fast to evaluate and checks no input."""
        return Predictor.from_posterior(self._fitted)

    def log_marginal_likelihood(
        self, theta: ArrayLike | None = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> float | tuple[float, Array]:
        """Return the log marginal likelihood at `theta` and, if asked, its gradient.

        `theta` holds log hyperparameters in the order of `kernel_.theta`, and defaults to the
        fitted ones. `kernel_` is never modified, whatever `clone_kernel` is.
        """
        data = self._fitted.data
        if theta is None:
            return super().log_marginal_likelihood(None, eval_gradient)
        theta = np.asarray(theta, dtype=float)
        if theta.shape != (self.kernel_.n_dims,):
            raise ValueError(f"theta has shape {theta.shape}; kernel_ has {self.kernel_.n_dims}.")
        loss = Loss(Parametrization(self.kernel_, self.n_features_in_), data)(theta, eval_gradient)
        return (-loss[0], -loss[1]) if isinstance(loss, tuple) else -loss

    @property
    def _fitted(self) -> Posterior:
        """Return the posterior, or raise if `fit` has not been called."""
        if not hasattr(self, "_posterior"):
            raise NotFittedError(f"This {type(self).__name__} has no data yet. Call fit first.")
        return self._posterior

    def _adopt(self, posterior: Posterior, y: Array) -> Self:
        """Store `posterior`, set scikit-learn's fitted attributes from it and return `self`."""
        self._posterior = posterior
        self.X_train_ = posterior.data.locations.X
        self.y_train_ = y
        self.L_ = posterior.L
        self.alpha_ = posterior.alpha.reshape(-1, *y.shape[1:])
        self.log_marginal_likelihood_value_ = posterior.log_marginal_likelihood()
        return self

    def _optimised_kernel(self, kernel: Kernel, data: Observations) -> Kernel:
        """Return the kernel of greatest marginal likelihood."""
        X = data.locations.X
        loss = Loss(Parametrization(kernel, X.shape[1]), data, self.length_scale_spread)

        def minimise(_: Any, start: Array, bounds: Array) -> tuple[Array, float]:
            if callable(self.optimizer):
                return self.optimizer(loss, start, bounds=bounds)
            theta, value, n_iter = descend(loss, start, bounds, self.max_iter)
            self.n_iter_ += n_iter
            return theta, value

        if restarts := self.n_restarts_optimizer:
            # scikit-learn draws the starts and keeps the best. `loss` holds the data, so fitting
            # one point avoids a large factorisation. Warnings are ignored, because an amplitude at
            # its bound only means that a term is switched off.
            search = GaussianProcessRegressor(kernel, optimizer=minimise)
            search.set_params(n_restarts_optimizer=restarts, random_state=self.random_state)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                return search.fit(X[:1], [0.0]).kernel_
        if loss.parametrization.free:
            kernel.theta, _ = minimise(None, kernel.theta, kernel.bounds)
        return kernel

    def _check_parameters(self) -> None:
        if not (self.optimizer in (None, "fmin_l_bfgs_b") or callable(self.optimizer)):
            raise ValueError(f"optimizer is {self.optimizer!r}, not 'fmin_l_bfgs_b' or a function.")
        if self.trend not in TREND_TERMS:
            raise ValueError(f"trend is {self.trend!r}, but must be one of {list(TREND_TERMS)}.")
        if np.ndim(self.alpha):
            raise ValueError("alpha must be one number. Give fit each point's variance as noise.")
        check_scalar(self.alpha, "alpha", Real, min_val=0)
        check_scalar(self.max_iter, "max_iter", Integral, min_val=1)
        check_scalar(self.n_restarts_optimizer, "n_restarts_optimizer", Integral, min_val=0)
        if (spread := self.length_scale_spread) is not None and not spread > 0:
            raise ValueError(f"length_scale_spread is {spread}, but must be positive.")

    def _validate_targets(self, X: ArrayLike, y: ArrayLike, *, reset: bool) -> tuple[Array, Array]:
        X, y = validate_data(self, X, y, reset=reset, multi_output=True, y_numeric=True)
        return np.array(X, dtype=float), np.array(y, dtype=float)

    def _validate_queries(self, X: ArrayLike) -> Array:
        return validate_data(self, X, reset=False, dtype=np.float64)
