"""Killed runs, resumed with another BLAS kernel."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy.spatial.distance import cdist

from pymc_gphmc import GPHMC, blackbox, read_store
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.running import prepare_process

N_RUNS = 100
KERNEL = "Sandybridge"
DRAWS = 100
TIMES = np.linspace(0.5, 4, 8)

METHOD = f"""A default run with 2 chains of {DRAWS} draws fits a decay curve in 3 inputs. It is
killed inside a random call, and run again in a new process with `OPENBLAS_CORETYPE={KERNEL}`.
Every second run has no `random_seed`. A call is repeated if the killed process had begun one within
1e-9 of it; the target is 2, the one in flight and the spot check. Extra calls are those of both
processes beyond an undisturbed run's. They also show calls that are lost but not repeated, and vary
because the rest of an exploration takes another path on another kernel."""


class Outcome(NamedTuple):
    is_in_chains: bool
    repeated: int
    extra: int


def run(options):
    paragraph(METHOD)
    rng, outcomes = np.random.default_rng(0), []
    lengths = {seed: undisturbed_calls(seed) for seed in options.seeds}
    for index in range(options.runs or N_RUNS):
        seed = options.seeds[index % len(options.seeds)]
        last_call = int(rng.integers(2, lengths[seed]))
        outcomes.append(killed_and_resumed(seed, index % 2 == 0, last_call, lengths[seed]))
    table("Killed in", "Runs", "On target", "Most repeated", "Median extra", "Most extra")
    for is_in_chains, name in enumerate(["Search or exploration", "The chains"]):
        if group := [each for each in outcomes if each.is_in_chains == is_in_chains]:
            _, repeated, extra = np.transpose(group)
            row(name, len(group), sum(repeated <= 2), max(repeated), np.median(extra), max(extra))


def undisturbed_calls(seed):
    with tempfile.TemporaryDirectory() as folder:
        return len(launch(Path(folder), seed, True, 0))


def killed_and_resumed(seed, is_seeded, last_call, n_undisturbed):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        first = launch(folder, seed, is_seeded, last_call)
        second = launch(folder, seed, is_seeded, 0, OPENBLAS_CORETYPE=KERNEL)
        stored = read_store(folder / "run.db")
    n_kept = len(first) - 1
    # Exploration repeats a few calls on purpose, to see whether the simulator is random.
    deliberate = stored["inputs"].values[n_kept:][stored["repeat"].values[n_kept:]]
    repeated = n_among(second, first) - n_among(deliberate, first[:-1])
    is_in_chains = bool(stored["phase"][:n_kept].isin(["tune", "sample"]).any())
    return Outcome(is_in_chains, repeated, len(first) + len(second) - n_undisturbed)


def n_among(inputs, earlier):
    return int((cdist(inputs, earlier) < 1e-9).any(axis=1).sum())


def launch(folder, seed, is_seeded, last_call, **environment):
    """The inputs of the calls that a new process begins."""
    (folder / "inputs").write_bytes(b"")
    arguments = map(str, (folder, seed, int(is_seeded), last_call))
    environment = os.environ | environment | {"TMPDIR": str(folder)}
    result = subprocess.run([sys.executable, "-m", __name__, *arguments], env=environment)
    if result.returncode not in (0, -signal.SIGKILL if last_call else 0):
        result.check_returncode()
    return np.fromfile(folder / "inputs").reshape(-1, 3)


def calibrate(folder, seed, is_seeded, last_call):
    def decay(x):
        with open(folder / "inputs", "ab", buffering=0) as log:
            log.write(x.tobytes())
            if log.tell() == last_call * x.nbytes:
                os.kill(os.getpid(), signal.SIGKILL)
        return x[0] * np.exp(-x[1] * TIMES) + x[2]

    with pm.Model():
        curve = blackbox(decay, len(TIMES))(pm.LogNormal("x", 0, 0.7, shape=3))
        pm.Normal("y", curve, 0.05, observed=[1.91, 1.37, 1.12, 0.85, 0.77, 0.62, 0.6, 0.52])
        step = GPHMC(store=folder / "run.db", rng=seed, progressbar=False)
        quiet = {"progressbar": False, "compute_convergence_checks": False}
        random_seed = seed if is_seeded else None
        pm.sample(DRAWS, step=step, chains=2, cores=1, random_seed=random_seed, **quiet)


if __name__ == "__main__":
    prepare_process()
    calibrate(Path(sys.argv[1]), *map(int, sys.argv[2:]))
