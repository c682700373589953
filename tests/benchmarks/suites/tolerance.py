"""Fewer calls than draws."""

from functools import partial

import numpy as np

from pymc_gphmc import GPHMC, report
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.meter import metered
from tests.benchmarks.running import Runs
from tests.benchmarks.scoring import RIGHT, score
from tests.support import sample

TOLERANCE = 0.01


def run(options):
    paragraph(f"`GPHMC(tolerance={TOLERANCE})` makes 4 x 1,000 draws. Every call counts.", RIGHT)
    for form in [form for form in options.forms if form != "gradient"]:
        compare(options, form, tolerance=TOLERANCE)


def compare(options, form, **settings):
    table("Problem", "Form", "Right", "Ok", "Learning calls", "Calls", "ESS/call")
    medians = []
    for title, problem in options.problems.items():
        runs = Runs(partial(measure, problem, form, settings), options.seeds)
        medians.append(runs.median(lambda each: each[0].ess_per_call * each[0].is_right))
        tallies = runs.tally(lambda each: each[0].is_right), runs.tally(lambda each: each[1])
        calls = runs.median(lambda each: each[2]), runs.median(lambda each: each[0].calls)
        row(title, form, *tallies, *calls, medians[-1])
    paragraph(f"The median is {np.median(medians):.3g}.")


def measure(problem, form, settings, seed):
    with problem.model(form), metered() as usage:
        step = GPHMC(rng=seed, progressbar=False, **settings)
        trace = sample(step, 1000, chains=4, random_seed=seed)
    result = score(trace.posterior["judged"].values, problem.reference.draws, usage)
    return result, report(trace, step.surrogate).ok, step.surrogate.n_calls
