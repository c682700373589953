"""The model folder with its copies, and the place where failed runs are kept."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.common.types import FilePath
from pymc_gphmc.runs.store.schema import is_store

_MARK = ".gphmc"  # a file that marks a folder of run folders, which must not be copied in turn
_COARSEST_CLOCK = 2.0  # seconds that a file system may drop from a copy's time of change


class ModelFolder:
    """The files that a folder held when this object was made.

    Those that match a pattern in `link` are linked and not copied. Those named in `omitted` are
    left out, as are stores and earlier run folders. No folder means no files.
    """

    def __init__(
        self, path: FilePath | None, link: FilePath | Sequence[str], omitted: Collection[Path]
    ) -> None:
        self.path = Path(path or "").expanduser().absolute()
        if not self.path.is_dir():
            raise ValueError(f"folder must be a folder that exists, and {self.path} is not.")
        names = [] if path is None else [*_contents(self.path)]
        self._folders = [name for name in names if (self.path / name).is_dir()]
        files = {*names} - {*self._folders} - {*omitted}
        _check_case(files, omitted)
        patterns = map(str, [link] if isinstance(link, str | os.PathLike) else link)
        linked = {name for pattern in patterns for name in self._matches(pattern, files)}
        self._linked = {name: (self.path / name).stat().st_mtime_ns for name in sorted(linked)}
        self.copied = sorted(files - linked)

    def copy_to(self, folder: Path) -> None:
        """Fill an empty `folder`."""
        for name in self._folders:
            (folder / name).mkdir()
        for name in self.copied:
            shutil.copy2(self.path / name, folder / name)
        for name in self._linked:
            (folder / name).symlink_to(self.path / name)

    def check_links(self) -> None:
        """Raise if a linked file has changed, since all runs share it."""
        for name, changed in self._linked.items():
            if (self.path / name).stat().st_mtime_ns != changed:
                raise EvaluationError(
                    f"{self.path / name} has changed, and all runs share it. If the program "
                    "writes to it, restore it, and take it out of link=."
                )

    def is_untouched(self, folder: Path, name: Path) -> bool:
        """Return whether the copy of a file in a run's `folder` is still as it was copied."""
        try:
            age = (self.path / name).stat().st_mtime - (folder / name).stat().st_mtime
        except FileNotFoundError:
            return False
        return 0 <= age < _COARSEST_CLOCK

    def is_appended_to(self, folder: Path, name: Path) -> bool:
        """Return whether a file in a run's `folder` is its original with more at the end."""
        with suppress(FileNotFoundError), (folder / name).open("rb") as copy:
            original = (self.path / name).read_bytes()
            return bool(original and copy.read(len(original)) == original and copy.read(1))
        return False

    def hashes(self) -> list[str]:
        """Return the name and a hash of the contents of each file."""
        paths = [self.path / name for name in (*self.copied, *self._linked)]
        return [f"{path.name} {file_hash(path)}" for path in paths if path.exists()]

    def _matches(self, pattern: str, files: Collection[Path]) -> list[Path]:
        """Return the `files` that a `pattern` names, or that lie in a folder which it names."""
        found = [n for n in files if any(each.match(pattern) for each in (n, *n.parents[:-1]))]
        if not found:
            raise ValueError(f"link has {pattern!r}, which matches no input file in {self.path}.")
        return found


@dataclass(frozen=True)
class FailedRuns:
    """A folder that keeps the run folders of the latest `n_kept` failures."""

    path: Path
    n_kept: int

    def keep(self, folder: Path) -> str:
        """Move a run's `folder` here, and return a sentence that says where it is."""
        if not self.n_kept:
            return ""
        target = self.path / f"{time.time_ns()}-{uuid.uuid4().hex[:4]}"
        try:
            make_marked(self.path.parent)
            make_marked(self.path)
            shutil.move(folder, target)
        except OSError as error:
            return f"Its folder could not be kept: {error}"
        for old in self.folders()[: -self.n_kept]:
            shutil.rmtree(old, ignore_errors=True)
        return f"Its folder is {target}, until {self.n_kept} later runs have failed."

    def folders(self) -> list[Path]:
        """Return the folders that are kept, oldest first."""
        return sorted(self.path.glob("[0-9]*-????"))


def make_marked(folder: Path) -> None:
    """Make a folder that no model folder's copy will include."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_case(files: Collection[Path], omitted: Collection[Path]) -> None:
    """Refuse an old file that the program would use in place of one whose name differs in case."""
    wanted = {str(name).lower(): name for name in omitted}
    for name in files:
        if other := wanted.get(str(name).lower()):
            raise ValueError(
                f"The model folder has {name}, but the file {other} is named, and case matters "
                "here. Spell it as the program does, or delete the old file."
            )


def _contents(root: Path) -> Iterator[Path]:
    """Yield the relative path of each folder and file, but none that Git, Python or we keep."""
    for parent, folders, files in os.walk(root, followlinks=True):
        base = Path(parent)
        folders[:] = [
            name
            for name in folders
            if name not in (".git", "__pycache__") and not (base / name / _MARK).exists()
        ]
        files = [
            name
            for name in files
            if (base / name).is_file()
            and not is_store(base / name.removesuffix("-journal").removesuffix("-lock"))
        ]
        yield from ((base / name).relative_to(root) for name in (*folders, *files))
