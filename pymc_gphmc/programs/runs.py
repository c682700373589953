"""One run of an outside program: prepare its folder, run the command, and collect the result."""

import inspect
import os
import re
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pymc_gphmc.blackboxes.blackbox import check_timeout
from pymc_gphmc.common.arguments import count
from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.execution.call import CallFailed
from pymc_gphmc.execution.child import EXIT_STATUSES_OF_KILLS, KILLED, format_failure
from pymc_gphmc.execution.commands import STARTING, STDERR, STDOUT, run_command
from pymc_gphmc.programs.folders import FailedRuns, ModelFolder, file_hash

_CANNOT_START = 126, 127  # a shell's exit statuses for a command that is missing or cannot be run
_TAIL = 1500  # bytes at the end of each output stream that a failure quotes
_SCRIPTS = ".py", ".sh", ".r", ".jl", ".m", ".pl", ".awk"


class Program:
    """An outside program as a function of arrays.

    A call is `prepare`, the command and `collect`. A queue takes the first and the last of those
    steps here, and the command on a node. `sources` are hashes of whatever `write` and `read` were
    made from.

    Attributes
    ----------
    failed_runs : FailedRuns
        Where the folders of failed runs are kept, which depends only on the working folder, the
        model folder and the command.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        model: ModelFolder,
        write: Callable[..., Any],
        read: Callable[[Path], Any],
        *,
        sources: Sequence[str],
        timeout: float | None,
        keep: int,
    ) -> None:
        self.__name__ = name
        self.__signature__ = inspect.signature(partial(write, None))
        self.command = command
        self.timeout = check_timeout(timeout)
        self._sources = sources
        place = f"{name}-{digest(str(model.path), *command)[:6]}"
        self.failed_runs = FailedRuns(
            Path("failed-runs", place).absolute(), count("keep", keep, least=0)
        )
        self._model = model
        self._write = write
        self._read = read

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        with TemporaryDirectory(prefix="gphmc-", ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch, "run")
            self.prepare(folder, *args, **named)
            try:
                status = run_command(self.command, folder, self.timeout)
            except OSError as error:
                raise EvaluationError(
                    f"{self.__name__} cannot be run: {error}. If it is a script, it must be "
                    "executable and begin with #!, and have no Windows line endings."
                ) from error
            return self.collect(folder, status)

    def prepare(self, folder: Path, /, *args: Any, **named: Any) -> None:
        """Make the run `folder` for these arguments."""
        try:
            folder.mkdir()
            with STARTING:
                self._model.copy_to(folder)
                self._write(folder, *args, **named)
        except OSError as error:  # A full disk says nothing about the inputs.
            raise EvaluationError(f"A run's folder could not be made: {error}") from error

    def collect(self, folder: Path, status: int | None) -> Any:
        """Return the results of a run that ended with this exit `status`, or None for a timeout.

        Raises `CallFailed` for a failed or a killed run, and `EvaluationError` for a wrong set-up.
        """
        self._model.check_links()
        if status == 0:
            try:
                return self._read(folder)
            except EvaluationError:
                raise
            except Exception as error:
                cause = "no usable output: " + format_failure(error).replace(
                    f"{folder}{os.sep}", ""
                )
        elif status is None:
            cause = f"timeout after {self.timeout:g} s"
        elif status in EXIT_STATUSES_OF_KILLS:
            raise CallFailed(f"{KILLED}, with exit status {status}\n{_printed(folder)}")
        else:
            last_words = _tail(folder / STDERR).splitlines()[-1:]
            cause = ": ".join([f"exit status {status}", *last_words])
        failure = f"{cause}\n{_printed(folder)}{self.failed_runs.keep(folder)}"
        if status in _CANNOT_START:
            raise EvaluationError(f"{self.__name__} cannot be run: {failure}")
        raise CallFailed(failure)

    @property
    def code_key(self) -> str:
        """A hash of the program as its next call would find it, with its executable and scripts."""
        # Any word of a line for a shell may name one.
        words = {*self.command, *re.split(r"""[\s;&|<>()'"]+""", " ".join(self.command))}
        scripts = {word for word in words if word.lower().endswith(_SCRIPTS)}
        files = sorted(filter(os.path.isfile, scripts | {shutil.which(w) or "" for w in words}))
        hashes = [file_hash(Path(each)) for each in files]
        return digest(*self.command, *self._sources, *self._model.hashes(), *hashes)


def _printed(folder: Path) -> str:
    """Return the last of what a run printed, on each stream that it used."""
    tails = {"output": _tail(folder / STDOUT), "error": _tail(folder / STDERR)}
    return "".join(f"Its standard {name} ended:\n{text}\n" for name, text in tails.items() if text)


def _tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL))
        return file.read().decode(errors="replace").strip()
