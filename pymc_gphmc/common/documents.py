"""Convert between the attributes of a record and the plain data that a file holds."""

from typing import Any

Document = dict[str, Any]
"""Nested dictionaries and lists, of numbers, text and arrays."""

# A file's keys never change. These are the ones whose attribute in the code has another name.
_ATTRIBUTES = {
    "heaviest": "best_log_mass",
    "heights": "logp_history",
    "is_contested": "is_finding_modes",
    "slack": "nugget",
}


def to_entry(record: object, keys: tuple[str, ...]) -> Document:
    """Return the attributes of `record` that a file holds under these `keys`."""
    return {key: getattr(record, _ATTRIBUTES.get(key, key)) for key in keys}


def from_entry(entry: Document, keys: tuple[str, ...]) -> dict[str, Any]:
    """Return the values under these `keys`, as keyword arguments for the record's constructor."""
    return {_ATTRIBUTES.get(key, key): entry[key] for key in keys}
