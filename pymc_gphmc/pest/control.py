"""A control file with its templates and instruction files, checked against each other."""

import math
from collections.abc import Hashable, Iterator
from functools import cached_property
from pathlib import Path, PureWindowsPath

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.pest.instructions import Instructions, observation_names
from pymc_gphmc.pest.observations import read_equations, read_observations
from pymc_gphmc.pest.parameters import Parameters
from pymc_gphmc.pest.sections import Sections, words
from pymc_gphmc.pest.templates import Template, is_template, narrowest_spaces
from pymc_gphmc.pest.text import read_text

_DIGITS = 14  # that survive the transforms, so that an initial value is written as it was given
_UNSUPPORTED_OPTIONS = "obscov", "observation_covariance", "obscov_filename"
_UNSUPPORTED_MODES = "prediction", "pareto"


class Case:
    """All that a control file describes.

    Attributes
    ----------
    path, folder : Path
        The control file, and its folder, in which the command is run.
    options : dict of str to Line
    parameters : Parameters
    observations : list of Observation
    equations : list of Equation
    command : str
        The line for a shell that runs the program.
    templates, instructions : list of tuple
        Each template and instruction file, with the name of the program's own file.
    spaces : dict of str to Space
        The narrowest space of each parameter that a template has.
    """

    def __init__(self, path: Path) -> None:
        sections = Sections(path)
        self.path = path
        self.folder = sections.folder
        self.options = sections.options
        _refuse_unsupported(sections)
        self.parameters = Parameters(sections)
        self.observations = read_observations(sections)
        self.equations = read_equations(sections, self.parameters.adjustable)
        _check_counts(sections, len(self.parameters.all), len(self.observations))
        if not (commands := sections.lines("model command line")):
            raise sections.first.error("the section '* model command line' is missing.")
        self.command = " && ".join(line.text for line in commands)
        delimiters = self.options.get("additional_ins_delimiters")
        self.templates: list[tuple[Template, str]] = []
        self.instructions: list[tuple[Instructions, str]] = []
        for own, name in _file_pairs(sections):
            if is_template(read_text(own)):
                self.templates.append((Template(own), name))
            else:
                self.instructions.append(
                    (Instructions(own, delimiters.text if delimiters else ""), name)
                )
        self.spaces = narrowest_spaces(template for template, _ in self.templates)
        self._check_parameters()
        self._check_observations()

    def _check_parameters(self) -> None:
        """Refuse a space with no parameter, an unused parameter, and a space that is too narrow."""
        names = {each.name for each in self.parameters.all}
        for name, space in self.spaces.items():
            if name not in names:
                raise space.line.error(f"{name!r} is not a parameter of the control file.")
        used = {each.leader for each in self.parameters.all if each.name in self.spaces}
        for each in self.parameters.adjustable:
            if each.name not in used:
                raise each.line.error(f"the parameter {each.name} is in no template.")
        for values in self.parameters.lower, self.parameters.initial, self.parameters.upper:
            self.spelt(values)

    def _check_observations(self) -> None:
        """Refuse an observation that only the control file has, or only the instructions."""
        lines = observation_names([file for file, _ in self.instructions])
        for each in self.observations:
            if not lines.pop(each.name, None):
                raise each.line.error(f"the observation {each.name} is in no instruction file.")
        for name, line in lines.items():
            raise line.error(f"{name} is not an observation of the control file.")

    def spelt(self, transformed: Array) -> dict[str, str]:
        """Return each parameter's number as text, given the adjustable ones, `transformed`."""
        rows = np.column_stack([self.parameters.numbers(transformed), *self.parameters.bounds])
        spelt: dict[str, str] = {}
        for index, names in self._alike.items():
            number, lower, upper = rows[index].tolist()
            number = min(max(float(f"{number:.{_DIGITS}g}"), lower), upper)
            spelt |= dict.fromkeys(names, self.spaces[names[0]].spell(number, lower, upper))
        return spelt

    @cached_property
    def _alike(self) -> dict[int, list[str]]:
        """The groups of names that get one text, as tied ones may, by the first name's index."""
        firsts: dict[Hashable, int] = {}
        groups: dict[int, list[str]] = {}
        for index, each in enumerate(self.parameters.all):
            if space := self.spaces.get(each.name):
                key = each.leader, each.initial, each.lower, each.upper, each.scale, each.offset
                first = firsts.setdefault((key, space.width), index)
                groups.setdefault(first, []).append(each.name)
        return groups


def _refuse_unsupported(sections: Sections) -> None:
    """Refuse an option or a mode that asks for something other than this posterior."""
    for name in _UNSUPPORTED_OPTIONS:
        if line := sections.options.get(name):
            raise line.error(f"the option {name}, for correlated noise, is not supported.")
    for line in filter(
        None, [*sections.lines("control data")[:1], sections.options.get("pestmode")]
    ):
        for mode in set(words(line._replace(text=line.text.lower()))) & {*_UNSUPPORTED_MODES}:
            raise line.error(f"the mode {mode} is not supported. Use estimation.")


def _check_counts(sections: Sections, n_parameters: int, n_observations: int) -> None:
    """Refuse a file that has fewer rows than its control data announce, as if it was cut short."""
    n_equations = len(sections.lines("prior information"))
    found = {
        "NPAR": n_parameters,
        "NOBS": n_observations,
        "NPARGP": math.inf,
        "NPRIOR": n_equations,
    }
    for line in sections.lines("control data")[1:2]:
        for (name, n), word in zip(found.items(), words(line), strict=False):
            if line.value(word, name) > n:
                raise line.error(f"{name} is {word}, but the file has only {n} such rows.")


def _file_pairs(sections: Sections) -> Iterator[tuple[Path, str]]:
    """Yield the path of each template and instruction file, and the name of the program's file."""
    for section in "model input/output", "model input", "model output":
        for row in sections.rows(section, ("pest_file", "model_file")):
            name = PureWindowsPath(row.text("model_file"))
            if name.anchor or ".." in name.parts:
                raise row.line.error(
                    f"{row.text('model_file')} lies outside the control file's folder, of which "
                    "each run gets a copy. Move the control file up, or that file into its folder."
                )
            yield row.line.file(sections.folder, row.text("pest_file")), name.as_posix()
