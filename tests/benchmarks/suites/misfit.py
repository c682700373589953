"""Whether a misfit is named, and a right model is left in peace."""

from functools import partial

from pymc_gphmc import report
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems.studies import STUDIES, fitted
from tests.benchmarks.running import Runs

N_RUNS = 34

METHOD = """Each run draws the inputs from the prior and data from them, explores with the defaults,
and reports on the surrogate's draws. In a wrong model, one of the two series also has a sine wave
of about two periods, whose height is three noise standard deviations. The targets are that at most
5% of the right models are accused, and that the wrong series alone is named in 95% of the rest."""


def run(options):
    paragraph(METHOD)
    table("Study", "Right models accused", "Wrong series named", "The other series named")
    first = 1000 * options.seeds[0]
    n_runs = options.runs or N_RUNS
    for title, study in STUDIES.items():
        right = Runs(partial(named, study, False), range(first, first + n_runs))
        wrong = Runs(partial(named, study, True), range(first + n_runs, first + 2 * n_runs))
        row(title, right.tally(any), wrong.tally(lambda x: x[0]), wrong.tally(lambda x: x[1]))


def named(study, is_wrong, seed):
    """Whether the report names the series that may be wrong, and the other."""
    series = list(study.shapes)[:: 1 if seed % 2 else -1]
    data, _ = study.case(seed, is_wrong and series[0])
    surrogate, trace = fitted(study.model(data), seed)
    misfits = report(trace, surrogate).misfits
    return [f"observed_{name}" in misfits for name in series]
