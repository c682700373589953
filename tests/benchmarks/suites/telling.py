"""The time of one tell as a campaign's store grows."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pymc as pm

from pymc_gphmc import Campaign, blackbox
from tests.benchmarks.markdown import paragraph, row, table

N_TIMED = 30

METHOD = f"""Milliseconds to tell one numbered row, with 3 inputs and 10 outputs, to a campaign that
has been told all the other runs that it asked for. Each is the median of {N_TIMED} tells."""


def run(options):
    paragraph(METHOD)
    table("Runs in the store", "Milliseconds")
    for n_runs in 200, 20_000:
        row(n_runs, milliseconds(n_runs, options.seeds[0]))


def milliseconds(n_runs, seed):
    with pm.Model(), TemporaryDirectory() as folder:
        pm.Normal("y", blackbox(shape=10)(pm.Normal("x", shape=3)), observed=np.zeros(10))
        campaign = Campaign(store=Path(folder, "campaign.db"), rng=seed)
        results = campaign.ask(n_runs)
        results[[f"y[{i}]" for i in range(10)]] = np.random.default_rng(seed).random((n_runs, 10))
        campaign.tell(results[N_TIMED:])
        times = []
        for number in range(N_TIMED):
            began = perf_counter()
            campaign.tell(results[number : number + 1])
            times.append(perf_counter() - began)
    return 1000 * np.median(times)
