"""Simulation-based calibration."""

from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import stats

from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems.generative import Growth, Oscillator
from tests.benchmarks.problems.saturating import Saturating
from tests.benchmarks.running import Runs
from tests.benchmarks.samplers import CHAINS, gphmc_with_verdict

MODELS = {"growth": Growth, "oscillator": Oscillator, "saturating": Saturating}
N_RUNS, DRAWS, N_KEPT, N_BINS = 100, 250, 99, 10

METHOD = f"""Each run draws parameters from the prior and data from them, and gives the simulator to
GPHMC with its defaults. Its {CHAINS} x {DRAWS} draws are thinned to {N_KEPT}, among which the true
value's rank is uniform if they come from the posterior (Talts et al. 2018). Each parameter is
ranked, and so is the log-likelihood, without which draws from the prior would pass. The p-value is
the smallest of their chi-squared tests on {N_BINS} bins, times the number of tests. It includes the
runs that warned, and needs {5 * N_BINS} runs or more."""


class Replication(NamedTuple):
    ranks: np.ndarray
    is_ok: bool
    calls: int


def run(options):
    paragraph(METHOD)
    table("Model", "D", "Runs", "Warned", "Raised an error", "Median calls", "p-value")
    first = 1000 * options.seeds[0]
    seeds = range(first, first + (options.runs or N_RUNS))
    for title, build in MODELS.items():
        problem = build()
        # With the data in a shared variable, every run has the same graph and its compiled code.
        model = problem.model("simulator", settable=True)
        generate = pm.compile([], [model["judged"], model["observed"]], random_seed=first)
        runs = Runs(partial(replicate, problem, model, generate), seeds)
        counts = len(seeds), sum(not each.is_ok for each in runs), len(runs.failures)
        p_value = f"{uniformity([each.ranks for each in runs]):.2g}" if runs else "-"
        row(title, problem.dimension, *counts, runs.median(lambda each: each.calls), p_value)


def replicate(problem, model, generate, seed):
    problem = copy(problem)
    truth, problem.observed = map(np.array, generate())
    model.set_data("data", problem.observed)
    draws, usage, is_ok = gphmc_with_verdict(model, seed, DRAWS)
    return Replication(ranks(truth, np.concatenate(draws), problem.loglik), is_ok, usage.calls)


def ranks(truth, draws, loglik):
    """How many of `N_KEPT` evenly spaced draws lie below the truth, by parameter and `loglik`."""
    kept = draws[np.linspace(0, len(draws) - 1, N_KEPT).astype(int)]
    quantities = np.array([[*x, loglik(x)] for x in (truth, *kept)])
    return (quantities[1:] < quantities[0]).sum(axis=0)


def uniformity(ranks):
    """The p-value that `ranks` (run, quantity) are uniform, with Bonferroni's correction."""
    bins = np.transpose(ranks) * N_BINS // (N_KEPT + 1)
    p_values = [stats.chisquare(np.bincount(each, minlength=N_BINS)).pvalue for each in bins]
    return min(1.0, len(p_values) * min(p_values))
