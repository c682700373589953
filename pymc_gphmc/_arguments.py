"""Checks on what users pass in."""

from numbers import Integral
from typing import Any

import numpy as np

from pymc_gphmc._types import Seed


def count(name: str, value: Any, least: int = 1) -> Any:
    """`value` as an int, if it is a whole number of at least `least`; None passes."""
    if value is None:
        return None
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def own_stream(rng: Seed) -> np.random.Generator:
    """A generator apart from `rng`'s, so that the same seed may also be given to `pymc.sample`."""
    return np.random.default_rng(np.random.default_rng(0 if rng is None else rng).integers(2**62))
