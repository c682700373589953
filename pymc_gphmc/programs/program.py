"""Describe an outside program by its command and its files, and get a blackbox."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pymc_gphmc.blackboxes.blackbox import Shape, blackbox
from pymc_gphmc.common.hashes import function_key
from pymc_gphmc.common.types import FilePath
from pymc_gphmc.pest.instructions import Instructions
from pymc_gphmc.programs.folders import ModelFolder, file_hash
from pymc_gphmc.programs.inputs import TemplateWriter
from pymc_gphmc.programs.outputs import FreshReader, InstructionReader
from pymc_gphmc.programs.runs import Program

Files = Mapping[FilePath, FilePath]


def program(
    command: Sequence[FilePath],
    *,
    folder: FilePath | None = None,
    templates: Files | None = None,
    write: Callable[..., Any] | None = None,
    read: Callable[[Path], Any] | Files,
    shape: Shape | Mapping[str, Shape] = None,
    timeout: float | None = None,
    link: Sequence[str] = (),
    keep: int = 10,
    coarse: Callable[..., Any] | None = None,
) -> Any:
    """Return a blackbox that runs an outside program, in a new copy of `folder` for each call.

    A bad exit status or an output that cannot be read is a failed call. A program that is killed
    from outside is run again, and never counts as zero density.

    Parameters
    ----------
    command : list of str
        The program and its arguments. No shell reads them.
    folder : path, optional
        The files that the program needs. It is never changed.
    templates : dict, optional
        Maps each template, Jinja's or PEST's, to the input file that it makes. Both are relative
        to `folder`. A template names the blackbox's arguments, which are given by keyword.
    write : callable, optional
        In place of `templates`: takes the run's folder and then the blackbox's arguments, and
        writes the input files.
    read : callable or dict
        Takes the run's folder, and returns the results. Or a dict that maps each of PEST's
        instruction files to the output file that it reads.
    shape : int, tuple or dict of those, optional
        As for `blackbox`. By default a function returns one number, and instruction files give a
        named result for each observation.
    timeout : float, optional
        Seconds after which the program is ended, as a failed call.
    link : list of str
        Patterns, such as ``"*.grid"``, for the files or folders that are linked and not copied.
        The program must not write to them.
    keep : int
        How many of the latest failed runs keep their folders, under "failed-runs".
    coarse : callable, optional
        As for `blackbox`.

    Examples
    --------
    >>> solver = program(  # doctest: +SKIP
    ...     ["mf6"], folder="model", templates={"k.dat.j2": "k.dat"}, read=read_heads, shape=40
    ... )
    >>> heads = solver(k=k, recharge=recharge)  # doctest: +SKIP
    """
    if bool(templates) == (write is not None):
        raise TypeError("program needs either templates= or write=, to pass the inputs.")
    base = Path(folder or "").expanduser().absolute()
    inputs = _file_pairs("templates", templates or {}, base)
    outputs = {} if callable(read) else _file_pairs("read", read, base)
    own = [path.relative_to(base) for path in (*inputs, *outputs) if path.is_relative_to(base)]
    omitted = [*own, *inputs.values(), *outputs.values()]
    model = ModelFolder(folder, link, omitted)
    reader: Any
    if callable(read):
        reader = FreshReader(read, model)
    else:
        reader = InstructionReader([(Instructions(f), name) for f, name in outputs.items()], shape)
        shape = reader.shape
    command = checked_command(command, model)
    functions = filter(callable, [write, read])
    function = Program(
        Path(command[0]).name,
        command,
        model,
        write or TemplateWriter(inputs),
        reader,
        sources=[*map(file_hash, (*inputs, *outputs)), *map(function_key, functions)],
        timeout=timeout,
        keep=keep,
    )
    return blackbox(function, () if shape is None else shape, coarse=coarse)


def checked_command(command: Sequence[FilePath], model: ModelFolder) -> list[str]:
    """Return the command as text. A bare name that only the model folder has is looked up there."""
    if isinstance(command, str | os.PathLike) or not command:
        raise TypeError(
            f"command must be a list, such as ['mf6', '--silent'], not {command!r}. No shell "
            "reads it: for one, use ['sh', '-c', line]."
        )
    executable, *arguments = map(str, command)
    if not shutil.which(executable) and Path(executable) in model.copied:
        executable = os.path.join(os.curdir, Path(executable))
    return [executable, *arguments]


def _file_pairs(option: str, pairs: Any, base: Path) -> dict[Path, Path]:
    """Return each of the user's files, with the name of the program's file in a run folder."""
    if not isinstance(pairs, Mapping):
        raise TypeError(
            f"{option} must be a dict from your file to the program's, such as "
            f"{{'k.tpl': 'k.dat'}} or {{'heads.ins': 'heads.csv'}}, not {pairs!r:.80}."
        )
    found = {}
    for own, name in pairs.items():
        if not (paths := [p for p in (base / own, Path(own).absolute()) if p.is_file()]):
            raise FileNotFoundError(f"{option} names {base / own}, which does not exist.")
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"{option} names {name}, which must lie within the run's folder.")
        found[paths[0]] = Path(name)
    return found
