"""The linear simulator of `tests.linear` as an outside program, and as a PEST case."""

from pathlib import Path

import numpy as np
import pymc as pm

from pymc_gphmc import program
from tests.linear import DATA

SCRIPT = """#!/bin/sh
read -r a b < in.txt
echo "$a $b" >> '{log}'
above() {{ awk "BEGIN {{ exit !($1 > $2) }}"; }}
{before}
awk '{{ printf "%.17g\\n%.17g\\n%.17g\\n", $1 + $2 / 2, 2 * $2, $1 - $2 }}' in.txt > out.txt
echo "$a $b" >> '{log}.ended'
"""


def read(run):
    return np.loadtxt(run / "out.txt")


class Solver:
    """A model folder under `home`, whose script runs the lines `before` and then solves.

    Those lines know the inputs as $a and $b, and `above x y`. Each run is logged outside the
    folder.
    """

    def __init__(self, home, before=""):
        self.folder = Path(home, "my model")
        self.folder.mkdir(exist_ok=True)
        self._log = Path(home, "log")
        (self.folder / "in.j2").write_text("{{ x }}\n")
        self.rewrite(before)

    def rewrite(self, before=""):
        (self.folder / "solve").write_text(SCRIPT.format(log=self._log, before=before))
        (self.folder / "solve").chmod(0o755)

    def begun(self):
        """The inputs (n, 2) of the runs that began."""
        return _rows(self._log)

    def ended(self):
        return _rows(self._log.with_suffix(".ended"))

    def blackbox(self, **options):
        usual = {"folder": self.folder, "templates": {"in.j2": "in.txt"}, "read": read, "shape": 3}
        return program(options.pop("command", ["solve"]), **usual | options)

    def model(self, **options):
        with pm.Model() as model:
            outputs = self.blackbox(**options)(x=pm.Normal("x", 0, 3, shape=2))
            pm.Normal("y", outputs, 1, observed=DATA)
        return model


def _rows(path):
    return np.array(path.read_text().split() if path.exists() else [], float).reshape(-1, 2)


def n_repeats(rows):
    return len(rows) - len(np.unique(rows, axis=0))


CONTROL = """pcf
* control data
restart estimation
2 4 1 0 1
1 1 single point
* parameter groups
g relative 0.01 0 switch 2 parabolic
* parameter data
A none relative 0 -24 24 g 1 0 1
b none relative 0 -24 24 g 1 0 1
* observation groups
near
* observation data
y3 0.2 1 near
y1 0.4 1 near
Y2 -0.3 1 near
again 0 0 far
* model command line
solve
* model input/output
in.tpl in.txt
out.ins out.txt
more.ins out.txt
++par_sigma_range(16)
"""

FILES = {
    "case.pst": CONTROL,
    "in.tpl": "ptf ~\n~           a           ~ ~           b           ~\n",
    "out.ins": "pif ~\nl1 !y1!\nl1 !y2!\nl1 !y3!\n",
    "more.ins": "pif ~\nl2 !again!\n",
}


def write_case(folder, *changes, files=None, newline="\n"):
    """Write the case with each (old, new) of `changes` made, and return its control file."""
    texts = FILES | (files or {})
    for old, new in changes:
        assert any(old in text for text in texts.values()), old
        texts = {name: text.replace(old, new) for name, text in texts.items()}
    for name, text in texts.items():
        Path(folder, name).write_text(text, "utf-8", newline=newline)
    return Path(folder, "case.pst")
