"""What many tests share: counting calls from outside the package, and judging draws."""

import os
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Op

from pymc_gphmc import GPHMC
from pymc_gphmc.common.compat import Differentiable
from pymc_gphmc.posterior.draws import surrogate_draws

ROOT = Path(__file__).parents[1]

SEED = int(os.environ.get("TEST_SEED", "1"))
"""Of the explorations, chains and audits. Set the variable to try a change on other seeds."""

LIMIT = 5.0
"""Standard errors. A correct sampler exceeds this in under one comparison in 100,000."""


class Counter:
    """A count kept in a file, so that it sees the calls of every process. `len` reads it."""

    def __init__(self, path):
        self.path = Path(path)
        self.reset()

    def __len__(self):
        return self.path.stat().st_size

    def reset(self):
        self.path.write_bytes(b"")

    def counting(self, function):
        """`function`, counted. It is a closure, so cloudpickle sends it by value."""
        path = os.fspath(self.path)

        def counted(*args):
            with open(path, "ab") as file:
                file.write(b".")
            return function(*args)

        return counted


class Opaque(Differentiable, Op):
    """A user's own Op around `function`, with one output of the given shape.

    `jacobian`, if given, maps the arguments to the derivative by the first of them. It is a
    second Op, which is not counted.
    """

    def __init__(self, function, shape=(), *, counter=None, jacobian=None, dtype="float64"):
        self.function = function if counter is None else counter.counting(function)
        self.shape, self.jacobian, self.dtype = tuple(shape), jacobian, dtype

    def make_node(self, *args):
        output = pt.tensor(dtype=self.dtype, shape=self.shape)
        return Apply(self, list(map(pt.as_tensor_variable, args)), [output])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array(self.function(*inputs), dtype=self.dtype)

    def pullback(self, inputs, outputs, cotangents):
        if self.jacobian is None:
            raise NotImplementedError
        jacobian = Opaque(self.jacobian, self.shape + inputs[0].type.shape)(*inputs)
        terms = pt.shape_padright(cotangents[0], inputs[0].ndim) * jacobian
        return [terms.sum(tuple(range(len(self.shape)))), *map(pt.zeros_like, inputs[1:])]


def sample(step, draws=300, *, tune=10, chains=2, cores=1, random_seed=SEED, **options):
    """`pm.sample`, small and quiet."""
    options = {"progressbar": False, "compute_convergence_checks": False, **options}
    sizes = {"tune": tune, "chains": chains, "cores": cores}
    return pm.sample(
        draws, step=step, model=step.model, random_seed=random_seed, **sizes, **options
    )


def gphmc(surrogate, *args, **options):
    """The step method on `surrogate`, for the model that it was made for."""
    return GPHMC(
        *args, surrogate=surrogate, model=surrogate.true_density.factorisation.model, **options
    )


def free_draws(surrogate, n=250):
    """Positions (4, n, D) from the surrogate itself, with no audit and no trace."""
    drawn = surrogate_draws(surrogate.exploration.q, 4 * n, np.random.default_rng(SEED))
    return drawn.position.reshape(4, n, -1)


def unaudited(surrogate):
    """A trace from the surrogate itself, for no call and with no warning."""
    with warnings.catch_warnings(action="ignore"):
        return surrogate.sample(100, audit=0, random_seed=SEED)


def audited(surrogate, n_calls):
    """The `Audit` that `surrogate.sample` would make."""
    return surrogate._audit(n_calls, np.random.default_rng(SEED))


def postprocess(model, trace):
    """What users do with a trace that needs the simulator's outputs at every draw."""
    with model:
        pm.compute_log_likelihood(trace, progressbar=False)
        pm.sample_posterior_predictive(trace, progressbar=False, random_seed=1)


def slopes(function, rows, step=1e-6):
    """Central differences (B, n) of a function from rows (B, n) to one number a row."""
    shifts = step * np.eye(rows.shape[1])
    return np.transpose([function(rows + h) - function(rows - h) for h in shifts]) / (2 * step)


def standard_errors(draws, expected):
    """How far the mean of `draws` (chain, draw, ...) is from `expected`, in Monte Carlo errors."""
    draws = np.asarray(draws, dtype=float)
    columns = np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)
    errors = np.ravel([az.mcse(column, method="mean") for column in columns])
    return (draws.mean(axis=(0, 1)) - expected) / errors.reshape(draws.shape[2:])


def assert_moments(draws, mean, sd, *, min_ess=50):
    """Check `draws` (chain, draw, ...) against a known mean and standard deviation.

    `min_ess` keeps a chain that barely moves from passing on the strength of its wide errors.
    The spread is judged by the mean square's cube root, which is far closer to normal.
    """
    white = (np.asarray(draws, dtype=float) - mean) / sd
    columns = np.moveaxis(white.reshape(*white.shape[:2], -1), -1, 0)
    ess = min(float(az.ess(column, method="mean")) for column in columns)
    assert ess >= min_ess, f"The effective sample size is {ess:.0f}."
    location = standard_errors(white, 0.0)
    assert np.abs(location).max() < LIMIT, f"The mean is off by {location} standard errors."
    square = np.mean(white**2, axis=(0, 1))
    spread = standard_errors(white**2, 0.0) * 3 * (1 - square ** (-1 / 3))
    assert np.abs(spread).max() < LIMIT, f"The spread is off by {spread} standard errors."


def calls_made(step, trace):
    """The calls that a step method and the chains of `trace` say they made, tuning included."""
    explored = step.surrogate.n_calls if hasattr(step, "surrogate") else 0
    return explored + int(trace.sample_stats["total_calls"][:, -1].sum())
