"""The package's logger and warnings, and the formatting of names in messages."""

import inspect
import logging
import sys
import traceback
import warnings
from collections.abc import Sequence

log = logging.getLogger("pymc.gphmc")

_N_LISTED = 10  # the most names that a message lists

_ENTRY_PACKAGES = {"pymc_gphmc", "pymc", "pytensor"}
_WRAPPERS = {"numpy", "scipy", *sys.stdlib_module_names}  # decorators, `with` and optimisers


class GPHMCWarning(UserWarning):
    """A warning about how far a result can be trusted, or about what it costs."""


def warn(message: object) -> None:
    """Give a `GPHMCWarning` that points at the user's call into this package, PyMC or PyTensor."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    depth = 1 + max(depth for depth, package in enumerate(packages) if package in _ENTRY_PACKAGES)
    while depth < len(packages) and packages[depth] in _WRAPPERS:
        depth += 1
    warnings.warn(str(message), GPHMCWarning, stacklevel=min(depth + 1, len(packages)))


def printable(text: str) -> str:
    """Return `text` with "?" in place of each unprintable character.

    Names and a solver's messages may hold terminal control codes.
    """
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def listed(names: Sequence[str]) -> str:
    """Return the first few `names` joined by commas, with "and others" if there are more."""
    return printable(", ".join(names[:_N_LISTED])) + " and others" * (len(names) > _N_LISTED)
