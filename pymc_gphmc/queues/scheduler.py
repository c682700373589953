"""What a scheduler must do for a campaign to run on it."""

from enum import Enum, auto
from pathlib import Path
from typing import Protocol, runtime_checkable


class JobState(Enum):
    ACTIVE = auto()  # waiting or running
    COMPLETED = auto()
    ABORTED = auto()  # ended by the scheduler, a user or a dead node, or not run to its end


@runtime_checkable
class Scheduler(Protocol):
    """A batch system that runs job arrays. It keeps no state of its own.

    Attributes
    ----------
    max_jobs : int
        The most jobs to have waiting or running at once.
    folder : Path or None
        Where the jobs' folders go, if not beside the store.
    preamble : str
        Lines of Bash that set ``index`` to a job's place in its array, and set up its environment.
    """

    max_jobs: int
    folder: Path | None
    preamble: str

    def max_array_size(self) -> int:
        """Return the most jobs that one array may have."""

    def submit(self, script: Path, n_jobs: int) -> None:
        """Submit jobs with the indices 0 to `n_jobs` - 1, which run `script` in its own folder."""

    def states(self) -> dict[tuple[str, str], JobState] | None:
        """Return the state of each job that is known, or None if there is no answer at present.

        A job is known by the name of its script's folder, and its index.
        """
