"""A surrogate's file: a JSON document and its arrays in a zip (docs/surrogate-format.md)."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from pymc_gphmc._types import Array, FilePath
from pymc_gphmc.io.migrations import from_version_1

FORMAT, VERSION = "pymc_gphmc surrogate", 2

Document = dict[str, Any]
"""Nested dictionaries and lists, of numbers, text and arrays."""


def write(document: Document, path: FilePath) -> None:
    """An interrupted write leaves any earlier file as it was."""
    arrays: dict[str, Any] = {}

    def set_aside(value: Array | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[name := str(len(arrays))] = value
        return {"array": name}

    text = json.dumps({"format": FORMAT, "version": VERSION} | document, default=set_aside)
    partial = Path(f"{os.fspath(path)}.partial")
    with partial.open("wb") as file:
        np.savez_compressed(file, document=np.bytes_(text), **arrays)
    partial.replace(path)


def read(path: FilePath) -> Document:
    """The file's document, migrated to the present version."""

    def put_back(record: dict[str, Any]) -> Any:
        return arrays[record["array"]] if record.keys() == {"array"} else record

    try:
        with open(path, "rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        document = json.loads(arrays["document"].item(), object_hook=put_back)
        if document["version"] == 1:
            return from_version_1(document, arrays)
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a saved surrogate, or is damaged: {error}") from error
    if document["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {document['version']}, and this release reads up to "
            f"{VERSION}. Upgrade pymc_gphmc."
        )
    return document
