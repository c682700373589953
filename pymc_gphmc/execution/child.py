"""The code that runs inside a local worker process.

This module is pickled by value and uses only the standard library. Importing the package would
import PyMC, and add seconds to the restart after every timeout.
"""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

MAX_CAUSE = 500  # characters
MAX_TRACEBACK = 10_000  # characters

KILLED = "killed from outside"
"""The first words of the failure of a lost call, which says nothing about the inputs."""

_KILLING_SIGNALS = 1, 2, 9, 15, 24  # SIGHUP, SIGINT, SIGKILL, SIGTERM and SIGXCPU
EXIT_STATUSES_OF_KILLS = [status for n in _KILLING_SIGNALS for status in (-n, 128 + n)]
"""The statuses of a program that such a signal ended, in Python and in a shell."""


def follow(parent: int) -> None:
    """Make this process, and any program that it starts, die with `parent`, even on `kill -9`."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(os.getpid(), signal.SIGKILL)  # This is only ever the group made below.

    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)  # A solver that prompts must not wait for an answer.
    if os.name == "posix":
        # With no terminal, Ctrl-C cannot look like a crash, nor `stty` suspend the simulator.
        os.setsid()
        threading.Thread(target=watch, daemon=True).start()
        # A program that inherited the pipes to the parent would hide a crash for as long as it ran.
        with suppress(OSError):
            for descriptor in map(int, os.listdir("/dev/fd")):
                with suppress(OSError):
                    os.set_inheritable(descriptor, descriptor <= 2)


def load(payload: bytes) -> None:
    """Unpickle a function, and keep it for `run`.

    The function is kept on the process object, as code pickled by value has no lasting globals.
    """
    vars(multiprocessing.current_process())["resident"] = pickle.loads(payload)


def run(args: tuple[Any, ...], timeout: float | None) -> Any:
    """Return the result of the function that `load` kept, called on `args`."""
    function = vars(multiprocessing.current_process())["resident"]
    if timeout is None:
        return function(*args)
    # The parent enforces the timeout. Should it be gone, this timer works without the GIL.
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(timeout + 5, exit=True, file=nowhere)
        try:
            return function(*args)
        finally:
            faulthandler.cancel_dump_traceback_later()


def attempt(function: Callable[..., Any], args: Any, named: Any) -> tuple[Any, str | None]:
    """Return (result, None) if `function` succeeds, or else (None, the failure as text).

    The failure is text because not every exception survives pickling. An `EvaluationError` is
    raised as it is.
    """
    try:
        return function(*args, **named), None
    except (Exception, SystemExit) as error:
        errors = sys.modules.get("pymc_gphmc.common.errors")
        if errors and isinstance(error, errors.EvaluationError):
            raise
        return None, format_failure(error)


def format_failure(error: BaseException) -> str:
    """Return a one-line cause, then the traceback."""
    cause = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    if (status := _exit_status(error)) in EXIT_STATUSES_OF_KILLS:
        cause = f"{KILLED}, with exit status {status}"
    details = "".join(traceback.format_exception(error))
    return f"{_cut(cause, MAX_CAUSE)}\n{_cut(details, MAX_TRACEBACK)}"


def _exit_status(error: BaseException | None) -> int | None:
    """Return the exit status that `error` or one of its causes holds as `returncode`, or None."""
    seen = []
    while error is not None and error not in seen:
        if hasattr(error, "returncode"):
            return error.returncode
        seen.append(error)
        error = error.__cause__ or error.__context__
    return None


def _cut(text: str, limit: int) -> str:
    """Return both ends of a `text` over `limit`, as a solver's log often gives the reason last."""
    if len(text) <= limit:
        return text
    kept = limit // 2 - 25
    return f"{text[:kept]} [{len(text) - 2 * kept:,} characters cut] {text[-kept:]}"
