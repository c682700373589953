"""An inverse problem for the heat equation, with a long NUTS run as its reference."""

import numba
import numpy as np
import pymc as pm
from pymc.step_methods.hmc.quadpotential import QuadPotentialFull
from scipy.optimize import least_squares

from tests.benchmarks.problems.base import Problem, Reference

N_NODES, N_STEPS = 50, 40


@numba.njit(cache=True, error_model="numpy")
def diffuse(conductance, sources):
    """Backward Euler: u[t] solves (I + K) u[t] = u[t - 1] + sources[t], with K tridiagonal."""
    diagonal, coupling = 1 + conductance[:-1] + conductance[1:], conductance[1:-1]
    for i in range(1, N_NODES):
        diagonal[i] -= coupling[i - 1] ** 2 / diagonal[i - 1]
    u, inverse = sources.copy(), 1 / diagonal
    for t in range(N_STEPS):
        if t:
            u[t] += u[t - 1]
        for i in range(1, N_NODES):
            u[t, i] += coupling[i - 1] * inverse[i - 1] * u[t, i - 1]
        u[t, -1] *= inverse[-1]
        for i in range(N_NODES - 2, -1, -1):
            u[t, i] = (u[t, i] + coupling[i] * u[t, i + 1]) * inverse[i]
    return u


class Heat(Problem):
    """A rod with cold ends is warmed by a travelling wave. Infer its conductivity along its length.

    The log conductivity is a cosine series of `dimension` terms. The outputs are the temperatures
    at `n_sensors` places and `n_times` times: at most 50 and 40, for 2,000 outputs.
    """

    noise_sd, has_evidence = 0.02, False

    def __init__(self, dimension, n_sensors=N_NODES, n_times=N_STEPS, n_draws=4000):
        self.dimension, self.n_draws = dimension, n_draws
        faces, terms = np.linspace(0, 1, N_NODES + 1), np.arange(dimension)
        self.cosines = np.cos(np.pi * np.outer(faces, terms)) / (2 + terms / 2)
        phase = 2 * np.arange(N_NODES) / N_NODES - 3 * np.arange(N_STEPS)[:, None] / N_STEPS
        self.sources = 0.1 + 0.4 * np.sin(2 * np.pi * phase)
        time_gap, sensor_gap = N_STEPS // n_times, N_NODES // n_sensors
        self.read = np.s_[time_gap - 1 :: time_gap, sensor_gap // 2 :: sensor_gap]
        self.readings_shape = n_times, n_sensors
        rng = np.random.default_rng(5)
        self.observed = rng.normal(self.simulate(rng.normal(size=dimension)), self.noise_sd)

    def conductance(self, x):
        return 10 * np.exp(self.cosines @ x)

    def simulate(self, x):
        return diffuse(self.conductance(x), self.sources)[self.read].ravel()

    def loglik_and_gradient(self, x):
        """By the adjoint equation, which is the same diffusion run backwards in time."""
        conductance = self.conductance(x)
        u, misfit = diffuse(conductance, self.sources), np.zeros_like(self.sources)
        predicted = u[self.read].ravel()
        misfit[self.read] = (self.observed - predicted).reshape(self.readings_shape)
        adjoint = diffuse(conductance, misfit[::-1] / self.noise_sd**2)[::-1]
        drops = np.diff([u, adjoint], prepend=0, append=0)
        gradient = -(conductance * (drops[0] * drops[1]).sum(axis=0)) @ self.cosines
        return self.log_densities(predicted).sum(), gradient

    def solve(self, rng):
        """Four chains of NUTS, from the mode and with the Gauss-Newton covariance as the metric."""
        fit = least_squares(
            lambda x: np.append(x, (self.simulate(x) - self.observed) / self.noise_sd),
            np.zeros(self.dimension),
        )
        with self.model("gradient"):
            step = pm.NUTS(potential=QuadPotentialFull(np.linalg.inv(fit.jac.T @ fit.jac)))
            trace = pm.sample(
                self.n_draws,
                tune=300,
                step=step,
                chains=4,
                cores=1,
                initvals={"x": fit.x},
                random_seed=rng,
                progressbar=False,
                compute_convergence_checks=False,
            )
        if (share := float(trace.sample_stats["diverging"].mean())) > 0.001:
            raise RuntimeError(f"The reference is unsound: {share:.1%} of its draws diverged.")
        return Reference(trace.posterior["judged"].values.reshape(-1, self.dimension))
