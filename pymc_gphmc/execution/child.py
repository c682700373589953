"""The code that runs inside a local worker process.

It is sent by value and uses only the standard library: importing this package would import PyMC,
and add seconds to the restart after every timeout.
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

MAX_CAUSE = 500
MAX_TRACEBACK = 10_000

KILLED = "killed from outside"
"""How a failure begins that says nothing about the inputs."""

# SIGKILL and SIGTERM, as Python reports them and as a shell does.
_EXIT_STATUSES_OF_KILLS = (-9, -15, 128 + 9, 128 + 15)


def follow(parent: int) -> None:
    """Arrange to die with `parent`, even after `kill -9`, along with any programs started here."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(os.getpid(), signal.SIGKILL)  # The group made below, and never another.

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
    """Keep a function for `run`: on the process, as code sent by value has no lasting globals."""
    vars(multiprocessing.current_process())["resident"] = pickle.loads(payload)


def run(args: tuple[Any, ...], timeout: float | None) -> Any:
    """Call the loaded function."""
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
    """Return the result, or else the failure as text: not every exception survives pickling."""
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
    if (status := _exit_status(error)) in _EXIT_STATUSES_OF_KILLS:
        cause = f"{KILLED}, with exit status {status}"
    details = "".join(traceback.format_exception(error))
    return f"{_cut(cause, MAX_CAUSE)}\n{_cut(details, MAX_TRACEBACK)}"


def _exit_status(error: BaseException | None) -> int | None:
    """That of the program whose end led to `error`, as a `CalledProcessError` holds it."""
    seen = []
    while error is not None and error not in seen:
        if hasattr(error, "returncode"):
            return error.returncode
        seen.append(error)
        error = error.__cause__ or error.__context__
    return None


def _cut(text: str, limit: int) -> str:
    """Keep both ends of a long text: a solver's log tends to give the reason last."""
    if len(text) <= limit:
        return text
    kept = limit // 2 - 25
    return f"{text[:kept]} [{len(text) - 2 * kept:,} characters cut] {text[-kept:]}"
