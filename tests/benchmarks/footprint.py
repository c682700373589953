"""The calls, time and peak memory of a whole GPHMC run, in a process of its own."""

from typing import NamedTuple

from tests.benchmarks.running import isolated
from tests.benchmarks.samplers import gphmc
from tests.benchmarks.scoring import Score, score

METHOD = """Each run of `pm.sample(step=GPHMC())` has a new process and one core. Its seconds
include compilation but not imports, and its peak is its resident memory, PyMC's included."""

COLUMNS = "Right", "Calls", "ESS", "ESS/call", "Seconds", "Peak (GB)"


class Footprint(NamedTuple):
    score: Score
    gigabytes: float


def measure(problem, form, seed, *, time_limit, draws=1000):
    (judged, usage), gigabytes = isolated(gphmc, problem, form, seed, draws, time_limit=time_limit)
    return Footprint(score(judged, problem.reference.draws, usage), gigabytes)


def figures(runs):
    """The cells under `COLUMNS`."""
    return (
        runs.tally(lambda each: each.score.is_right),
        runs.median(lambda each: each.score.calls),
        runs.median(lambda each: each.score.ess),
        runs.median(lambda each: each.score.ess_per_call),
        runs.median(lambda each: each.score.seconds),
        runs.median(lambda each: each.gigabytes),
    )
