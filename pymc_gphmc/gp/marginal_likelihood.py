"""Choose a GP's hyperparameters by maximising the marginal likelihood."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from pymc_gphmc.common.types import Array
from pymc_gphmc.gp.kernels import Parametrization
from pymc_gphmc.gp.posterior import Observations, Posterior

# The optimiser stops when _PATIENCE iterations together gain under _TOLERANCE nats per target.
_PATIENCE = 3
_TOLERANCE = 3e-4


@dataclass(frozen=True)
class Loss:
    """The negative log marginal likelihood of `theta`, in the form that scikit-learn optimises.

    A `spread` adds a normal prior of that standard deviation on the differences between the
    log length scales and their mean.
    """

    parametrization: Parametrization
    data: Observations
    spread: float | None = None

    def __call__(self, theta: Array, eval_gradient: bool = True) -> Any:
        posterior = Posterior.condition(self.parametrization.prior(theta), self.data)
        penalty, slope = self._penalty(theta)
        value = penalty - posterior.log_marginal_likelihood()
        if not eval_gradient:
            return value
        return value, slope - self.parametrization.pull_back(posterior.hyperparameter_gradient())

    def _penalty(self, theta: Array) -> tuple[float, Array]:
        """Return the negative log prior of the length scales, and its gradient by `theta`."""
        deviation = np.zeros(len(theta))
        scales = self.parametrization.free.get("length_scale")
        if self.spread is None or scales is None:
            return 0.0, deviation
        deviation[scales] = (theta[scales] - theta[scales].mean()) / self.spread
        return float(deviation @ deviation) / 2, deviation / self.spread


def descend(loss: Loss, start: Array, bounds: Array, max_iter: int) -> tuple[Array, float, int]:
    """Return the minimiser, its loss and the iteration count, from L-BFGS-B run until it stalls."""
    start = np.clip(start, *bounds.T)
    first = loss(start)
    tolerance = _TOLERANCE * loss.data.targets.size
    # With bounds, the first trial step is the whole gradient, so the loss is scaled to make that
    # step at most one unit long.
    scale = max(float(np.linalg.norm(first[1])), 1.0)
    history = [first[0]]

    def scaled(theta: Array) -> tuple[float, Array]:
        value, gradient = first if np.array_equal(theta, start) else loss(theta)
        return value / scale, gradient / scale

    def stop_when_stalled(intermediate_result: OptimizeResult) -> None:
        history.append(intermediate_result.fun * scale)
        if len(history) > _PATIENCE and history[-1 - _PATIENCE] - history[-1] < tolerance:
            raise StopIteration

    result = minimize(
        scaled,
        start,
        method="L-BFGS-B",
        jac=True,
        bounds=bounds,
        callback=stop_when_stalled,
        options={"maxiter": max_iter, "maxls": 10, "maxcor": 20, "ftol": 0, "gtol": 1e-3 / scale},
    )
    return result.x, result.fun * scale, len(history) - 1
