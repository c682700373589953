"""The manual's recipes on a real queue, as pasted but for their sizes, times and addresses."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pymc_gphmc import read_store
from tests.linear import posterior
from tests.support import ROOT, assert_moments

pytestmark = pytest.mark.slow

# One call waits in another program until its worker is ended.
SCRIPT = """
import os
import subprocess

import numpy as np
import pymc as pm

from pymc_gphmc import GPHMC, blackbox

def solve(x):
    with open("calls", "ab") as calls:
        calls.write(b".")
    if os.path.getsize("calls") >= 20 and not os.path.exists("hung"):
        os.mkdir("hung")
        subprocess.run(["sleep", "600"], check=True)
    return np.array([x[0] + x[1] / 2, 2 * x[1], x[0] - x[1]])

with pm.Model() as model:
    pm.Normal("y", blackbox(solve, 3)(pm.Normal("x", 0, 3, shape=2)), observed=[0.4, -0.3, 0.2])
{recipe}
if "trace" in globals():  # Under MPI, one rank has it.
    np.save("draws.npy", trace.posterior["x"].values)
"""

SMALL = {"workers=32": "workers=2, starts=1", "chains=4": "draws=100, tune=10, chains=2"}


def recipe(page, word, changes):
    """The block of `page` that holds `word`, with `changes` made to it."""
    blocks = re.findall(
        r"^```\w+\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.M | re.S
    )
    [block] = [each for each in blocks if word in each]
    for old, new in changes.items():
        assert old in block
        block = block.replace(old, new)
    return block


def submit(script):
    """Run a job to its end, and say whether it succeeded."""
    Path("job.sh").write_text(script)
    return subprocess.run(["sbatch", "--wait", "job.sh"], timeout=600).returncode == 0


def assert_nothing_was_lost_or_failed():
    assert Path("hung").exists()
    assert not any(read_store("run.db")["failure"].values)
    truth = posterior()
    assert_moments(np.load("draws.npy"), truth.mean, np.sqrt(np.diag(truth.cov)))


@pytest.mark.parametrize("lifetime", ["45s", "11h"], ids=["retired", "killed"])
def test_dask_jobqueue_repeats_a_call_whose_worker_ends(slurm, lifetime):
    pytest.importorskip("dask_jobqueue")
    loopback = 'interface="lo", scheduler_options={"dashboard_address": "127.0.0.1:0"}'
    changes = {
        '"11h"': f'"{lifetime}"',
        '"10m"': '"2s"',
        'walltime="12:00:00"': f'walltime="00:01:00", {loopback}',
        "minimum_jobs=32, maximum_jobs=32": "minimum_jobs=2, maximum_jobs=2",
    }
    source = SCRIPT.format(recipe=recipe("parallel.md", "SLURMCluster", changes | SMALL))
    Path("calibrate.py").write_text(source)
    subprocess.run([sys.executable, "calibrate.py"], check=True, timeout=900)
    assert lifetime != "11h" or "Time limit exhausted" in slurm.read_text()
    assert_nothing_was_lost_or_failed()


def test_dask_mpi_resumes_after_its_job_is_killed_at_its_time_limit(slurm, monkeypatch):
    pytest.importorskip("dask_mpi")
    if not shutil.which("mpirun"):
        pytest.skip("MPI is not installed: there is no mpirun")
    for name, value in {
        "ALLOW_RUN_AS_ROOT": "1",
        "ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "MCA_btl": "self,vader",
        "MCA_oob_tcp_if_include": "lo",
        "MCA_hwloc_base_binding_policy": "none",
        "MCA_mpi_yield_when_idle": "1",
    }.items():
        monkeypatch.setenv(f"OMPI_{name}", value)
    changes = {"nthreads=1": 'nthreads=1, interface="lo", dashboard_address="127.0.0.1:0"'}
    source = SCRIPT.format(recipe=recipe("parallel.md", "dask_mpi", changes | SMALL))
    Path("calibrate.py").write_text(source)
    job = f"#!/bin/sh\n#SBATCH -n 4 --time={{}}\nmpirun -np 4 '{sys.executable}' calibrate.py\n"
    for minutes in 1, 2:  # On a busy machine, starting up can take the whole first minute.
        if Path("hung").exists():
            break
        assert not submit(job.format(minutes))
        assert "Time limit exhausted" in slurm.read_text()
    assert submit(job.format(4))
    assert read_store("run.db").sizes["call"] >= Path("calls").stat().st_size - 3
    assert_nothing_was_lost_or_failed()
