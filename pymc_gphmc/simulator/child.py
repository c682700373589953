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


def follow(parent: int) -> None:
    """Arrange to die with `parent`, even after `kill -9`, along with any programs started here."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(os.getpid(), signal.SIGKILL)  # The group made below, and never another.

    if os.name == "posix":
        os.setpgid(0, 0)  # Also keeps Ctrl-C from looking like a crash of the simulator.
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
        errors = sys.modules.get("pymc_gphmc.simulator.errors")
        if errors and isinstance(error, errors.EvaluationError):
            raise
        return None, format_failure(error)


def format_failure(error: BaseException) -> str:
    """Return a one-line cause, then the traceback."""
    cause = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    details = "".join(traceback.format_exception(error))
    return f"{_cut(cause, MAX_CAUSE)}\n{_cut(details, MAX_TRACEBACK)}"


def _cut(text: str, limit: int) -> str:
    """Keep both ends of a long text: a solver's log tends to give the reason last."""
    if len(text) <= limit:
        return text
    kept = limit // 2 - 25
    return f"{text[:kept]} [{len(text) - 2 * kept:,} characters cut] {text[-kept:]}"
