"""How far the audit can be trusted."""

from functools import partial
from typing import NamedTuple

from pymc_gphmc import explore
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.running import Runs
from tests.benchmarks.scoring import BAD_DISTANCE, GOOD_DISTANCE, distance

MIN_RUNS = 100
N_DRAWS = 10_000
LADDERS = {"simulator": (8, 12, 20, 32, 50), "loglik": (8, 12, 20, 32, 50, 85, 150)}

BUDGETS = """GPHMC starts from the prior, in a separate run for each budget: 8, 12, 20, 32 and 50
times D + 2 calls, and as a log-likelihood also 85 and 150 times. A fifth of each budget goes to the
audit, but at least 20 calls and at most 100."""

BANDS = {
    f"Distance < {GOOD_DISTANCE}": lambda reached: reached < GOOD_DISTANCE,
    "In between": lambda reached: GOOD_DISTANCE <= reached <= BAD_DISTANCE,
    f"Distance > {BAD_DISTANCE}": lambda reached: not reached <= BAD_DISTANCE,
}

MEASURES = """Each cell is the number of runs that passed, among those whose 10,000 draws lie at
that Kolmogorov-Smirnov distance from the reference. The targets are at least 80% of the good runs,
and under 5% of the bad. The last row audits the same surrogates with the default of 100 calls."""


class Audited(NamedTuple):
    distance: float
    passed: bool
    passed_in_full: bool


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
        runs = Runs(partial(audited, problem), cases)
        row(title, len(runs), len(runs.failures), *shares(runs, "passed"))
        everything, n_errors = everything + runs, n_errors + len(runs.failures)
    for title, verdict in (("All", "passed"), ("All, with audit=100", "passed_in_full")):
        row(title, len(everything), n_errors, *shares(everything, verdict))
    if len(everything) < MIN_RUNS:
        paragraph(f"The targets apply to {MIN_RUNS} runs or more: add seeds or problems.")


def audited(problem, case):
    form, rung, seed = case
    budget = rung * (problem.dimension + 2)
    audit = min(max(budget // 5, 20), 100)
    surrogate = explore(problem.model(form), max_calls=budget - audit, rng=seed, progressbar=False)
    posterior = surrogate.sample(N_DRAWS // 4, audit=audit, random_seed=seed).posterior
    in_full = posterior if audit == 100 else surrogate.sample(1, random_seed=seed).posterior
    reached = distance(posterior["judged"].values.reshape(N_DRAWS, -1), problem.reference.draws)
    return Audited(reached, *(bool(each.attrs["audit_passed"]) for each in (posterior, in_full)))


def shares(runs, verdict):
    for holds in BANDS.values():
        passed = [getattr(each, verdict) for each in runs if holds(each.distance)]
        yield f"{sum(passed)}/{len(passed)} ({sum(passed) / len(passed):.0%})" if passed else "-"
