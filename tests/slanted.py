"""A small calibration with a known posterior, which a slanted region can cut through its bulk."""

import arviz as az
import numpy as np
import pymc as pm

from pymc_gphmc import GPHMC
from tests.factorised import explored
from tests.linear import DESIGN, posterior
from tests.support import LIMIT, SEED, assert_moments, gphmc, sample, standard_errors

NORMAL, OFFSET = np.array([1.0, 2.0]), -0.1  # The cut takes PyMC's initial point, the origin.


def solver(fail=None):
    """Predictions, or `fail()` beyond the cut. A closure, so that workers need not import it."""
    return lambda x: fail() if fail and NORMAL @ x > OFFSET else DESIGN @ x


def fit(model, draws=50, *, cores=1, seed=SEED, max_calls=60, **options):
    """Return the step method and the trace of two chains, for a PyMC model or a `Factorised`."""
    options |= {"max_calls": max_calls, "rng": seed, "progressbar": False}
    if isinstance(model, pm.Model):
        step = GPHMC(model=model, **options)
    else:
        step = gphmc(explored(model, **options))
    return step, sample(step, draws, cores=cores, random_seed=seed)


def positions(trace):
    return trace.posterior["x"].values


def ess(trace):
    return float(az.ess(trace, var_names="x")["x"].min())


def assert_exact(trace, *, is_cut=False, prior=3.0, noise=1.0):
    """Compare with rejection sampling, also across the cut and in the sliver next to it."""
    reference = posterior(prior=prior, noise=noise).rvs(1_000_000, random_state=0)
    if is_cut:
        reference = reference[reference @ NORMAL <= OFFSET]
        assert (positions(trace) @ NORMAL <= OFFSET).all()
    directions = np.c_[np.eye(2), NORMAL]
    draws, reference = positions(trace) @ directions, reference @ directions
    assert_moments(draws, reference.mean(axis=0), reference.std(axis=0))
    is_at_edge = draws[..., 2] > np.quantile(reference[:, 2], 0.85)
    assert abs(standard_errors(is_at_edge, 0.15)) < LIMIT
