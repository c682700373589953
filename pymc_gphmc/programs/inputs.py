"""Write a program's input files from templates: Jinja's, or PEST's."""

import stat
import traceback
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
import numpy as np

from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.common.types import Array
from pymc_gphmc.pest.templates import Template, is_template, narrowest_spaces
from pymc_gphmc.pest.text import read_text, write_text
from pymc_gphmc.runs.names import labels

_JINJA = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)


class TemplateWriter:
    """A writer that fills `templates`, which map each template to the file that it makes."""

    def __init__(self, templates: Mapping[Path, Path]) -> None:
        texts = {path: read_text(path) for path in templates}
        self._targets = dict(templates)
        self._pest = [Template(path) for path in templates if is_template(texts[path])]
        self._spaces = narrowest_spaces(self._pest)
        self._jinja = {path: text for path, text in texts.items() if not is_template(text)}
        self._jinja_names = {name for each in self._jinja.items() for name in _names_in(*each)}

    def __call__(self, folder: Path, /, **values: Array) -> None:
        try:
            texts = self._filled(values)
        except ValueError as error:
            raise EvaluationError(str(error)) from error
        for path, text in texts.items():
            write_input(folder / self._targets[path], text, path)

    def _filled(self, values: Mapping[str, Array]) -> dict[Path, str]:
        """Return the text that each template gives, and refuse a name that only one side has."""
        numbers: dict[str, float] = {}
        for name, value in values.items():
            own = dict(
                zip(labels([name.lower()], [value.shape]), value.ravel().tolist(), strict=True)
            )
            if name not in self._jinja_names and self._spaces.keys().isdisjoint(own):
                raise ValueError(
                    f"No template uses the argument {name}, so the program would ignore it."
                )
            numbers |= own
        spelt = {}
        for name, space in self._spaces.items():
            if name not in numbers:
                raise space.line.error(f"{name!r} is undefined. The arguments are {[*values]}.")
            spelt[name] = space.spell(numbers[name])
        texts = {template.path: template.filled(spelt) for template in self._pest}
        return texts | {path: _rendered(path, text, values) for path, text in self._jinja.items()}


class _Numbers(np.ndarray):
    """An array that prints every digit of every number, with a line for each row."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) if self.ndim > 1 else " ".join(map(str, self.flat))


def write_input(path: Path, text: str, template: Path) -> None:
    """Write an input file, which is executable if its `template` is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text)
    path.chmod(template.stat().st_mode | stat.S_IWUSR)


def _names_in(path: Path, text: str) -> set[str]:
    """Return the names that a Jinja template expects to be given."""
    try:
        return jinja2.meta.find_undeclared_variables(_JINJA.parse(text))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"In {path}, line {error.lineno}: {error.message}") from None


@cache
def _compiled(text: str) -> jinja2.Template:
    """Return a template, which is kept here because it cannot be pickled for a worker."""
    return _JINJA.from_string(text)


def _rendered(path: Path, text: str, values: Mapping[str, Array]) -> str:
    context: dict[str, Any] = {
        name: value.view(_Numbers) if value.ndim else value.item() for name, value in values.items()
    }
    try:
        return _compiled(text).render(context)
    except (jinja2.TemplateError, TypeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((each.lineno for each in frames[::-1] if each.filename == "<template>"), 1)
        raise ValueError(
            f"In {path}, line {line}: {error}. The arguments are {[*values]}."
        ) from None
