"""The package's warnings, which point at the user's own line."""

import inspect
import logging
import sys
import traceback
import warnings
from collections.abc import Sequence

log = logging.getLogger("pymc.gphmc")

_N_LISTED = 10

_ENTRIES = {"pymc_gphmc", "pymc", "pytensor"}
_WRAPPERS = {"numpy", "scipy", *sys.stdlib_module_names}  # decorators, `with` and optimisers


class GPHMCWarning(UserWarning):
    """Something that bears on how far a result can be trusted, or on what it costs."""


def warn(message: object) -> None:
    """Give a `GPHMCWarning`, as from the line that entered this package, PyMC or PyTensor."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    depth = 1 + max(depth for depth, package in enumerate(packages) if package in _ENTRIES)
    while depth < len(packages) and packages[depth] in _WRAPPERS:
        depth += 1
    warnings.warn(str(message), GPHMCWarning, stacklevel=min(depth + 1, len(packages)))


def printable(text: str) -> str:
    """Names and a solver's messages may hold terminal codes."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def listed(names: Sequence[str]) -> str:
    """The first few."""
    return printable(", ".join(names[:_N_LISTED])) + " and others" * (len(names) > _N_LISTED)
