"""Population models."""

import arviz as az
import numpy as np

from pymc_gphmc import GPHMC
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.meter import metered
from tests.benchmarks.problems.population import study
from tests.benchmarks.running import isolated
from tests.benchmarks.samplers import sample

METHOD = """A simulated study of an oral dose, with three parameters and seven samples for each
subject, all returned by one function. A default run makes 4 x 1,000 draws, in a process of its own.
ESS is the smallest of the population's seven parameters and two subjects' own."""


def run(options):
    paragraph(METHOD)
    table("Subjects", "Seed", "Learning calls", "ESS/call", "R-hat", "Overhead (s)", "Peak (GB)")
    for n_subjects in options.subjects:
        for seed in options.seeds:
            try:
                figures, peak = isolated(measure, n_subjects, seed, time_limit=options.time_limit)
                row(n_subjects, seed, *figures, peak)
            except TimeoutError as error:
                row(n_subjects, seed, "-", "-", "-", str(error), "-")


def measure(n_subjects, seed):
    with study(n_subjects, seed), metered() as usage:
        step = GPHMC(rng=seed, progressbar=False)
        columns = np.moveaxis(sample(seed, step=step), -1, 0)
    ess = min(min(az.ess(c), az.ess(c, method="tail", prob=(0.05, 0.95))) for c in columns)
    r_hat = max(map(az.rhat, columns))
    return step.surrogate.n_calls, float(ess) / usage.calls, f"{r_hat:.3f}", usage.overhead
