"""Predictions over the prior."""

import warnings
from functools import partial

import numpy as np
from scipy.stats import iqr

from pymc_gphmc import explore
from pymc_gphmc.runs.run import Runs as Calls
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.running import Runs

N_DRAWS = 200

METHOD = f"""After default exploration as a simulator, `predict` is compared with the simulator at
{N_DRAWS} draws from the prior. Covered is the share of outputs within 1.645 sd, which should be
0.9. An error is the median miss in interquartile ranges of that output, for `predict` and for a
linear fit to the same runs."""


def run(options):
    paragraph(METHOD)
    table("Problem", "Covered", "Least covered", "Error", "Linear fit's error", "Warned")
    for title, problem in options.problems.items():
        runs = Runs(partial(measure, problem), options.seeds)
        covered, *errors = (runs.median(lambda each, i=i: each[i]) for i in range(3))
        least = min(each[0] for each in runs)
        row(title, covered, least, *errors, runs.tally(lambda each: each[3]))


def measure(problem, seed):
    surrogate = explore(problem.model("simulator"), rng=seed, progressbar=False)
    factorisation, evaluator = surrogate.true_density
    positions = factorisation.prior_draws(N_DRAWS, np.random.default_rng(seed))
    fresh = good(evaluator.evaluate(factorisation.before(positions)[0], "audit"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        mean, sd = (each.reshape(len(fresh), -1) for each in surrogate.predict(fresh.inputs))
    known = good(surrogate.exploration.evaluations.runs)
    slopes = np.linalg.lstsq(np.c_[np.ones(len(known)), known.inputs], known.outputs)[0]
    linear = np.c_[np.ones(len(fresh)), fresh.inputs] @ slopes
    spread = iqr(fresh.outputs, axis=0)
    varies = spread > 0
    misses = [np.abs(each - fresh.outputs)[:, varies] for each in (mean, linear)]
    errors = [float(np.median(each / spread[varies])) for each in misses]
    is_warned = any("far from the runs" in str(each.message) for each in caught)
    return float(np.mean(misses[0] <= 1.645 * sd[:, varies])), *errors, is_warned


def good(runs):
    return Calls(run for run in runs if not run.failure and np.isfinite(run.outputs).all())
