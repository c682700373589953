"""What a scheduler must do for a campaign to run on it."""

from pathlib import Path
from typing import Protocol, runtime_checkable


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

    def active(self) -> set[tuple[str, str]] | None:
        """Return the name of the script's folder, and the index, of each job that may yet report.

        The result is None if the scheduler does not answer at present.
        """
