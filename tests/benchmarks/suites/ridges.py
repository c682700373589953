"""Whether thin bent ridges are sampled rightly, or else the verdict says so."""

from functools import partial

import numpy as np

from pymc_gphmc import GPHMC, report
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.meter import metered
from tests.benchmarks.problems.ridges import Ridge
from tests.benchmarks.running import Runs, isolated
from tests.benchmarks.scoring import RIGHT, VERDICTS, score, verdicts
from tests.support import sample

N_RIDGES = 20

METHOD = """Random ridges in 2 to 30 parameters, as simulators. A run makes 4 x 500 draws, and is
judged on the two parameters along the ridge and on their distance apart. One that passes the time
limit counts as an error."""


def run(options):
    paragraph(METHOD, RIGHT)
    table("Runs", *VERDICTS, "Median ESS/call", "Median own time (s)", "Longest")
    first = 1000 * options.seeds[0]
    runs = Runs(
        partial(isolated, measure, time_limit=options.time_limit),
        range(first, first + (options.runs or N_RIDGES)),
    )
    runs[:] = [result for result, _ in runs]
    _, _, rates, seconds = np.transpose(runs)
    row(
        len(runs) + len(runs.failures),
        *verdicts(runs),
        *np.median([rates, seconds], 1),
        max(seconds),
    )


def measure(seed):
    ridge = Ridge(seed)
    with ridge.model(), metered() as usage:
        step = GPHMC(rng=seed, progressbar=False)
        trace = sample(step, 500, tune=400, chains=4, random_seed=seed)
    result = score(compared(trace.posterior["x"].values), compared(ridge.reference), usage)
    return result.is_right, report(trace, step.surrogate).ok, result.ess_per_call, usage.overhead


def compared(x):
    return np.stack([x[..., 0], x[..., 1], np.abs(x[..., 0] - x[..., 1])], axis=-1)
