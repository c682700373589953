"""A slow simulator on 32 Dask workers."""

import time
from functools import partial
from importlib.util import find_spec

from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems.small import Epidemic
from tests.benchmarks.running import Runs
from tests.benchmarks.samplers import gphmc
from tests.benchmarks.scoring import RIGHT, score

N_WORKERS, SLEEP = 32, 0.5

METHOD = f"""The epidemic simulator sleeps {SLEEP} s in every call. A default run is given the
executor of {N_WORKERS} Dask workers, which are threads that talk over TCP on loopback. The speed-up
is the time that the same calls would sleep in a row, over the run's wall time. The targets are a
speed-up of 16, and 0.5 effective draws per call."""


class SlowEpidemic(Epidemic):
    def __init__(self):
        self.delay = 0
        super().__init__()
        self.delay = SLEEP

    def simulate(self, x):
        time.sleep(self.delay)
        return super().simulate(x)


def run(options):
    if not find_spec("distributed"):
        paragraph("Skipped: `dask[distributed]` is not installed.")
        return
    import dask
    from distributed import Client

    paragraph(METHOD, RIGHT)
    table("Right", "Calls", "ESS/call", "In a row (s)", "Wall time (s)", "Speed-up")
    workers = {"n_workers": N_WORKERS, "threads_per_worker": 1, "memory_limit": None}
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),  # 32 would fill a core.
        Client(processes=False, **workers, **loopback) as client,
    ):
        measure = partial(timed, client.get_executor(), Epidemic().reference.draws)
        runs = Runs(measure, options.seeds)
    row(
        runs.tally(lambda each: each.is_right),
        runs.median(lambda each: each.calls),
        runs.median(lambda each: each.ess_per_call),
        runs.median(lambda each: SLEEP * each.calls),
        runs.median(lambda each: each.seconds),
        runs.median(lambda each: SLEEP * each.calls / each.seconds),
    )


def timed(executor, reference, seed):
    draws, usage = gphmc(SlowEpidemic(), "simulator", seed, executor=executor)
    return score(draws, reference, usage)
