"""Jobs on a scheduler that starts them at once on this machine, and so also tests the seam."""

import os
import subprocess
import time
from contextlib import closing

import numpy as np
import pytest

from pymc_gphmc import EvaluationError, Slurm
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.queues.runner import Queued
from pymc_gphmc.queues.scheduler import JobState
from tests.linear import predict, traced_model
from tests.marks import posix
from tests.outside import Solver
from tests.support import ROOT

pytestmark = posix


class Immediate:
    max_jobs = 5
    folder = None
    preamble = "index=$INDEX"

    def __init__(self):
        self.jobs = {}
        self.sizes = []

    def max_array_size(self):
        return 3

    def submit(self, script, n_jobs):
        self.sizes.append(n_jobs)
        for index in map(str, range(n_jobs)):
            options = {"cwd": script.parent, "env": os.environ | {"INDEX": index}}
            job = subprocess.Popen(["bash", script], start_new_session=True, **options)
            self.jobs[script.parent.name, index] = job

    def states(self):
        states = {None: JobState.ACTIVE, 0: JobState.COMPLETED}
        return {name: states.get(job.poll(), JobState.ABORTED) for name, job in self.jobs.items()}


@pytest.fixture
def solver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Solver(tmp_path)


def runner_of(model, scheduler, tmp_path):
    return closing(Queued(Factorisation(model).simulator, scheduler, tmp_path / "a; rm x"))


def points(*firsts):
    return np.c_[firsts, np.ones(len(firsts))]


def test_each_way_that_a_job_ends(solver, tmp_path):
    solver.rewrite(
        f"""case $a in
        1.0) exit 3;;
        2.0) exit 0;;
        3.0) exec sleep 600;;
        4.0) mkdir '{tmp_path}/memory' 2>/dev/null && kill -9 $$;;
        5.0) trap 'exit 1' TERM; mkdir '{tmp_path}/cancelled' 2>/dev/null && kill 0;;
        esac"""
    )
    with runner_of(solver.model(timeout=2), scheduler := Immediate(), tmp_path) as runner:
        runs = dict(runner.run(points(*range(7)), "given", False))
    causes = {index: run.failure[:16] for index, run in runs.items() if run.failure}
    assert causes == {1: "exit status 3\nIt", 2: "no usable output", 3: "timeout after 2 "}
    for index in 0, 4, 5, 6:
        assert runs[index].outputs.tolist() == predict(runs[index].inputs).tolist()
    assert (sum(scheduler.sizes), max(scheduler.sizes)) == (7 + 2, 3)
    assert sum(scheduler.sizes[:2]) <= scheduler.max_jobs
    assert not [*tmp_path.glob("a; rm x/*/*/*/")]


def test_a_new_driver_takes_up_the_jobs_of_one_that_stopped(solver, tmp_path):
    solver.rewrite(f"while above $a 1 && test ! -e '{tmp_path}/go'; do sleep 0.1; done")
    scheduler = Immediate()
    with (
        runner_of(solver.model(), scheduler, tmp_path) as runner,
        closing(runner.run(points(0, 1, 2), "given", False)) as finished,
    ):
        next(finished)  # This run has not been stored, so its job must remain.
    with runner_of(solver.model(), scheduler, tmp_path) as runner:
        finished = runner.run(points(0, 1, 2), "given", False)
        early = {next(finished)[0], next(finished)[0]}
        time.sleep(0.6)
        (tmp_path / "go").touch()
        assert (early, next(finished)[0]) == ({0, 1}, 2)
    assert len(solver.begun()) == sum(scheduler.sizes) == 3


def test_a_failure_is_not_believed_if_the_scheduler_says_that_it_ended_the_job(solver, tmp_path):
    """A script exits with 1 when the solver that it wraps is killed for its memory."""
    solver.rewrite(f"if mkdir '{tmp_path}/once' 2>/dev/null; then exit 1; fi")
    scheduler = Immediate()
    scheduler.preamble += f"\ntest -e '{tmp_path}/once' || trap 'exit 9' EXIT"
    with runner_of(solver.model(), scheduler, tmp_path) as runner:
        [(_, run)] = runner.run(points(0), "given", False)
    assert (run.failure, len(solver.begun())) == (None, 2)


def test_a_command_that_the_nodes_lack_is_an_error(solver, tmp_path):
    with (
        runner_of(solver.model(command=["no-such-solver"]), Immediate(), tmp_path) as runner,
        pytest.raises(EvaluationError, match=r"cannot be run.*no-such-solver"),
    ):
        next(runner.run(points(0), "given", False))


@pytest.mark.slow
def test_a_python_simulator_runs_on_the_nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    model = traced_model(lambda x: predict(x) * os.path.exists("README.md") if x[0] else 1 / 0)
    with runner_of(model, Immediate(), tmp_path) as runner:
        runs = dict(runner.run(points(0, 1), "given", False))
    assert runs[0].failure.startswith("ZeroDivisionError")
    assert runs[1].outputs.tolist() == [1.5, 2, 0]


def test_slurm_refuses_an_option_that_would_hide_its_jobs():
    with pytest.raises(ValueError, match="cannot pass on --array"):
        Slurm(array="1-5")
