"""The job of a Python simulator on a node. It works in the job's run folder."""

import os
import pickle
from pathlib import Path
from typing import Any

from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.execution.executors import simulate

CALL = "call.pickle"
OUTCOME = "outcome.pickle"


def main() -> None:
    """Make the call that the driver left here, and leave its run or its error in return."""
    folder = Path.cwd()
    home, simulator, phase, point = pickle.loads((folder / CALL).read_bytes())
    os.chdir(home)  # The user's function may open files by relative paths.
    outcome: Any
    try:
        outcome = simulate(simulator, phase, False, point, "")
    except (EvaluationError, InterruptedError) as error:
        outcome = error
    (folder / OUTCOME).write_bytes(pickle.dumps(outcome))
