"""The package's warnings, which point at the user's own line."""

import inspect
import sys
import warnings

# The frames that can lie between a user's call and ours.
_LIBRARIES = {"pymc_gphmc", "pymc", "pytensor", "numba", "numpy", "scipy", *sys.stdlib_module_names}


class GPHMCWarning(UserWarning):
    """Something that bears on how far a result can be trusted, or on what it costs."""


def warn(message: object) -> None:
    """Give a `GPHMCWarning`, as from the innermost caller that is no library's."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back and _is_library(frame.f_globals.get("__name__", "")):
        level, frame = level + 1, frame.f_back
    warnings.warn(str(message), GPHMCWarning, stacklevel=level)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
