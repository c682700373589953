"""How far the audit can be trusted."""

from functools import partial

from tests.benchmarks.approximations import BUDGETS, LADDERS, audited
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.running import Runs
from tests.benchmarks.scoring import BAD_DISTANCE, GOOD_DISTANCE

MIN_RUNS = 100

BANDS = {
    f"Distance < {GOOD_DISTANCE}": lambda reached: reached < GOOD_DISTANCE,
    "In between": lambda reached: GOOD_DISTANCE <= reached <= BAD_DISTANCE,
    f"Distance > {BAD_DISTANCE}": lambda reached: not reached <= BAD_DISTANCE,
}

MEASURES = """Each cell is the number of runs that passed, among those whose 10,000 draws lie at
that Kolmogorov-Smirnov distance from the reference. The targets are at least 80% of the good runs,
and under 5% of the bad. The last row audits the same surrogates with the default of 100 calls."""


def run(options):
    paragraph(BUDGETS, MEASURES)
    table("Problem", "Runs", "Raised an error", *BANDS)
    cases = [
        (form, rung, seed)
        for form, ladder in LADDERS.items()
        for rung in ladder
        for seed in options.seeds
        if form in options.forms
    ]
    everything, n_errors = [], 0
    for title, problem in options.problems.items():
        runs = Runs(partial(run_case, problem), cases)
        row(title, len(runs), len(runs.failures), *shares(runs, "passed"))
        everything, n_errors = everything + runs, n_errors + len(runs.failures)
    for title, verdict in (("All", "passed"), ("All, with audit=100", "passed_in_full")):
        row(title, len(everything), n_errors, *shares(everything, verdict))
    if len(everything) < MIN_RUNS:
        paragraph(f"The targets apply to {MIN_RUNS} runs or more: add seeds or problems.")


def run_case(problem, case):
    return audited(problem, *case)


def shares(runs, verdict):
    for holds in BANDS.values():
        passed = [getattr(each, verdict) for each in runs if holds(each.distance)]
        yield f"{sum(passed)}/{len(passed)} ({sum(passed) / len(passed):.0%})" if passed else "-"
