"""Right, warned or silently wrong, on published posteriors."""

from functools import partial

import numpy as np

from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.running import Runs
from tests.benchmarks.samplers import scored
from tests.benchmarks.scoring import RIGHT, VERDICTS, verdicts

FORMS = "loglik", "simulator"

METHOD = """GPHMC has its defaults and starts from the prior: 4 x 1,000 draws for each seed, judged
against the reference draws. A run is ok if `report(trace, step.surrogate).ok`. ESS/call is the
median over the runs that ended, right or not. The targets are that no run is silently wrong, and
that at least 90% are right."""


def run(options):
    forms = [form for form in FORMS if form in options.forms]
    if not (options.posteriors and forms):
        paragraph(
            "Skipped: it needs --posteriordb or --problems, and the loglik or simulator form."
        )
        return
    paragraph(METHOD, RIGHT)
    table("Problem", "D", "Form", *VERDICTS, "ESS/call")
    counts, rates = [], []
    for title, problem in options.posteriors.items():
        for form in forms:
            runs = Runs(partial(measure, problem, form), options.seeds)
            counts.append(verdicts(runs))
            rates += [each[2] for each in runs]
            row(title, problem.dimension, form, *counts[-1], runs.median(lambda each: each[2]))
    row("All", "-", "-", *np.sum(counts, axis=0), np.median(rates) if rates else "-")


def measure(problem, form, seed):
    result = scored("gphmc", problem, form, seed)
    return result.is_right, result.is_ok, result.ess_per_call
