"""Tables of runs, as people save them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pymc_gphmc.io.digits import rounding
from pymc_gphmc.io.tables import read_table

NAMES = ["x[0]", "x[1]"]
CLEAN = "x[0],x[1],a,b\n1.5,-2.25,30.5,0.004\n2.5,3.25,,\n"

FORMS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "title": "Runs of x[0] and more\n\n" + CLEAN + ",,,\n",
    "savetxt": "# x[0] x[1] a b\n1.5e0  -2.25 3.05D+01 4e-3\n2.5 3.25 nan nan\n",
    "index": ",x[0],x[1],a,b\n0,1.5,-2.25,30.5,0.004\n1,2.5,3.25,NA,NA\n",
    "shuffled": 'a, "X[1]", note, x[0], b\n30.5, -2.25, fine, 1.5, 0.004\n, 3.25, crashed, 2.5,\n',
    "joined": CLEAN.replace("\n2.5", "\nx[0],x[1],a,b\n2.5"),
    "family": "y10,x[0],x[1],seconds,y9\n0.004,1.5,-2.25,7,30.5\n,2.5,3.25,8,\n",
}


def read(text, tmp_path, encoding="utf-8"):
    (tmp_path / "runs.csv").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "runs.csv", NAMES, 2)


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it(form, tmp_path):
    table = read(FORMS[form], tmp_path)
    assert_array_equal(table.inputs, [[1.5, -2.25], [2.5, 3.25]])
    assert_array_equal(table.outputs, [[30.5, 0.004], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("30.5", "30.5 m"), r"line 2 of runs.csv, column 'a': '30.5 m'"),
        (CLEAN.replace("30.5", '"1,030"'), r"line 2 .*column 'a': '1,030'"),
        (CLEAN.replace("3.25", ""), r"line 3 .*column 'x\[1\]'"),
        (CLEAN.replace("x[1]", "z"), r"no column 'x\[1\]'"),
        (CLEAN.replace("a,b", "a,a"), "two columns called 'a'"),
        (CLEAN.replace("0.004", "0,004"), "line 2"),
        ("x[0],x[1],a,b,c\n1,2,3,4,5\n", "2 outputs.*3 columns"),
        (CLEAN.replace("1.5", "#DIV/0!"), "line 2 .*#DIV/0!"),
        ("", "no header"),
    ],
)
def test_a_bad_file_gets_its_cause(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(text, tmp_path)


def test_other_encodings_are_named(tmp_path):
    with pytest.raises(ValueError, match="UTF-8"):
        read(CLEAN, tmp_path, "utf-16")


def test_a_frame_is_matched_by_name_and_arrays_by_place():
    frame = pd.DataFrame({"out": [3.0], "x[1]": [2.0], "x[0]": [1]})
    for source in frame, ([[1, 2]], [3]):
        table = read_table(source, NAMES, 1)
        assert (table.inputs.tolist(), table.outputs.tolist()) == ([[1, 2]], [[3]])
    with pytest.raises(ValueError, match="a row for every run"):
        read_table((np.ones((2, 5)), np.ones(5)), NAMES, 1)


@pytest.mark.parametrize("style", ["%.4g", "%.3f", "%.8e"])
def test_the_digits_that_were_written_bound_the_loss(style):
    exact = np.random.default_rng(0).lognormal(0, 2, (200, 2))
    written = np.char.mod(style, exact).astype(float)
    assert (np.abs(written - exact) <= 1.001 * rounding(written)).all()
    assert_allclose(np.max(np.abs(written - exact) / rounding(written)), 1, atol=0.2)
