"""Limits and checks for the arguments that users pass in."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from pymc_gphmc.common.types import Seed

MAX_AUDIT = 100_000  # calls in one audit
MAX_DRAWS = 10_000_000  # draws of all chains together
MAX_STARTS = 10_000  # starts of the search
MAX_WORKERS = 1024


def count(name: str, value: Any, least: int = 1, most: int | None = None) -> Any:
    """Return `value` as an int, or raise if it is not a whole number from `least` to `most`.

    None is returned unchanged. `name` is the argument's name, for the error message.
    """
    if value is None:
        return None
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if most is not None and value > most:
        raise ValueError(f"{name} is {value!r}, and the limit is {most:,}. Ask for fewer.")
    return int(value)


def as_list(names: str | Iterable[str]) -> list[str]:
    """Return one name, or several, as a list with no repeats."""
    return [names] if isinstance(names, str) else [*dict.fromkeys(names)]


def independent_rng(rng: Seed) -> np.random.Generator:
    """Return a generator that is seeded from `rng`, but has a separate stream of numbers.

    The same seed may therefore also be given to `pymc.sample`. None stands for the seed 0.
    """
    return np.random.default_rng(np.random.default_rng(0 if rng is None else rng).integers(2**62))
