"""A campaign that runs itself on a real SLURM, whose arrays have at most 101 jobs."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pymc_gphmc import Campaign, EvaluationError, Slurm
from tests.linear import assert_right
from tests.outside import Solver, n_repeats
from tests.support import ROOT, SEED

pytestmark = pytest.mark.slow

# One run is killed for its memory. Another hangs, and exits as a failure when it is cancelled.
TROUBLE = """
if test "$SLURM_ARRAY_TASK_ID" = 3 && mkdir '{home}/memory' 2>/dev/null; then kill -9 $$; fi
if test "$SLURM_ARRAY_TASK_ID" = 5 && mkdir '{home}/hung' 2>/dev/null; then
    trap 'exit 1' TERM
    echo "${{SLURM_ARRAY_JOB_ID}}_5" > '{home}/hung/job'
    sleep 600 & wait
fi
"""

DRIVER = """
from pymc_gphmc import Campaign, Slurm
from tests.outside import Solver

campaign = Campaign(Solver({home!r}, {before!r}).model(), store="my study.db", rng={seed})
campaign.run(batch=50, exact=300, queue=Slurm(time="00:10:00", partition="queue", max_jobs=150))
"""


def test_a_study_survives_three_killed_drivers_a_cancelled_job_and_a_killed_solver(slurm):
    home = Path.cwd()
    solver = Solver(home, before := TROUBLE.format(home=home))
    source = DRIVER.format(home=str(home), before=before, seed=SEED)
    command = {"args": [sys.executable, "-c", source], "env": os.environ | {"PYTHONPATH": ROOT}}
    for n_ended in 20, 70, 250:
        with subprocess.Popen(**command) as driver:
            while len(solver.ended()) < n_ended and driver.poll() is None:
                time.sleep(0.05)
            assert driver.poll() is None
            driver.kill()
        if n_ended == 70:  # The hung job has not held up the second round.
            subprocess.run(["scancel", Path("hung/job").read_text().strip()], check=True)
    subprocess.run(**command, check=True, timeout=900)

    campaign = Campaign(solver.model(), store="my study.db", rng=SEED)
    assert_right(campaign.sample(random_seed=SEED))
    rounds = campaign.progress
    assert (rounds["told"].iloc[-1], rounds["failed"].sum(), rounds["given_up"].sum()) == (
        300,
        0,
        0,
    )
    assert (len(solver.ended()), n_repeats(solver.begun())) == (rounds["told"].sum(), 2)
    assert not Path("my study.db.jobs").exists()


def test_the_manuals_options_reach_sbatch_and_its_refusal_reaches_the_user(slurm):
    page = (ROOT / "docs" / "batch-queues.md").read_text("utf-8")
    [recipe] = re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)
    solver = Solver(Path.cwd(), 'test "$SLURM_MEM_PER_NODE $LOADED" = "4096 yes" || exit 1')
    campaign = Campaign(solver.model(), store="study.db")
    with pytest.raises(EvaluationError, match="invalid partition specified: short"):
        exec(recipe, {"campaign": campaign})
    with pytest.raises(
        EvaluationError, match=r"(?s)did not come back.*no-module: command not found"
    ):
        campaign.run(queue=Slurm(setup="no-module load solver\ntrue"), progressbar=False)
    queue = Slurm(mem="4G", setup="export LOADED=yes; cd /", folder="jobs 10%j")
    with pytest.warns(UserWarning, match="stopped before"):
        campaign.run(max_runs=100, queue=queue, progressbar=False)
    assert len(solver.ended()) == campaign.progress["told"].sum() == 100
