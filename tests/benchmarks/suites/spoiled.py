"""Whether the bound of a run with a tolerance is honest."""

import numpy as np
import pymc as pm
from scipy import stats

from pymc_gphmc import GPHMC, blackbox, explore, report
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.running import Runs
from tests.support import sample

TOLERANCE, N_RUNS, N_DRAWS = 0.01, 200, 500

METHOD = f"""A surrogate of a normal posterior is learnt once. In every other run, the true
log-likelihood then changes by 0.5 to 4 nats, up or down, in a random slab that holds 1% to 10% of
the mass. Each run makes 4 x {N_DRAWS} draws with `tolerance={TOLERANCE}`. It is off if its share
of draws in the slab misses the truth by more than the tolerance and two standard errors of that
many independent draws."""


class Spoilable:
    """A log-likelihood that is `change` higher between two quantiles of the first parameter."""

    low, high, change = 0.0, 0.0, 0.0

    def holds(self, x):
        level = stats.norm.cdf(x[..., 0] * 2**0.5)
        return (self.low < level) & (level < self.high)

    def __call__(self, x):
        return -x @ x / 2 + self.change * self.holds(x)


def run(options):
    paragraph(METHOD)
    with pm.Model() as model:
        pm.Potential("loglik", blackbox(loglik := Spoilable())(pm.Normal("x", shape=2)))
    surrogate, first = explore(model, progressbar=False), 1000 * options.seeds[0]
    table("Surrogate", "Runs", "Not ok", "Off under an ok verdict", "Median share checked")
    for is_spoiled in False, True:
        seeds = range(first + is_spoiled, first + (options.runs or N_RUNS), 2)
        runs = Runs(lambda seed: measure(model, surrogate, loglik, seed), seeds)
        counts = sum(not ok for ok, *_ in runs), sum(ok and off for ok, off, _ in runs)
        row("spoiled" if is_spoiled else "sound", len(runs), *counts, runs.median(lambda r: r[2]))


def measure(model, surrogate, loglik, seed):
    rng = np.random.default_rng(seed)
    mass = 10 ** rng.uniform(-2, -1)
    loglik.low = rng.uniform(0, 1 - mass)
    loglik.high, loglik.change = (
        loglik.low + mass,
        seed % 2 * rng.choice([-1, 1]) * rng.uniform(0.5, 4),
    )
    with model:
        step = GPHMC(surrogate=surrogate, tolerance=TOLERANCE, rng=seed)
        trace = sample(step, N_DRAWS, chains=4, random_seed=seed)
    truth = 1 / (1 + (1 / mass - 1) * np.exp(-loglik.change))
    miss = abs(loglik.holds(trace.posterior["x"].values).mean() - truth)
    is_off = miss > TOLERANCE + 2 * np.sqrt(truth * (1 - truth) / (4 * N_DRAWS))
    return report(trace, step.surrogate).ok, is_off, float(trace.sample_stats["checked"].mean())
