"""Rasmussen's own case: independent draws from 200 calls."""

import arviz as az
import numpy as np
import pymc as pm

from pymc_gphmc import GPHMC
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.meter import MeteredWithGradient, metered
from tests.benchmarks.running import Runs
from tests.support import sample

MAX_CALLS = 50
N_DRAWS = 145
N_CHAINS = 4
WIDTHS = np.r_[1.0, np.full(9, 0.1)]

METHOD = f"""A normal likelihood in ten dimensions, with its gradient, that is ten times as long in
one random direction as in the others. `GPHMC(max_calls={MAX_CALLS})` starts from a prior that is
three times as wide again, and one chain makes {N_DRAWS} draws. ESS is the median bulk ESS along the
normal's axes. So few draws give a noisy ESS, and a seed's is the mean of {N_CHAINS} such chains,
each charged for all the learning."""


def run(options):
    paragraph(METHOD)
    table("Most calls", "Median ESS", "Least ESS", "Median acceptance")
    calls, ess, acceptance = np.transpose(Runs(measure, options.seeds))
    row(calls.max(), np.median(ess), ess.min(), np.median(acceptance))


def measure(seed):
    rng = np.random.default_rng(seed)
    axes, centre = np.linalg.qr(rng.normal(size=(10, 10)))[0], rng.normal(size=10)

    def loglik(x):
        white = (x - centre) @ axes / WIDTHS
        return -white @ white / 2, -axes @ (white / WIDTHS)

    with pm.Model(), metered() as learning:
        pm.Potential("loglik", MeteredWithGradient(loglik)(pm.Normal("x", 0, 3, shape=10))[0])
        step = GPHMC(max_calls=MAX_CALLS, rng=seed, progressbar=False)
    results = []
    for chain in range(N_CHAINS):
        with metered() as sampling:
            trace = sample(step, N_DRAWS, tune=400, chains=1, random_seed=N_CHAINS * seed + chain)
        ess = [az.ess(column[None]) for column in (trace.posterior["x"].values[0] @ axes).T]
        results.append(
            (sampling.calls, np.median(ess), trace.sample_stats["acceptance_rate"].mean())
        )
    calls, ess, acceptance = np.array(results, float).T
    return learning.calls + calls.max(), ess.mean(), acceptance.mean()
