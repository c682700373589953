"""A changed study that starts from the old answer."""

from functools import partial

import numpy as np
import xarray as xr

from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.meter import metered
from tests.benchmarks.problems.studies import STUDIES, fitted
from tests.benchmarks.running import Runs
from tests.benchmarks.scoring import VERDICTS, distance, verdicts
from tests.benchmarks.suites import wells

N_MIXTURES = 60

SECOND = """A second set of data joins the first, and is explored with the defaults: alone, with
initvals= the first set's trace, and with the trace of another draw of the inputs. Distance is the
largest Kolmogorov-Smirnov distance of 10,000 draws from those of the run with no trace, on the
worst seed."""

WELLS = "The runs of the suite `wells`, each with a trace that lies in the lightest well alone."


def run(options):
    paragraph(SECOND)
    table("Study", "Calls", "Share, old trace", "Share, misleading trace", "Distance")
    for title, study in STUDIES.items():
        runs = Runs(partial(measure, study), options.seeds)
        row(title, *np.median(runs, axis=0)[:3], np.max(runs, axis=0)[3])
    paragraph(WELLS)
    table("Runs", *VERDICTS)
    first = 1000 * options.seeds[0]
    seeds = range(first, first + (options.runs or N_MIXTURES))
    row(len(seeds), *verdicts(Runs(partial(wells.measure, start=in_lightest_well), seeds)))


def measure(study, seed):
    first, second = study.case(seed)
    traces = [fitted(study.model(data), seed)[1] for data in (first, study.case(seed + 1000)[0])]
    calls, draws = [], []
    for trace in None, *traces:
        with metered() as usage:
            surrogate, _ = fitted(study.model(first, second), seed, initvals=trace)
        calls.append(usage.calls)
        draws.append(study.inputs_of(surrogate.sample(2500, audit=0, random_seed=seed)))
    furthest = max(distance(each, draws[0]) for each in draws[1:])
    return calls[0], calls[1] / calls[0], calls[2] / calls[0], furthest


def in_lightest_well(problem):
    well = problem.masses.argmin()
    shape = 1, 500, problem.dimension
    draws = np.random.default_rng(0).normal(problem.centres[well], problem.widths[well], shape)
    return xr.Dataset({"x": (("chain", "draw", "x_dim_0"), draws)})
