"""The files of a job array, and what they say of each job."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pymc_gphmc.execution.commands import STDERR, STDOUT

_TIMED_OUT = 124, 137  # the exit statuses of `timeout`, if it asks the command to end or kills it

# `mkdir` fails if the scheduler starts the job a second time, in a folder that is no longer clean.
# A solver may catch the signal that ends its job, and exit as if it had failed. The pause lets that
# signal end this script too, so that it leaves no status, and the run counts as lost.
_SCRIPT = """#!/bin/bash
array=$PWD
trap 'exit 1' ERR
{preamble}
trap - ERR
cd "$array/$index" && mkdir started && cd run || exit 1
{command} </dev/null >{stdout} 2>{stderr}
echo $? >../status.part
sleep 1
mv ../status.part ../status
"""


class Job(NamedTuple):
    """One job, which is known by its `folder`."""

    folder: Path

    @property
    def name(self) -> tuple[str, str]:
        """The name of its array, and its index there."""
        return self.folder.parent.name, self.folder.name

    @property
    def run_folder(self) -> Path:
        return self.folder / "run"

    @property
    def has_ended(self) -> bool:
        """Whether it ran its command to the end, and so has a `status`."""
        return (self.folder / "status").exists()

    @property
    def seconds(self) -> float:
        began, ended = ((self.folder / name).stat().st_mtime for name in ("started", "status"))
        return max(0.0, ended - began)

    @property
    def log(self) -> str:
        """The end of what the scheduler and the job's script printed."""
        return "".join(f.read_text(errors="replace") for f in self.folder.glob("*.log"))[-1000:]

    def status(self, timeout: float | None) -> int | None:
        """Return the command's exit status, or None if it ran out of time."""
        status = int((self.folder / "status").read_text())
        is_late = timeout is not None and self.seconds > timeout - 1
        return None if is_late and status in _TIMED_OUT else status

    def remove(self) -> None:
        """Delete the job's files, and first its key, so that no part of it is taken up again."""
        (self.folder / "key").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


def jobs_in(root: Path) -> dict[str, Job]:
    """Return the jobs that earlier drivers left, by their keys."""
    return {path.read_text(): Job(path.parent) for path in sorted(root.glob("*/*/key"))}


def job_script(preamble: str, command: Sequence[str], timeout: float | None) -> str:
    """Return the script of an array whose jobs each run `command`."""
    limit = ["timeout", "--foreground", "--kill-after=5", f"{timeout:f}"] if timeout else []
    words = shlex.join([*limit, *command])
    return _SCRIPT.format(preamble=preamble, command=words, stdout=STDOUT, stderr=STDERR)
