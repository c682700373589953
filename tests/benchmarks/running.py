"""Repeat a run over seeds, or give it a process of its own."""

import logging
import math
import multiprocessing
import os
import resource
import sys
import traceback
import warnings
from contextlib import redirect_stdout

import numpy as np
from threadpoolctl import threadpool_limits


def prepare_process():
    """One BLAS thread, so that seconds are core-seconds, and nothing printed but the results."""
    threadpool_limits(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


class Runs(list):
    """The results of `run(seed)` for each seed. A run that raises is noted in `failures`."""

    def __init__(self, run, seeds):
        super().__init__()
        self.failures = []
        for seed in seeds:
            try:
                self.append(run(seed))
            except TimeoutError as error:
                self.failures.append(str(error))
            except Exception as error:
                traceback.print_exc()
                self.failures.append(type(error).__name__)

    def median(self, figure):
        """The median of `figure(result)`."""
        return float(np.median([figure(result) for result in self])) if self else math.nan

    def tally(self, holds):
        """For how many of all the seeds `holds(result)`, with the causes of any failures."""
        causes = f" ({', '.join(sorted(set(self.failures)))})" if self.failures else ""
        return f"{sum(map(holds, self))}/{len(self) + len(self.failures)}{causes}"


def isolated(function, *args, time_limit):
    """Return `function(*args)` and the peak resident gigabytes of the new process that ran it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pymc_gphmc", "tests.benchmarks.problems"])
    with context.Pool(1, prepare_process) as pool:
        pool.apply(os.getpid)  # The clock starts once the process is up.
        try:
            return pool.apply_async(_with_peak_memory, (function, args)).get(time_limit)
        except multiprocessing.TimeoutError:
            raise TimeoutError(f"over {time_limit:g} s") from None


def _with_peak_memory(function, args):
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        result = function(*args)
    unit = 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
