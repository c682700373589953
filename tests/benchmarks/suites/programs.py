"""An outside program on eight workers."""

import contextlib
import shutil
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pymc_gphmc import Campaign, from_pest
from pymc_gphmc.execution.commands import run_command
from pymc_gphmc.model.factorisation import Factorisation
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.running import Runs
from tests.outside import Solver

N_WORKERS, SLEEP = 8, 1

METHOD = f"""A linear solver sleeps {SLEEP} s in every call, and a campaign runs it on {N_WORKERS}
workers. Busy is the time that the calls sleep, over the workers' whole time in `run`. The target is
0.8. With `--pst`, a PEST case is run 20 times at its initial values, to time the copying of its
folder with the filling of its templates, and the reading of its outputs."""


def run(options):
    paragraph(METHOD)
    table("Batch", "Exact runs", "Runs", "Busy", "Busy (worst seed)")
    for batch, exact in (None, 0), (100, 0), (None, 300):
        runs = Runs(partial(busy_share, batch, exact), options.seeds)
        medians = runs.median(lambda each: each[0]), runs.median(lambda each: each[1])
        row(batch or "default", exact, *medians, min(share for _, share in runs))
    if options.pst:
        table("Preparing (s)", "The program (s)", "Reading (s)")
        row(*np.median([*timed_steps(options.pst)], axis=0))


def busy_share(batch, exact, seed):
    with TemporaryDirectory() as home:
        solver = Solver(home, f"sleep {SLEEP}")
        campaign = Campaign(solver.model(), store=Path(home, "study.db"), rng=seed)
        began = time.perf_counter()
        campaign.run(batch=batch, exact=exact, workers=N_WORKERS, progressbar=False)
        n_runs = len(solver.ended())
        return n_runs, n_runs * SLEEP / N_WORKERS / (time.perf_counter() - began)


def timed_steps(path):
    with contextlib.redirect_stdout(None):
        factorisation = Factorisation(from_pest(path)).compile()
    [program] = factorisation.simulator.programs
    [inputs], _ = factorisation.before(factorisation.initial[None])
    with TemporaryDirectory() as home:
        for _ in range(20):
            times = [time.perf_counter()]
            program.prepare(folder := Path(home, "run"), inputs)
            times.append(time.perf_counter())
            status = run_command(program.command, folder, None)
            times.append(time.perf_counter())
            program.collect(folder, status)
            yield np.diff([*times, time.perf_counter()])
            shutil.rmtree(folder)
