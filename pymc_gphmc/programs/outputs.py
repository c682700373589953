"""Read a program's results, and never from a file that an earlier run left in the model folder."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from pymc_gphmc.blackboxes.shapes import parse_shape_option
from pymc_gphmc.common.messages import listed, warn
from pymc_gphmc.pest.instructions import Instructions, observation_names
from pymc_gphmc.programs.folders import ModelFolder


class InstructionReader:
    """A reader that follows instruction `files`, each paired with the output file that it reads.

    A result with a name takes the observation of that name, or else all whose names begin with it.
    A result with no name takes all of them. By default, each observation is a result.
    """

    def __init__(self, files: Sequence[tuple[Instructions, Any]], shape: Any = None) -> None:
        self._files = files
        names = observation_names([file for file, _ in files])
        self.indices = {name: index for index, name in enumerate(names)}
        self.shape = dict.fromkeys(names, ()) if shape is None else shape
        self._layout = {
            key: self._places(key, lengths)
            for key, lengths in parse_shape_option(self.shape).items()
        }

    def __call__(self, folder: Path) -> Any:
        values = np.concatenate([file.read(folder / output) for file, output in self._files])
        results = {key: values[places] for key, places in self._layout.items()}
        return results.get("", results)

    def _places(self, key: str, lengths: Any) -> Any:
        """Return the index of each of a result's numbers among the observations."""
        if lengths == () and key.lower() in self.indices:
            return self.indices[key.lower()]
        places = [index for name, index in self.indices.items() if name.startswith(key.lower())]
        if callable(lengths) or None in lengths or len(places) != math.prod(lengths):
            which = f" whose names begin with {key!r}" * bool(key)
            raise ValueError(
                f"The instructions read {len(places)} observations{which}, which do not make the "
                f"shape {lengths}."
            )
        return np.reshape(places, lengths)


class FreshReader:
    """A user's `function` of a run folder, which is kept from stale output.

    Nothing says which files the function reads. So it is first shown only those that the run has
    written or linked, and none that it has appended to an old copy. If it needs more, it gets the
    other copies too, with a warning, except those of files that some run has written, as they are
    outputs.
    """

    def __init__(self, function: Callable[[Path], Any], model: ModelFolder) -> None:
        self.function = function
        self._model = model
        self._outputs: set[Path] = set()

    def __call__(self, folder: Path) -> Any:
        untouched = {name for name in self._model.copied if self._model.is_untouched(folder, name)}
        written = {*self._model.copied} - untouched
        self._outputs |= written
        stale = untouched | {name for name in written if self._model.is_appended_to(folder, name)}
        try:
            with _hidden(folder, stale):
                return self.function(folder)
        except Exception as error:
            if names := [str(name) for name in stale if name.name in str(error)]:
                error.add_note(f"{listed(names)} may hold old output, from {self._model.path}.")
            if not (others := untouched - self._outputs) or self._reads_only(others, folder):
                raise
            with _hidden(folder, stale - others):
                results = self.function(folder)
            cause = str(error).replace(str(folder), "")
        warn(
            f"read needs a file that the program did not write, and so reads its copy from "
            f"{self._model.path}: {cause} If that is an old output, delete it, as the results are "
            "wrong. If it is an input, list it in link= to end this warning."
        )
        return results

    def _reads_only(self, names: Iterable[Path], folder: Path) -> bool:
        """Return whether the function gives results from the files with these `names` alone."""
        files = {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}
        with suppress(Exception), _hidden(folder, files.difference(names)):
            self.function(folder)
            return True
        return False


@contextmanager
def _hidden(folder: Path, names: Iterable[Path]) -> Iterator[None]:
    """Move some files out of `folder` for the length of the block."""
    with TemporaryDirectory(dir=folder.parent) as aside:
        moved: Mapping[Path, Path] = {
            folder / name: (folder / name).rename(Path(aside, str(index)))
            for index, name in enumerate(names)
        }
        try:
            yield
        finally:
            for home, away in moved.items():
                away.replace(home)
