"""Forecasts under new conditions."""

from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_gphmc import forecast
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.meter import metered
from tests.benchmarks.problems.studies import STUDIES, fitted
from tests.benchmarks.running import Runs

METHOD = """After a fit, pm.set_data changes the study's condition. The default forecast is compared
with the simulator at each of 1,000 draws. An error is in posterior standard deviations of its
output, and its median should be under 0.1. Covered is the share of the simulator's values inside
the forecast's 90% intervals. The last column is the held-out error that the forecast reports, over
the true root mean square error, as the median of the outputs."""


class Outcome(NamedTuple):
    calls: int
    error: float
    worst_error: float
    covered: float
    claim: float


def run(options):
    paragraph(METHOD)
    table("Study", "Calls", "Error", "Worst output's", "Covered", "Reported / true error")
    for title, study in STUDIES.items():
        runs = Runs(partial(measure, study), options.seeds)
        row(title, *np.median(runs, axis=0))


def measure(study, seed):
    model = study.model(study.case(seed)[0])
    _, trace = fitted(model, seed)
    model.set_data("conditions", np.array(study.conditions[2:]))
    with metered() as usage:
        predicted = forecast(trace, model, var_names=[*study.shapes], random_seed=seed).predictions
    draws = np.hstack([np.concatenate(predicted[name].values) for name in study.shapes])
    true = study.outputs(study.inputs_of(trace), study.conditions[2])
    errors = np.abs(draws - true) / true.std(axis=0)
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    claims = predicted["held_out_error"].values / np.sqrt(np.mean(errors**2, axis=0))
    covered = np.mean((low <= true) & (true <= high))
    worst = np.median(errors, axis=0).max()
    return Outcome(usage.calls, np.median(errors), worst, covered, np.median(claims))
