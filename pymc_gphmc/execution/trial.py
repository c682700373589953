"""Make the first call alone, so that a wrong set-up stops with its cause and spends no batch."""

from collections.abc import Callable
from contextlib import closing

from pymc_gphmc.common.errors import EvaluationError, LostCalls, WorkerError
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import Finished
from pymc_gphmc.runs.run import Run

N_TRIALS = 3  # failed calls that show a wrong set-up, since a solver may fail at some inputs


class Trial:
    """Whether a simulator has yet worked, where its calls are now made."""

    def __init__(self, name: str, *, has_passed: bool) -> None:
        self.has_passed = has_passed
        self._name = name
        self._n_failures = 0

    @property
    def n_left(self) -> int:
        """The calls that it may yet take. A smaller batch would have its failures stored."""
        return 0 if self.has_passed else N_TRIALS - self._n_failures

    def run(self, run_batch: Callable[[Array], Finished], points: Array) -> Finished:
        """Yield what `run_batch` does, but call one point at a time until one has worked.

        Failures are held back until then, as those of a wrong set-up must not be stored.
        """
        held: list[tuple[int, Run]] = []
        while not self.has_passed and len(held) < len(points):
            index = len(held)
            try:
                [(_, run)] = run_batch(points[index : index + 1])
            except LostCalls as error:
                raise WorkerError(f"The first call did not come back. {error}") from error
            held.append((index, run))
            self.has_passed = run.failure is None
            self._n_failures += not self.has_passed
            if self._n_failures >= N_TRIALS:
                raise self._error(held[0][1])
        yield from held
        with closing(run_batch(points[len(held) :])) as finished:
            for index, run in finished:
                yield len(held) + index, run

    def _error(self, first: Run) -> EvaluationError:
        return EvaluationError(
            f"The first {N_TRIALS} calls of {self._name} failed, so no more were made. Mend its "
            "set-up or, if it fails at just those inputs, pass initvals= with a point that works. "
            f"At the inputs {first.inputs}: {first.failure}"
        )
