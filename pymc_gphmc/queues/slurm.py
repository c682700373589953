"""SLURM as a scheduler, through `sbatch`, `squeue` and `scontrol`."""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

from pymc_gphmc.common.arguments import count
from pymc_gphmc.common.errors import WorkerError
from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import FilePath
from pymc_gphmc.queues.scheduler import JobState

_RESERVED = "array", "chdir", "clusters", "test-only", "wait", "wrap"
_ABORTED = "BOOT_FAIL CANCELLED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
_ENDED = dict.fromkeys(_ABORTED.split(), JobState.ABORTED) | {"COMPLETED": JobState.COMPLETED}


class Slurm:
    """A SLURM cluster, for `Campaign.run`. Each run is one job of a job array.

    It needs no accounting. The driver and the nodes must share a file system.

    Parameters
    ----------
    max_jobs : int
        The most jobs to have waiting or running at once.
    folder : path, optional
        Where the jobs' folders go. By default they are beside the store.
    setup : str
        Lines of Bash that each job runs first, such as ``"module load modflow"``.
    **options
        Options of ``sbatch`` for each job. ``cpus_per_task=4`` gives ``--cpus-per-task=4``, and
        ``exclusive=True`` gives ``--exclusive``.

    Examples
    --------
    >>> queue = Slurm(time="00:30:00", partition="short", mem="4G")
    """

    def __init__(
        self,
        *,
        max_jobs: int = 500,
        folder: FilePath | None = None,
        setup: str = "",
        **options: Any,
    ) -> None:
        self.max_jobs = count("max_jobs", max_jobs)
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self.preamble = f"index=$SLURM_ARRAY_TASK_ID\n{setup}"
        options = {name.replace("_", "-"): value for name, value in options.items()}
        for name in options.keys() & {*_RESERVED}:
            raise ValueError(
                f"Slurm cannot pass on --{name}, as it would lose track of its jobs. To limit "
                "their number, use max_jobs=."
            )
        self._flags = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in ({"job-name": "gphmc"} | options).items()
            if value is not None and value is not False
        ]

    def max_array_size(self) -> int:
        settings = _output("scontrol", "show", "config")
        limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", settings)
        return max(1, min(map(int, limits), default=1))

    def submit(self, script: Path, n_jobs: int) -> None:
        array = f"--array=0-{n_jobs - 1}", f"--chdir={script.parent}"
        log = f"--output={str(script.parent).replace('%', '%%')}/%a/job.log"
        try:
            _output("sbatch", log, *self._flags, *array, str(script))
        except WorkerError as error:
            error.add_note("If the cluster limits your number of jobs, pass Slurm(max_jobs=...).")
            raise

    def states(self) -> dict[tuple[str, str], JobState] | None:
        try:
            table = _output("squeue", "--me", "--all", "--array", "-t", "all", "-ho", "%T %K %Z")
        except WorkerError as error:
            warn(f"The campaign goes on waiting for its jobs, although {error}")
            return None
        rows = re.findall(r"^(\S+) (\d+) (.*)$", table, re.M)
        return {
            (Path(folder).name, index): _ENDED.get(state, JobState.ACTIVE)
            for state, index, folder in rows
        }


def _output(*command: str) -> str:
    """Return what one of SLURM's commands prints, or raise with its complaint."""
    # A user's defaults for squeue could hide jobs, which would then be taken for lost.
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")
    }
    try:
        result = subprocess.run(command, env=variables, capture_output=True, errors="replace")
    except OSError as error:
        raise WorkerError(f"{command[0]} cannot be run on this machine: {error}") from error
    if result.returncode:
        raise WorkerError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
