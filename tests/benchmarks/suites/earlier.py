"""Earlier runs, campaigns and coarse models."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pymc as pm
from scipy.stats import qmc

from pymc_gphmc import Campaign, explore
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.meter import call, metered
from tests.benchmarks.running import Runs
from tests.benchmarks.scoring import GOOD_DISTANCE, distance, score

BATCH = 50
MOST_ROUNDS = 20
N_EXACT = 2000

GIVEN = """Default exploration of lynx_hare as a simulator: alone, with 200 runs at reference draws
widened by half, and with 500 at a Latin hypercube over the prior."""

CAMPAIGN = f"""A campaign in batches of {BATCH}, opened afresh for each round, for up to
{MOST_ROUNDS} rounds or until it is done. Distance is the largest marginal
Kolmogorov-Smirnov distance. ESS and "Right" are of one more round, of {N_EXACT:,} exact runs."""


def run(options):
    if problem := options.problems.get("lynx_hare"):
        paragraph(GIVEN)
        table("Earlier runs", "Learning calls", "Distance")
        for name, inputs in ("None", None), ("Near", near), ("Latin hypercube", hypercube):
            runs = Runs(partial(with_runs, problem, inputs), options.seeds)
            row(name, runs.median(lambda each: each[0]), runs.median(lambda each: each[1]))
    paragraph(CAMPAIGN)
    table("Problem", "Rounds", "Done", "Distance", "On target", "ESS", "Least ESS", "Right")
    for title, problem in options.problems.items():
        if problem.dimension <= 8:
            runs = Runs(partial(campaign, problem), options.seeds)
            rounds, reached = (runs.median(lambda each, i=i: each[i]) for i in (0, 2))
            on_target = runs.tally(lambda each: each[2] <= GOOD_DISTANCE)
            ess = runs.median(lambda each: each[3].ess), min(each[3].ess for each in runs)
            exact = *ess, runs.tally(lambda each: each[3].is_right)
            row(title, rounds, runs.tally(lambda each: each[1]), reached, on_target, *exact)


def simulated(problem, inputs):
    return inputs, np.array([call(problem.simulate, row) for row in inputs])


def near(problem, model, rng):
    logs = np.log(rng.choice(problem.reference.draws, 200, replace=False))[:, : -problem.n_noise]
    return np.exp(logs.mean(axis=0) + 1.5 * (logs - logs.mean(axis=0)))


def hypercube(problem, model, rng):

    draws = pm.draw(model["judged"], 4000, random_seed=rng)[:, : -problem.n_noise]
    levels = qmc.LatinHypercube(draws.shape[1], seed=rng).random(500)
    return np.transpose([np.quantile(*each) for each in zip(draws.T, levels.T, strict=True)])


def distance_of(surrogate, problem, seed):
    draws = surrogate.sample(2500, audit=0, random_seed=seed).posterior["judged"].values
    return distance(np.concatenate(draws), problem.reference.draws)


def with_runs(problem, inputs, seed):
    model, rng = problem.model("simulator"), np.random.default_rng(seed)
    runs = inputs and simulated(problem, inputs(problem, model, rng))
    with metered() as usage:
        surrogate = explore(model, runs=runs, rng=seed, progressbar=False)
    return usage.calls, distance_of(surrogate, problem, seed)


def campaign(problem, seed):
    model = problem.model("simulator")
    with TemporaryDirectory() as folder:
        reopened = partial(Campaign, model, store=Path(folder, "campaign.db"), rng=seed)
        n_rounds, is_done = 0, False
        while n_rounds < MOST_ROUNDS and not is_done:
            current = reopened()
            current.tell(simulated(problem, current.ask(BATCH).drop(columns="run").to_numpy()))
            n_rounds, is_done = n_rounds + 1, current.done
        reached = distance_of(current.surrogate(), problem, seed)
        with metered() as usage:
            asked = reopened().ask(N_EXACT, exact=True)
            reopened().tell(simulated(problem, asked.drop(columns="run").to_numpy()))
            draws = reopened().sample(random_seed=seed).posterior["judged"].values
        return n_rounds, is_done, reached, score(draws, problem.reference.draws, usage)
