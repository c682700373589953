"""Whether separate modes are found, or else the verdict says so."""

import arviz as az
import numpy as np

from pymc_gphmc import GPHMC, report
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems.wells import Wells
from tests.benchmarks.running import Runs
from tests.benchmarks.scoring import MAX_ERROR, VERDICTS, verdicts
from tests.support import sample

N_MIXTURES = 200

METHOD = f"""Random mixtures of two to four normal wells in one to five dimensions, as a
log-likelihood. Each well is the highest over at least 5% of the prior. A third of the runs have
`initvals` on an optimum, and a third beside one. A run makes 4 x 250 draws, and is right if every
well's share of them is within {MAX_ERROR:g} Monte Carlo standard errors."""


def run(options):
    paragraph(METHOD)
    table("Runs", *VERDICTS, "Median learning calls")
    first = 1000 * options.seeds[0]
    runs = Runs(measure, range(first, first + (options.runs or N_MIXTURES)))
    row(len(runs) + len(runs.failures), *verdicts(runs), runs.median(lambda each: each[2]))


def measure(seed, start=lambda wells: wells.initvals):
    wells = Wells(seed)
    with wells.model():
        step = GPHMC(initvals=start(wells), rng=seed, progressbar=False)
        trace = sample(step, 250, chains=4, random_seed=seed)
    draws, masses = trace.posterior["x"].values, wells.masses
    ess = min(float(az.ess(column)) for column in np.moveaxis(draws, -1, 0))
    misses = np.abs(wells.shares(np.concatenate(draws)) - masses)
    errors = misses / np.sqrt((masses * (1 - masses) + 1 / ess) / ess)
    return errors.max() < MAX_ERROR, report(trace, step.surrogate).ok, step.surrogate.n_calls
