"""A calibration problem, and the three forms in which a sampler may be handed it."""

import math
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_gphmc import blackbox
from tests.benchmarks.meter import Metered, MeteredWithGradient, call

FORMS = ("loglik", "gradient", "simulator")
N_REFERENCE = 100_000


class Reference(NamedTuple):
    """Nearly independent draws (draw, quantity) from the posterior, and log Z if it is known."""

    draws: np.ndarray
    log_z: float | None = None


class Problem:
    """Observations that scatter around a simulator's predictions.

    The parameters are the simulator's inputs followed by `n_noise` parameters of the scatter,
    which is normal, or Student's t if `nu` is set. A subclass gives `dimension`, `observed`,
    `simulate` and `solve`, and either the attributes or the methods that read them. For any other
    likelihood it replaces `log_densities` and `observe`.
    """

    n_noise, nu, has_evidence = 0, None, True
    prior_mean, prior_sd = 0.0, 1.0

    def prior(self):
        """Declare the prior. Return the parameters, and the quantities that a run is judged on."""
        x = pm.Normal("x", self.prior_mean, self.prior_sd, shape=self.dimension)
        return x, x

    def scatter(self, predicted, noise, xp):
        """The observations' location and scale, where `xp` is NumPy or `pytensor.tensor`."""
        return predicted, self.noise_sd

    @cached_property
    def reference(self):
        return self.solve(np.random.default_rng(0))

    @property
    def n_outputs(self):
        return len(self.observed)

    def log_densities(self, predicted, noise=None):
        """The log density of each observation."""
        location, scale = self.scatter(predicted, noise, np)
        square, nu = ((self.observed - location) / scale) ** 2, self.nu
        if nu is None:
            return -square / 2 - np.log(scale * math.sqrt(2 * math.pi))
        constant = math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu * math.pi) / 2
        return constant - (nu + 1) / 2 * np.log(1 + square / nu) - np.log(scale)

    def split(self, parameters):
        """The simulator's inputs, and the parameters of the scatter."""
        n_inputs = self.dimension - self.n_noise
        return parameters[:n_inputs], parameters[n_inputs:]

    def loglik(self, parameters):
        inputs, noise = self.split(parameters)
        return self.log_densities(self.simulate(inputs), noise).sum()

    def noisy_loglik(self, parameters, rng):
        """The log of an unbiased estimate of the likelihood, with a standard deviation of one."""
        return call(self.loglik, parameters) + rng.normal(-0.5, 1)

    def loglik_and_gradient(self, parameters):
        """By complex steps, which are exact to rounding (Squire and Trapp 1998)."""
        stepped = [self.loglik(x) for x in parameters + 1e-30j * np.eye(len(parameters))]
        return self.loglik(parameters), np.imag(stepped) * 1e30

    def model(self, form, *, memory=0, settable=False):
        """The PyMC model, whose Deterministic "judged" is what `reference` holds draws of.

        Its opaque Op returns the log-likelihood ("loglik"), that and its gradient ("gradient"), the
        predictions ("simulator"), or a random estimate of the log-likelihood ("noisy"). If
        `settable`, the last has its observations in the `pm.Data` called "data".
        """
        # Numba copies an Op's pickle at every call, so the reference would slow the peers down.
        bare = copy(self)
        vars(bare).pop("reference", None)
        with pm.Model() as model:
            parameters, judged = self.prior()
            pm.Deterministic("judged", judged)
            match form:
                case "loglik":
                    pm.Potential("loglik", Metered(bare.loglik, memory=memory)(parameters))
                case "noisy":
                    estimate = blackbox(bare.noisy_loglik, stochastic=True)
                    pm.Potential("loglik", estimate(parameters))
                case "gradient":
                    loglik, _ = MeteredWithGradient(bare.loglik_and_gradient)(parameters)
                    pm.Potential("loglik", loglik)
                case "simulator":
                    inputs, noise = self.split(parameters)
                    predicted = Metered(bare.simulate, (self.n_outputs,), memory)(inputs)
                    observed = pm.Data("data", self.observed) if settable else self.observed
                    self.observe(predicted, noise, observed)
                case _:
                    raise ValueError(f"form must be one of {FORMS}, not {form!r}.")
        return model

    def observe(self, predicted, noise, observed):
        """Declare the likelihood that `log_densities` computes."""
        location, scale = self.scatter(predicted, noise, pt)
        if self.nu is None:
            pm.Normal("observed", location, scale, observed=observed)
        else:
            pm.StudentT("observed", nu=self.nu, mu=location, sigma=scale, observed=observed)
