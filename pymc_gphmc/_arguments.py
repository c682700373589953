"""Checks on what users pass in."""

from numbers import Integral
from typing import Any


def count(name: str, value: Any, least: int = 1) -> Any:
    """`value` as an int, if it is a whole number of at least `least`; None passes."""
    if value is None:
        return None
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
