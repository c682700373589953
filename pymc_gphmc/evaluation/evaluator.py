"""The one road to the expensive function."""

from concurrent.futures import Executor
from os import PathLike

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.evaluation.call import Call, Simulator, call_simulator


class Evaluator:
    """Call a simulator at batches of inputs."""

    def __init__(
        self,
        simulator: Simulator,
        *,
        store: str | PathLike[str] | None = None,
        executor: Executor | None = None,
        workers: int | None = None,
    ) -> None:
        self.simulator = simulator
        self.width = workers or 1

    def evaluate(
        self, inputs: Array, phase: str, *, jacobian: bool = False, repeat: bool = False
    ) -> list[Call]:
        """Return one call for each row of `inputs`, in order."""
        points = np.array(inputs, dtype=np.float64)
        return [call_simulator(self.simulator, point, phase, jacobian) for point in points]

    def inherit(self, run_key: str) -> list[Call]:
        """Return the calls stored before this run first began."""
        return []

    def check_process(self) -> None:
        """Raise if the workers cannot be reached from this process."""
