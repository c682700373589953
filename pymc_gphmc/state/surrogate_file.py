"""A surrogate's file: a JSON document and its arrays in a zip (docs/surrogate-format.md)."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pymc_gphmc.common.documents import Document
from pymc_gphmc.common.types import Array, FilePath
from pymc_gphmc.state.migrations import MIGRATIONS, from_version_1

FORMAT, VERSION = "pymc_gphmc surrogate", 6


def write(document: Document, path: FilePath) -> None:
    """A write that fails leaves nothing behind, and any earlier file as it was."""
    path = Path(path).expanduser()
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written, as there is no folder {path.parent}.")
    try:
        with partial.open("wb") as file:
            dump(document, file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: FilePath) -> Document:
    """The file's document, migrated to the present version."""
    with Path(path).expanduser().open("rb") as file:
        return parse(file, path)


def dump(document: Document, file: BinaryIO) -> None:
    arrays: dict[str, Any] = {}

    def set_aside(value: Array | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[name := str(len(arrays))] = value
        return {"array": name}

    text = json.dumps({"format": FORMAT, "version": VERSION} | document, default=set_aside)
    np.savez_compressed(file, document=np.bytes_(text), **arrays)


def parse(file: BinaryIO, name: FilePath) -> Document:
    def put_back(record: dict[str, Any]) -> Any:
        is_set_aside = record.keys() == {"array"} and isinstance(record["array"], str)
        return arrays[record["array"]] if is_set_aside else record

    # Between them zipfile, zlib and NumPy raise a dozen kinds of error for a flipped byte.
    with (
        reporting_damage(name, Exception),
        np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
    ):
        if member := archive.zip and archive.zip.testzip():
            raise ValueError(f"the checksum of {member} is wrong")
        arrays = dict(archive)
        document = json.loads(arrays["document"].item(), object_hook=put_back)
        version = document["version"]
        if version == 1:
            document = from_version_1(document, arrays)
        for migrate in MIGRATIONS[max(0, version - 2) :]:
            document = migrate(document)
        if version <= VERSION:
            return document
    raise ValueError(
        f"{name} has format version {document['version']}, and this release reads up to "
        f"{VERSION}. Upgrade pymc_gphmc."
    )


@contextmanager
def reporting_damage(name: FilePath, *kinds: type[Exception]) -> Iterator[None]:
    """Report errors of these `kinds` as damage to the file."""
    try:
        yield
    except MemoryError:
        raise
    except kinds as error:
        raise ValueError(
            f"{name} is not a saved surrogate, or is damaged ({type(error).__name__}: {error})."
        ) from error
