"""Run an outside command, so that neither it nor its children outlive the call or this process."""

import os
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

STDOUT = "gphmc.stdout"
STDERR = "gphmc.stderr"
"""The files in a command's folder that get its two output streams."""

STOP: ContextVar[threading.Event] = ContextVar("stop")
"""An event that, once set, kills the command that this thread is waiting for."""

STARTING = threading.Lock()
"""Held to start a process, and to write a file that may be run.

A process that is starting shares this one's open files, and Linux runs no file that is open for
writing.
"""

_LONGEST_PAUSE = 0.01  # seconds between two looks at a command


def run_command(command: Sequence[str], folder: Path, timeout: float | None) -> int | None:
    """Run `command` in `folder`, and return its exit status, or None if it ran out of time."""
    stop = STOP.get(threading.Event())
    began = time.monotonic()
    with (
        (folder / STDOUT).open("wb") as stdout,
        (folder / STDERR).open("wb") as stderr,
        _mortal_group() as group,
    ):
        streams = {"stdout": stdout, "stderr": stderr}
        process = _start(
            command, cwd=folder, stdin=subprocess.DEVNULL, process_group=group, **streams
        )
        try:
            while process.poll() is None:
                seconds = time.monotonic() - began
                if timeout and seconds > timeout:
                    return None
                if stop.wait(min(_LONGEST_PAUSE, seconds / 4)):
                    raise InterruptedError("The workers were shut down.")
            return process.returncode
        finally:
            process.kill()
            process.wait()


def _start(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    with STARTING:
        return subprocess.Popen(command, **options)


@contextmanager
def _mortal_group() -> Iterator[int | None]:
    """Yield a process group that is killed when the block ends, or when this process dies.

    The group's leader waits on a pipe, which closes in both cases. Ctrl-C does not reach the group,
    and so cannot look like a crash. Windows has no such groups.
    """
    if os.name != "posix":
        yield None
        return
    guard = "/bin/sh", "-c", "read line; kill -s KILL 0"
    with _start(guard, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            os.killpg(leader.pid, 9)  # A process that was forked meanwhile holds the pipe open.
