"""Simulators whose calls are counted in a file. They are local classes, so they travel by value."""

import os
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pymc_gphmc.runs.names import Names

ROOT = Path(__file__).parents[1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.db"


@pytest.fixture
def first_format(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((ROOT / "tests/runs/store/store_v1.sql").read_text())
    return path


@pytest.fixture
def simulator(tmp_path):
    """Make a simulator from a function of the input vector; `.calls` lists who called it."""
    log = tmp_path / "calls"
    log.touch()

    class Counted:
        def __init__(self, function=np.square, name="square", n_inputs=2, derivative=np.diag):
            self.function, self.derivative = function, derivative
            self.name, self.n_inputs = name, n_inputs
            self.names = Names({"x": (n_inputs,)}, [""])

        def __call__(self, inputs, jacobian):
            with log.open("a") as file:
                print(os.getpid(), file=file)
            result = self.function(inputs)
            outputs = result if isinstance(result, list) else [result]
            return outputs, self.derivative(2 * inputs) if jacobian else None

        @property
        def calls(self):
            return [int(pid) for pid in log.read_text().split()]

    return Counted


@pytest.fixture
def eventually():
    """Wait for a condition to hold."""

    def wait(condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait


@pytest.fixture
def script(tmp_path):
    """Start Python on a script that has a `Simulator` class, counted like the one above."""
    prelude = """
        import os, time
        import numpy as np
        from pymc_gphmc.execution.stored_evaluator import open_evaluator
        from pymc_gphmc.runs.names import Names

        class Simulator:
            name, n_inputs, names = "square", 2, Names()

            def __call__(self, inputs, jacobian):
                with open("calls", "a") as file:
                    print(os.getpid(), file=file)
                if inputs[0] < 0:
                    time.sleep(600)
                return [inputs**2], None
    """
    started = []

    def start(body):
        source = textwrap.dedent(prelude) + textwrap.dedent(body)
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        started.append(
            subprocess.Popen(
                [sys.executable, "-c", source],
                cwd=tmp_path,
                env=environment,
                stdout=subprocess.PIPE,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.stdout.close()
        process.wait()
