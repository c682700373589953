"""What a job does on its node, and how the driver prepares it and reads its result.

A task's job runs its `command` for at most `timeout` seconds. `prepare` makes the run folder for a
call, and an exception there is a failed call. `collect` returns the run of a job that has ended, or
raises as `call_simulator` does.
"""

import pickle
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from pymc_gphmc.blackboxes.user_function import UserFunction, doubles
from pymc_gphmc.common.errors import WorkerError
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import call_simulator
from pymc_gphmc.execution.child import KILLED
from pymc_gphmc.execution.commands import STDERR
from pymc_gphmc.execution.invocations import Invocation
from pymc_gphmc.execution.processes import serialize
from pymc_gphmc.model.subgraph import GraphSimulator
from pymc_gphmc.queues import node
from pymc_gphmc.queues.jobs import Job
from pymc_gphmc.runs.run import Run


def task_for(simulator: GraphSimulator) -> "ProgramTask | PythonTask":
    """Return a task that needs no Python on the nodes, if a call is one run of a program."""
    is_one_program = simulator.waits_outside and not simulator.has_many_invocations
    return ProgramTask(simulator) if is_one_program else PythonTask(simulator)


class ProgramTask:
    """A task whose node runs only the program's command. The driver writes and reads the files."""

    def __init__(self, simulator: GraphSimulator) -> None:
        self._simulator = simulator
        [self._program] = simulator.programs
        self.command = [*self._program.command]
        self.timeout = self._program.timeout

    def prepare(self, folder: Path, point: Array, phase: str) -> None:
        invocations: list[Invocation] = []

        def record(invocation: Invocation) -> list[Array]:
            invocations.append(invocation._replace(args=doubles(invocation.args)))
            raise InterruptedError  # This ends the dry run.

        self._simulator.dry_run(point, record)
        [(op, args, _)] = invocations
        prepare = UserFunction(partial(self._program.prepare, folder), None)
        prepare(args, op.arguments.keywords)

    def collect(self, job: Job, point: Array, phase: str) -> Run:
        seconds = job.seconds
        status = job.status(self.timeout)
        collect = UserFunction(lambda *_, **__: self._program.collect(job.run_folder, status), None)
        collect.name = self._program.__name__
        simulator = self._simulator.answered_by(
            lambda each: each.op.invoke_other(collect, (), each)
        )
        return replace(call_simulator(simulator, point, phase, False), seconds=seconds)


class PythonTask:
    """A task whose node starts this Python, and calls a pickled copy of the simulator."""

    timeout: float | None = None

    def __init__(self, simulator: GraphSimulator) -> None:
        self._payload = serialize(simulator)
        paths = [str(Path(each).absolute()) for each in sys.path]
        start = f"import sys; sys.path[:0] = {paths!r}; import {node.__name__} as n; n.main()"
        self.command = [sys.executable, "-c", start]

    def prepare(self, folder: Path, point: Array, phase: str) -> None:
        folder.mkdir()
        call = Path.cwd(), self._payload, phase, point
        (folder / node.CALL).write_bytes(pickle.dumps(call))

    def collect(self, job: Job, point: Array, phase: str) -> Run:
        if (path := job.run_folder / node.OUTCOME).exists():
            if isinstance(outcome := pickle.loads(path.read_bytes()), Run):
                return outcome
            raise outcome
        status = job.status(None)
        printed = (job.run_folder / STDERR).read_text(errors="replace")[-2000:]
        if status in (1, 126, 127):  # Python did not start, or did not get as far as the call.
            raise WorkerError(f"A node could not run {sys.executable} with this package: {printed}")
        raise InterruptedError(f"{KILLED}, with exit status {status}\n{printed}")
