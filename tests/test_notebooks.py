"""The notebooks run in a real kernel, at small sizes.

To refresh their stored outputs, at full size:
``jupyter execute --inplace notebooks/*.ipynb``.
"""

import os
import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT

SMALL = {
    "expensive-pde": "CELLS, DRAWS = 10, 20",
    "how-it-works": "MH_DRAWS, HMC_DRAWS, GPHMC_DRAWS = 100, 10, 50",
    "quick-start": "DRAWS = 50",
}
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MACHINE_PATH = re.compile(r"site-packages|(?<![\w<])/(home|Users|root|tmp|var|work)/|\b[A-Z]:\\")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs_of(notebook))


@each_notebook
def test_runs_and_draws_the_pictures_that_it_shows(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    n_stored = count_pictures(notebook)
    [sizes] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    sizes.source += f"\n{SMALL[path.stem]}"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_pictures(notebook) == n_stored > 0


@each_notebook
def test_stored_outputs_hold_no_error_and_no_machine_path(path):
    for output in outputs_of(nbformat.read(path, as_version=4)):
        assert output.output_type != "error"
        texts = [text for kind, text in output.get("data", {}).items() if kind != "image/png"]
        assert not MACHINE_PATH.search(f"{output.get('text', '')} {texts}")
