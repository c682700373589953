"""Whether a misfit is named, and a right model is left in peace."""

from functools import partial

import numpy as np
import pymc as pm

from pymc_gphmc import report
from pymc_gphmc.diagnostics.predictive_check import PredictiveCheck
from pymc_gphmc.model.series import Series
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems.studies import STUDIES, fitted
from tests.benchmarks.running import Runs

N_RUNS = 34

METHOD = """Each run draws the inputs from the prior and data from them, explores with the defaults,
and reports on the surrogate's draws. In a wrong model, one of the two series also has a sine wave
of about two periods, whose height is three noise standard deviations. The targets are that at most
5% of the right models are accused, and that the wrong series alone is named in 95% of the rest.
The last study is a linear model with 100 series of five points, of which the wrong one is too high
by three deviations. Its replicates come from the exact posterior, and it has ten times the runs."""


def run(options):
    paragraph(METHOD)
    table("Study", "Right models accused", "Wrong series named", "The other series named")
    first = 1000 * options.seeds[0]
    n_runs = options.runs or N_RUNS
    for title, study in STUDIES.items():
        row(title, *tallies(partial(named, study), first, n_runs))
    row("100 short series", *tallies(named_among_many, first, 10 * n_runs))


def tallies(trial, first, n_runs):
    right = Runs(partial(trial, False), range(first, first + n_runs))
    wrong = Runs(partial(trial, True), range(first + n_runs, first + 2 * n_runs))
    return right.tally(any), wrong.tally(lambda x: x[0]), wrong.tally(lambda x: x[1])


def named(study, is_wrong, seed):
    """Whether the report names the series that may be wrong, and the other."""
    series = list(study.shapes)[:: 1 if seed % 2 else -1]
    data, _ = study.case(seed, is_wrong and series[0])
    surrogate, trace = fitted(study.model(data), seed)
    misfits = report(trace, surrogate).misfits
    return [f"observed_{name}" in misfits for name in series]


def named_among_many(is_wrong, seed):
    """Whether the check names the series that may be wrong, and any of 99 others."""
    rng = np.random.default_rng(seed)
    design = rng.standard_normal((500, 3))
    data = rng.standard_normal(500) + 3 * is_wrong * (np.arange(500) < 5)
    covariance = np.linalg.inv(design.T @ design)
    positions = rng.multivariate_normal(covariance @ design.T @ data, covariance, 1001)
    rows = np.hsplit(np.r_[[data], rng.normal(positions[1:] @ design.T)], 100)
    misfits = accused({f"y{number}": each for number, each in enumerate(rows)}, positions)
    return ["y0" in misfits, bool(misfits - {"y0"})]


def accused(rows, positions):
    """The names of the misfits, given each series' data and replicates."""
    model = pm.Model()
    series = {name: Series.of(model, name, each.shape[1:]) for name, each in rows.items()}
    return {misfit.name for misfit in PredictiveCheck(rows, series, positions, 0.0).misfits()}
