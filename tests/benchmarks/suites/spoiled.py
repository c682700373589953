"""Whether the bound of a run with a tolerance is honest."""

from typing import NamedTuple

import arviz as az
import numpy as np
import pymc as pm
from scipy import stats

from pymc_gphmc import GPHMC, blackbox, explore, report
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.running import Runs
from tests.support import sample

TOLERANCE = 0.01
N_RUNS = 200
N_DRAWS = 500

METHOD = f"""A surrogate of a normal posterior is learnt once. In a spoiled run, the true
log-likelihood then changes by 0.5 to 4 nats, up or down, in a random slab that holds 1% to 10% of
the surrogate's mass. Each run makes 4 x {N_DRAWS} draws with `tolerance={TOLERANCE}`. It is off if
its share of draws in the slab misses the truth by more than the tolerance and two standard errors
of that many independent draws. It is over its bound if it misses by more than the bound that it
reports and two Monte Carlo standard errors. Both are counted under an ok verdict."""


class Spoilable:
    """A log-likelihood that is `change` higher between two quantiles of the first parameter."""

    low = high = change = 0.0

    def holds(self, x):
        level = stats.norm.cdf(x[..., 0] * 2**0.5)
        return (self.low < level) & (level < self.high)

    def __call__(self, x):
        return -x @ x / 2 + self.change * self.holds(x)


class Outcome(NamedTuple):
    is_ok: bool
    is_off: bool
    is_over_bound: bool
    checked: float


def run(options):
    paragraph(METHOD)
    with pm.Model() as model:
        pm.Potential("loglik", blackbox(loglik := Spoilable())(pm.Normal("x", shape=2)))
    surrogate = explore(model, progressbar=False)
    first = 1000 * options.seeds[0]
    n_spoiled = options.runs or N_RUNS
    table("Surrogate", "Runs", "Not ok", "Off", "Over its bound", "Median share checked")
    for is_spoiled, n_runs in (True, n_spoiled), (False, max(1, n_spoiled // 4)):
        seeds = range(first + is_spoiled, first + 2 * n_runs, 2)
        runs = Runs(lambda seed: measure(model, surrogate, loglik, seed), seeds)
        passed = [each for each in runs if each.is_ok]
        row(
            "spoiled" if is_spoiled else "sound",
            len(runs),
            len(runs) - len(passed),
            sum(each.is_off for each in passed),
            sum(each.is_over_bound for each in passed),
            runs.median(lambda each: each.checked),
        )


def measure(model, surrogate, loglik, seed):
    """The outcome of one run, which is spoiled if its seed is odd."""
    rng = np.random.default_rng(seed)
    mass = 10 ** rng.uniform(-2, -1)
    loglik.low = rng.uniform(0, 1 - mass)
    loglik.high = loglik.low + mass
    loglik.change = seed % 2 * rng.choice([-1, 1]) * rng.uniform(0.5, 4)
    with model:
        step = GPHMC(surrogate=surrogate, tolerance=TOLERANCE, rng=seed)
        trace = sample(step, N_DRAWS, chains=4, random_seed=seed)
    truth = 1 / (1 + (1 / mass - 1) * np.exp(-loglik.change))
    is_inside = loglik.holds(trace.posterior["x"].values)
    miss = abs(is_inside.mean() - truth)
    independent_error = np.sqrt(truth * (1 - truth) / is_inside.size)
    chains_error = np.fmax(np.ravel(az.mcse(1.0 * is_inside))[0], independent_error)
    bound = float(trace.sample_stats["error_bound"][:, -1].mean())
    return Outcome(
        is_ok=report(trace, step.surrogate).ok,
        is_off=bool(miss > TOLERANCE + 2 * independent_error),
        is_over_bound=bool(miss > bound + 2 * chains_error),
        checked=float(trace.sample_stats["checked"].mean()),
    )
