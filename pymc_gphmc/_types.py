"""The array type and the warning category that every part of the package shares."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


class GPHMCWarning(UserWarning):
    """Something that bears on how far a result can be trusted, or on what it costs."""
