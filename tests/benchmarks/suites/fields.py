"""A campaign on a field, beside the ensemble smoother ES-MDA."""

import resource
import tempfile
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np
from iterative_ensemble_smoother import ESMDA
from scipy.stats import ks_2samp

from pymc_gphmc import Campaign, report
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems.sheet import NOISE, Sheet
from tests.benchmarks.running import Runs

WIDTH, EARLY, MOST_ROUNDS = 200, 8, 100

METHOD = f"""A correlated field with exact posterior draws, in rounds of {WIDTH}. Distance is the
largest Kolmogorov-Smirnov distance from those draws at 30 cells, for which {WIDTH} perfect draws
give about 0.12. Misfit is the median sum of squared standardised residuals. ES-MDA has {WIDTH}
members, and its last round gives their outputs."""


def run(options):
    paragraph(METHOD)
    table("Inputs", "Method", "Rounds", "Distance", "Misfit", "ok", "Last round, s", "Peak GB")
    for size in options.cells:
        problem = Sheet(size)
        truth = problem.exact_draws(4000, np.random.default_rng(0))
        row(size, "Exact draws", "-", "-", np.median(problem.misfit(truth)), "-", "-", "-")
        for form in options.priors:
            runs = Runs(partial(campaign, problem, form), options.seeds)
            for stage in range(2):
                results = [each[stage] for each in runs]
                n_rounds, draws, ok, seconds, peak = zip(*results, strict=True)
                figures = np.median([judged(problem, x, truth) for x in draws], axis=0)
                tally = f"{sum(ok)}/{len(options.seeds)}"
                row(size, form, np.median(n_rounds), *figures, tally, np.median(seconds), max(peak))
        for n_rounds in EARLY, int(runs.median(lambda each: each[1][0])):
            draws = [es_mda(problem, n_rounds, seed) for seed in options.seeds]
            figures = np.median([judged(problem, x, truth) for x in draws], axis=0)
            row(size, "ES-MDA", n_rounds, *figures, "-", "-", "-")


def judged(problem, draws, truth):
    cells = np.linspace(0, problem.size - 1, 30).astype(int)
    distance = max(ks_2samp(draws[:, cell], truth[:, cell]).statistic for cell in cells)
    return distance, np.median(problem.misfit(draws))


def campaign(problem, form, seed):
    """The rounds, draws, verdict, seconds of a round and peak memory: early, and at the end."""
    results = []
    with tempfile.TemporaryDirectory() as folder:
        study = Campaign(problem.model(form), store=Path(folder) / "field.db", rng=seed)
        for n_rounds in range(1, MOST_ROUNDS + 1):
            began = process_time()
            problem.step(study, WIDTH)
            is_over = study.done or n_rounds == MOST_ROUNDS
            seconds = process_time() - began
            if n_rounds == EARLY or is_over:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
                trace = study.sample(random_seed=seed)
                draws = trace.posterior["x"].values.reshape(-1, problem.size)
                results.append(
                    (n_rounds, draws, report(trace, study.surrogate()).ok, seconds, peak)
                )
            if is_over:
                return results[0], results[-1]


def es_mda(problem, n_rounds, seed):
    rng = np.random.default_rng(seed)
    members = problem.root @ rng.normal(size=(problem.size, WIDTH))
    smoother = ESMDA(np.full(len(problem.data), NOISE**2), problem.data, n_rounds - 1, rng)
    for _ in range(smoother.num_assimilations()):
        smoother.prepare_assimilation(Y=problem.simulate(members.T).T)
        members = smoother.assimilate_batch(X=members)
    return members.T
