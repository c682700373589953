"""Plain data for a file, from the attributes of a record and back."""

from typing import Any

Document = dict[str, Any]
"""Nested dictionaries and lists, of numbers, text and arrays."""


def fields(record: object, names: tuple[str, ...]) -> Document:
    return {name: getattr(record, name) for name in names}


def keys(entry: Document, names: tuple[str, ...]) -> Document:
    return {name: entry[name] for name in names}
