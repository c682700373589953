"""Model evidence."""

from functools import partial
from typing import NamedTuple

from pymc_gphmc import explore
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.meter import metered
from tests.benchmarks.running import Runs

MEASURES = """`explore().log_evidence()` with its defaults, against log Z in closed form or by
quadrature. A run is on target if its error is within 0.1, and within three of its own standard
errors. The errors are absolute values."""


class Estimate(NamedTuple):
    calls: int
    error: float
    standard_error: float


def run(options):
    paragraph(MEASURES)
    figures = "Calls", "Error", "Standard error", "Largest error / SE", "On target"
    table("Problem", "Form", "True log Z", *figures)
    for title, problem in options.problems.items():
        for form in options.forms if problem.has_evidence else ():
            runs = Runs(partial(estimate, problem, form), options.seeds)
            row(
                title,
                form,
                f"{problem.reference.log_z:.3f}",
                runs.median(lambda each: each.calls),
                runs.median(lambda each: each.error),
                runs.median(lambda each: each.standard_error),
                max((each.error / each.standard_error for each in runs), default="-"),
                runs.tally(lambda each: each.error <= min(0.1, 3 * each.standard_error)),
            )


def estimate(problem, form, seed):
    with problem.model(form), metered() as usage:
        log_z, standard_error = explore(rng=seed, progressbar=False).log_evidence(random_seed=seed)
    return Estimate(usage.calls, abs(log_z - problem.reference.log_z), standard_error)
