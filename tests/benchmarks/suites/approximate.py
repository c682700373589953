"""Approximate draws from a few hundred calls."""

from functools import partial
from importlib.util import find_spec

from tests.benchmarks.approximations import (
    BUDGETS,
    EQUAL_HELP,
    LADDERS,
    PEER_SETTINGS,
    PEERS,
    audited,
)
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.running import Runs, isolated
from tests.benchmarks.scoring import GOOD_DISTANCE, fewest_calls

MEASURES = f"""Distance is the largest marginal Kolmogorov-Smirnov distance of 10,000 draws from the
reference, and the target is {GOOD_DISTANCE}. Calls include the search and the audit. Calls,
distance and seconds are those of GPHMC's largest budget, and of a peer's final answer. The fewest
calls are those from which the distance stays on target: over GPHMC's budgets, over PyVBMC's
iterations, and for GPry at its end. A dash there means that the median run never got that far."""


def run(options):
    peers = [name for name in PEERS if name in options.samplers]
    paragraph(MEASURES)
    paragraph(BUDGETS, EQUAL_HELP, PEER_SETTINGS if peers else "")
    if missing := [name for name in peers if not find_spec(name)]:
        paragraph(f"Not installed, so skipped: {', '.join(missing)}.")
    forms = [form for form in LADDERS if form in options.forms and "gphmc" in options.samplers]
    helped = partial(climb_ladder, "loglik", is_helped=True)
    methods = {
        **{f"gphmc, {form}": partial(climb_ladder, form) for form in forms},
        **({"gphmc, loglik, equal help": helped} if "loglik" in forms else {}),
        **{name: partial(run_peer, name, options) for name in peers if name not in missing},
    }
    table("Problem", "D", "Method", "Calls", "Distance", "On target", "Fewest calls", "Seconds")
    for title, problem in options.problems.items():
        for name, method in methods.items():
            runs = Runs(partial(method, problem), options.seeds)
            row(title, problem.dimension, name, *figures(runs))


def climb_ladder(form, problem, seed, **options):
    """The seconds of the largest budget, and (calls, distance) for each."""
    rungs = Runs(lambda rung: audited(problem, form, rung, seed, **options), LADDERS[form][:-1])
    top = audited(problem, form, LADDERS[form][-1], seed, **options)
    return top.seconds, [(rung.calls, rung.distance) for rung in [*rungs, top]]


def run_peer(name, options, problem, seed):
    _ = problem.reference  # Solved here, once, and sent along with the problem.
    result, _ = isolated(PEERS[name], problem, seed, time_limit=options.time_limit)
    return result


def figures(runs):
    def final(result):
        _, curve = result
        return curve[-1]

    return (
        runs.median(lambda result: final(result)[0]),
        runs.median(lambda result: final(result)[1]),
        runs.tally(lambda result: final(result)[1] <= GOOD_DISTANCE),
        runs.median(lambda result: fewest_calls(result[1])),
        runs.median(lambda result: result[0]),
    )
