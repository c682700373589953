"""The notebooks run, in this process and at small sizes.

To refresh their stored outputs, at full size:
``jupyter execute --inplace notebooks/*.ipynb``.
"""

import ast
import json
import logging
import re
import shutil

import matplotlib.pyplot as plt
import pytest

from tests.support import ROOT

SMALL = {
    "batch-queue": "DRAWS, MOST_ROUNDS = 30, 1",
    "combustion": "DRAWS, MAX_CALLS = 30, 60",
    "expensive-pde": "CELLS, DRAWS, WORKERS = 5, 20, 1",
    "groundwater": "EXACT = 60",
    "how-it-works": "MH_DRAWS, HMC_DRAWS, GPHMC_DRAWS = 100, 5, 50",
    "population": "SUBJECTS, DRAWS = 5, 30",
    "quick-start": "DRAWS = 50",
    "sloppy-model": "DRAWS, MAX_CALLS = 30, 80",
}
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MACHINE_PATH = re.compile(r"site-packages|(?<![\w<])/(home|Users|root|tmp|var|work)/|\b[A-Z]:\\")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def run_cell(source, names):
    """Run a cell, show its last value and close its figures as a kernel does; count those."""
    tree = ast.parse(source)
    last = (
        tree.body.pop().value
        if isinstance(tree.body[-1], ast.Expr)
        else ast.parse("0").body[0].value
    )
    exec(compile(tree, "<cell>", "exec"), names)
    print(repr(eval(compile(ast.Expression(last), "<cell>", "eval"), names)))
    figures = list(map(plt.figure, plt.get_fignums()))
    for figure in figures:
        figure.draw_without_rendering()
        plt.close(figure)
    return len(figures)


@pytest.mark.slow
@pytest.mark.usefixtures("figures")
@each_notebook
def test_runs_and_draws_the_pictures_that_it_shows(path, tmp_path, monkeypatch, caplog, request):
    if path.stem == "quick-start":  # It shares the demo's compiled code.
        request.getfixturevalue("compiled")
    if path.stem == "groundwater" and not shutil.which("mf6"):
        pytest.skip("MODFLOW 6 is not installed: there is no mf6")
    caplog.set_level(logging.INFO, "pymc")  # Restored afterwards, whatever a notebook sets.
    monkeypatch.chdir(tmp_path)
    cells, names = code_cells(path), {"__name__": "__main__"}
    [sizes] = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    sizes["source"] = [*sizes["source"], "\n", SMALL[path.stem]]
    drawn = [run_cell("".join(cell["source"]), names) for cell in cells]
    assert drawn == [sum("image/png" in o.get("data", {}) for o in c["outputs"]) for c in cells]
    assert any(drawn)


@each_notebook
def test_stored_outputs_hold_no_error_and_no_machine_path(path):
    for output in [output for cell in code_cells(path) for output in cell["outputs"]]:
        assert output["output_type"] != "error"
        texts = [text for kind, text in output.get("data", {}).items() if kind != "image/png"]
        assert not MACHINE_PATH.search(f"{output.get('text', '')} {texts}")
