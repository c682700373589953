"""One small fit that the tests of the report, the plots and ArviZ share, and must not change."""

import warnings
from typing import NamedTuple

import numpy as np
import pymc as pm

from pymc_gphmc import GPHMC, GPHMCWarning, Surrogate, blackbox, explore
from tests.support import SEED, Counter


class Fit(NamedTuple):
    model: pm.Model
    surrogate: Surrogate
    approximate: object
    exact: object
    counter: Counter
    calls: dict  # counted from outside, by stage
    n_failed: int


def fit_bent(folder):
    """A curved posterior whose simulator fails above theta[0] = 1. Its text looks like markup."""
    counter, failures = Counter(folder / "calls"), Counter(folder / "failures")

    @failures.counting
    def fail():
        raise ValueError("[bold]too stiff[/red] <b>\x1b[2J")

    def bend(theta):
        return fail() if theta[0] > 1 else [theta[0], theta[1] - np.sin(theta[0])]

    with pm.Model() as model, warnings.catch_warnings(action="ignore", category=GPHMCWarning):
        theta = pm.Normal("theta", 0, 3, shape=2)
        noise = pm.LogNormal("[red]noise $^$", 0, 0.1)
        predicted = blackbox(counter.counting(bend), 2)(theta)
        pm.Normal("y", predicted, noise * np.array([1, 0.4]), observed=[0.0, 0.0])
        surrogate = explore(max_calls=120, starts=3, rng=SEED, progressbar=False)
        explored = len(counter)
        approximate = surrogate.sample(100, audit=40, chains=2, random_seed=SEED)
        audited, step = len(counter), GPHMC(surrogate=surrogate)
        exact = pm.sample(
            300, tune=10, step=step, chains=2, cores=1, random_seed=SEED, progressbar=False
        )
    calls = {"explore": explored, "audit": audited - explored, "chains": len(counter) - audited}
    return Fit(model, surrogate, approximate, exact, counter, calls, len(failures))
