"""Reading and writing a surrogate file, which is a zip of a JSON document and its arrays.

The format is specified in docs/surrogate-format.md.
"""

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

FORMAT = "pymc_gphmc surrogate"
VERSION = 7


def write(document: Document, path: FilePath) -> None:
    """Write `document` to `path` atomically, so that a failure leaves any earlier file intact."""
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
    """Return the document in the file at `path`, migrated to the present version."""
    with Path(path).expanduser().open("rb") as file:
        return parse(file, path)


def dump(document: Document, file: BinaryIO) -> None:
    """Write `document` to an open file, with each array as a separate member of the zip."""
    arrays: dict[str, Any] = {}

    def set_aside(value: Array | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[name := str(len(arrays))] = value
        return {"array": name}

    text = json.dumps({"format": FORMAT, "version": VERSION} | document, default=set_aside)
    np.savez_compressed(file, document=np.bytes_(text), **arrays)


def parse(file: BinaryIO, name: FilePath) -> Document:
    """Return the document in an open file, migrated to the present version.

    A ValueError that mentions `name` is raised if the file is damaged or its version is too new.
    """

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
    """Turn errors of these `kinds` into a ValueError that reports the file as damaged."""
    try:
        yield
    except MemoryError:
        raise
    except kinds as error:
        raise ValueError(
            f"{name} is not a saved surrogate, or is damaged ({type(error).__name__}: {error})."
        ) from error
