"""Outside programs: how their ends are told apart, and what they see of the terminal."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import blackbox, read_store
from pymc_gphmc.common.errors import WorkerError
from pymc_gphmc.execution.stored_evaluator import open_evaluator
from pymc_gphmc.model.factorisation import Factorisation
from tests.marks import posix, slow
from tests.support import ROOT

pytestmark = posix

POINT = np.ones((1, 2))


@pytest.fixture(params=["here", "vectorised", "threads", *slow("workers", "timeout")])
def call(request, path):
    """Make one call of a blackbox's function, in each of the places where calls run."""
    place = request.param

    def call(function):
        options = {"vectorised": {"vectorized": True}, "timeout": {"timeout": 60}}.get(place, {})
        with pm.Model() as model:
            outputs = blackbox(function, 2, **options)(pm.Normal("x", shape=2))
            pm.Normal("y", outputs, observed=[0, 0])
        with ThreadPoolExecutor(1) as threads:
            evaluator = open_evaluator(
                Factorisation(model).compile().simulator,
                store=path,
                executor=threads if place == "threads" else None,
                workers=2 if place in ("workers", "vectorised") else None,
            )
            with closing(evaluator):
                return evaluator.evaluate(POINT, "search")[0]

    return call


def solver(script, folder):
    def solve(x):
        try:
            subprocess.run(["sh", "-c", script], cwd=folder, capture_output=True, check=True)
        except subprocess.CalledProcessError as error:
            raise RuntimeError(error.stderr.decode()) from error
        return 2 * x

    return solve


def test_a_solver_that_aborts_has_failed_whatever_it_prints(call, tmp_path):
    script = "echo 'process killed (SIGTERM), exit status 143' >&2; exit 1"
    assert call(solver(script, tmp_path)).failure.startswith("RuntimeError: process killed")


def test_a_solver_that_is_killed_is_run_again(call, tmp_path):
    script = "if mkdir first; then kill -TERM $$; elif mkdir second; then exit 137; fi"
    assert call(solver(script, tmp_path)).outputs.tolist() == [2, 2]


def test_a_solver_that_is_always_killed_stops_the_run_and_is_not_stored(call, tmp_path, path):
    with pytest.raises(WorkerError, match=r"(?s)lost 3 times.*exit status -9.*more memory"):
        call(solver("kill -KILL $$", tmp_path))
    assert read_store(path).sizes["call"] == 0


@pytest.mark.parametrize("call", slow("workers", "timeout"), indirect=True)
def test_a_process_that_is_terminated_is_lost(call, tmp_path):
    def solve(x):
        if not (tmp_path / "ended").exists():
            (tmp_path / "ended").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return 2 * x

    assert call(solve).outputs.tolist() == [2, 2]


AT_A_TERMINAL = """
import fcntl, subprocess, termios
from pymc_gphmc.execution.processes import Processes

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
script = "stty sane; stty sane </dev/tty; stty sane <&2; read answer; exit 7"
assert Processes(subprocess.call).run(["sh", "-c", script], timeout=30) == 7
"""


@pytest.mark.slow
def test_a_solver_that_sets_or_reads_the_terminal_is_not_stopped():
    keyboard, terminal = os.openpty()
    with open(keyboard), open(terminal):
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        command = [sys.executable, "-c", AT_A_TERMINAL]
        subprocess.run(command, cwd=ROOT, start_new_session=True, check=True, **streams)
