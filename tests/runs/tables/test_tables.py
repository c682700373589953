"""Tables of runs, as people and their tools write them."""

import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pymc_gphmc import GPHMCWarning
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.tables.table import read_table

UNNAMED = Names({"x": (2,)}, [""])
NAMED = Names({"width": (), "slope": ()}, ["peak", "depth"])

INPUTS = np.array([[1.5, -2.25], [2.5, 3.25], [0.75, 4.5]])
OUTPUTS = np.array([[30.5, 0.004, 7.25], [np.nan] * 3, [12.5, 0.125, 6.75]])
STORM = pd.DataFrame(
    np.c_[INPUTS, OUTPUTS], columns=["width", "slope", "peak", "depth[0]", "depth[1]"]
)
CLEAN = "x[0],x[1],a,b,c\n1.5,-2.25,30.5,0.004,7.25\n2.5,3.25,,,\n0.75,4.5,12.5,0.125,6.75\n"
SPACED = CLEAN.replace(",,,", ",nan,nan,nan").replace(",", " ")


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def saved(text, name="runs.csv", encoding="utf-8"):
    with open(name, "wb") as file:
        file.write(text.encode(encoding))
    return name


def unnamed(source, shape=(3,), **changes):
    return read_table(source, replace(UNNAMED, **changes), [shape])


def named(source, shapes=((), (2,)), **options):
    return read_table(source, NAMED, shapes, **options)


def assert_whole(table):
    assert_array_equal(table.inputs, INPUTS)
    assert_array_equal(table.outputs, OUTPUTS)


def with_outputs(*columns, **others):
    """A frame whose outputs have these names, and hold 0, 1, 2 and so on from left to right."""
    outputs = {name: [float(place)] for place, name in enumerate(columns)}
    return pd.DataFrame({"x[0]": [1.5], "x[1]": [2.5], **outputs, **others})


def as_r_writes(frame, sep=" "):
    lines = [[f'"{name}"' for name in frame]]
    for number, row in enumerate(frame.to_numpy(), start=1):
        lines.append([f'"{number}"', *("NA" if np.isnan(x) else str(x) for x in row)])
    return "".join(sep.join(line) + "\n" for line in lines)


FORMS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "no last line break": CLEAN.rstrip(),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "title": "Run 7 of x and more\nMade on 3 March\n\n" + CLEAN + ",,,\n",
    "savetxt": "# x was varied\n# " + SPACED.replace("30.5", " 3.05D+01"),
    "savetxt with commas": "# x[0] x[1] a b c\n" + CLEAN.partition("\n")[2],
    "a comment as long as the header": "# x was varied by hand\n" + SPACED,
    "empty cells between spaces": CLEAN.replace(",", " "),
    "trailing commas": CLEAN.replace("5\n", "5,\n"),
    "units": CLEAN.replace("c\n", "c\nm,-,m3/s,m,m\n"),
    "joined": CLEAN.replace("\n0.75,4.5", "\nx[1],x[0],a,b,c\n4.5,0.75"),
    "joined savetxt": "# " + SPACED.replace("\n0.75 4.5", "\n# x[1] x[0] a b c\n4.5 0.75"),
    "a code for failure": CLEAN.replace(",,,", ",-9999,-9999,-9999"),
    "a fill value": CLEAN.replace(",,,", ",1e30,1e30,1e30"),
    "remarks": 'a, "X[1]", note, x[0], b, c\n30.5, -2.25, "slow,\nbut fine", 1.5, 0.004, 7.25\n'
    ", 3.25, crashed, 2.5,,\n12.5, 4.5, , 0.75, 0.125, 6.75\n",
    "dakota": "%eval_id interface     x1     x2  f1  f2  f3 \n"
    + "".join(f"{i}   NO_ID  {row} \n" for i, row in enumerate(SPACED.splitlines()[1:], start=1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_for_outputs_with_no_names(form):
    assert_whole(unnamed(saved(FORMS[form])))


WRITERS = {
    "to_csv": lambda frame: frame.to_csv(),
    "to_csv with spaces": lambda frame: frame.to_csv(sep=" "),
    "to_string": lambda frame: frame.to_string() + "\n",
    "write.table": as_r_writes,
    "write.table with commas": lambda frame: as_r_writes(frame, ","),
    "R's names": lambda frame: as_r_writes(frame).replace("[", ".").replace("]", "."),
    "numbered from 1": lambda frame: frame.to_csv().replace("[1]", "_2").replace("[0]", "_1"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_named_columns_are_found_in_any_order_and_the_rest_ignored(writer):
    frame = STORM.assign(seed=41.0, n1=64.0, n2=32.0, walltime=612.5).iloc[:, ::-1]
    table = named(saved(WRITERS[writer](frame)))
    assert_whole(table)
    assert (table.shapes, table.columns) == (((), (2,)), [])


def test_the_table_tells_a_length_that_is_not_declared():
    assert named(STORM, [(), (None,)]).shapes == ((), (2,))
    assert unnamed(with_outputs("y[0]", "y[1]", seed=3, seconds=4), (None,)).shapes == ((2,),)


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (with_outputs("y[2]", "y[0]", "y[1]", seed=1, n=2, seconds=3), [1, 2, 0]),
        (with_outputs("y[0]", "y[1]", "y[2]", "t[0]", "t[1]", "t[2]"), [0, 1, 2]),
        (with_outputs("flow[0]", "flow[1]", "peak"), [0, 1, 2]),
        (with_outputs("y3", "y1", "y2", seconds=9), [1, 2, 0]),
        (with_outputs("z_-20", "z_-2", "z_-1"), [0, 1, 2]),
        (with_outputs("t0.5", "t2", "t10"), [0, 1, 2]),
        (with_outputs("a", "b", "c", converged=True, host="node7", error=np.nan), [0, 1, 2]),
    ],
)
def test_outputs_with_no_names_are_a_family_or_else_all_the_other_numbers(frame, expected):
    assert unnamed(frame).outputs.tolist() == [expected]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (with_outputs("NO3", "NO2", "pH"), "NO3, NO2, whose numbers"),
        (with_outputs("t0_25", "t0_5", "t1_0"), "t0_25, t0_5"),
        (with_outputs("y[0]", "y[2]", "seconds"), r"y\[0\], y\[2\], whose"),
        (with_outputs("y[0]", "y[1]", "seconds"), "2 columns of y, for 3 outputs"),
        (with_outputs("n[0]", "n[1]", "n[2]", a=1, b=2, c=3), "6 columns.* 3 outputs"),
        (with_outputs("a", "b", "c", n1=1, n2=2, n3=3), "6 columns.* 3 outputs"),
        (with_outputs("seed", "n", "seconds", a=np.nan, b=np.nan, c=np.nan), "6 columns"),
        (with_outputs("b", "c", "seconds", a="4,852"), "4 columns"),
    ],
)
def test_columns_that_could_be_read_in_two_ways_are_refused(frame, message):
    with pytest.raises(ValueError, match=message):
        unnamed(frame)


def test_a_family_that_varies_is_told_from_any_number_of_other_columns():
    frame = pd.DataFrame(np.c_[INPUTS, OUTPUTS], columns=["x[0]", "x[1]", "f[0]", "f[1]", "f[2]"])
    assert_whole(unnamed(frame.assign(seed=[1, 2, 3], cells=64, seconds=612.5)))


def test_a_later_table_is_matched_to_the_first_ones_columns():
    columns = unnamed(with_outputs("early", "middle", "late")).columns
    later = with_outputs("late", "seconds", "Early", "middle")
    assert unnamed(later, columns=columns).outputs.tolist() == [[2, 3, 0]]
    with pytest.raises(ValueError, match="no column 'middle', which the first table had"):
        unnamed(later.drop(columns="middle"), columns=columns)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("30.5", "30.5 m"), r"line 2 of runs.csv, column 'a': '30.5 m'"),
        (CLEAN.replace("30.5", '"1,030"'), r"line 2 .*column 'a': '1,030'.*thousands"),
        (CLEAN.replace(",", ";").replace(".", ",").replace("30,5", "1.030"), "'1.030'.*thousands"),
        (CLEAN.replace("3.25", ""), r"line 3 .*column 'x\[1\]'"),
        (CLEAN.replace("x[1]", "z"), r"runs.csv has no column 'x\[1\]'"),
        (CLEAN.replace("a,b", "a,a"), "two columns called 'a'"),
        (CLEAN.replace("0.004", "0,004"), "line 2 of runs.csv: there are 6 cells"),
        (CLEAN.replace(",,,", ""), "line 3 of runs.csv: there are 2 cells"),
        (CLEAN.replace("1.5", "#DIV/0!"), "line 2 .*#DIV/0!"),
        (CLEAN[:-3], "line 4 of runs.csv, column 'c': '6.' may have been cut short"),
        (CLEAN[:-5], "line 4 .* may have been cut short"),
        ("# x[1] x[0] a b c\n# " + SPACED, "Line 1 and line 2 .* could each be the header"),
        ("# " + SPACED.replace("\n0.75", "\n# x[0] x[1] a b d\n0.75"), "Line 1 and line 4"),
        (SPACED.replace("c\n", "c\n# a run with x[1] x[0]\n"), "Line 1 and line 2"),
        (SPACED.partition("\n")[2], "no header in runs.csv"),
        ("", "no header"),
    ],
)
def test_a_bad_file_gets_its_cause(text, message):
    with pytest.raises(ValueError, match=message):
        unnamed(saved(text))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (STORM.drop(columns="depth[1]"), r"no column 'depth\[1\]', where depth has the shape"),
        (STORM.assign(**{"depth[2]": 1.0}), "other columns of 'depth' too"),
    ],
)
def test_a_named_result_of_another_length_is_refused(frame, message):
    with pytest.raises(ValueError, match=message):
        named(frame)


def test_one_column_does_not_serve_for_two_names():
    with pytest.raises(ValueError, match="one column 'k' for two numbers"):
        read_table(pd.DataFrame({"k": [1], "y": [2]}), Names({"k": (), "K": ()}, ["y"]), [()])


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_last_line_that_lacks_cells_is_no_result(end):
    with pytest.warns(GPHMCWarning, match="Line 4 of runs.csv, its last line, was cut short"):
        table = unnamed(saved(CLEAN[: CLEAN.index(",0.125")] + end))
    assert_array_equal(table.outputs, OUTPUTS[:2])


def test_a_count_of_999_among_its_like_is_a_number():
    assert unnamed(with_outputs(a=999, b=450, c=1200)).outputs.tolist() == [[999, 450, 1200]]


def test_what_is_not_text_is_named_and_not_quoted():
    with zipfile.ZipFile("runs.xlsx", "w") as workbook:
        workbook.writestr("sheet.xml", CLEAN)
    for path in "runs.xlsx", saved(CLEAN, encoding="utf-16"):
        with pytest.raises(
            ValueError, match=r"^[ -~]*not text in UTF-8. If it is a workbook[ -~]*$"
        ):
            unnamed(path)


LEFT = STORM[["slope", "width"]]
RIGHT = STORM[["depth[1]", "peak", "depth[0]"]]
SHUFFLE = [2, 0, 1]
PAIRS = {
    "arrays": lambda: (INPUTS, OUTPUTS),
    "dicts": lambda: (dict(LEFT), {"depth": OUTPUTS[:, 1:], "peak": OUTPUTS[:, 0]}),
    "frames by their index": lambda: (LEFT.iloc[SHUFFLE], RIGHT),
    "frames by a column": lambda: (
        LEFT.assign(job=[7, 8, 9]).iloc[SHUFFLE].reset_index(drop=True),
        RIGHT.assign(job=[7, 8, 9]),
    ),
    "inputs as an index": lambda: STORM.set_index(["slope", "width"]),
    "files by their index": lambda: (
        saved(LEFT.iloc[SHUFFLE].to_csv(), "in.csv"),
        saved(RIGHT.to_csv(), "out.csv"),
    ),
    "files by their order": lambda: (
        saved(LEFT.to_csv(index=False), "in.csv"),
        saved(RIGHT.to_csv(index=False), "out.csv"),
    ),
    "files with no header": lambda: [
        np.savetxt(name, part) or name for name, part in [("in", INPUTS), ("out", OUTPUTS)]
    ],
}


@pytest.mark.parametrize("form", PAIRS)
def test_a_pair_is_matched_by_labels_and_index(form):
    assert_whole(named(PAIRS[form]()))


def test_a_batch_is_matched_to_the_numbered_results_that_have_come():
    batch = LEFT.assign(run=[4, 5, 6])
    table = named((batch, RIGHT.assign(run=[4, 5, 6]).iloc[[2, 0]]), may_number=True)
    assert table.numbers.tolist() == [6, 4]
    assert_array_equal(table.inputs, INPUTS[[2, 0]])


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((LEFT, RIGHT.set_axis([1, 2, 3])), "do not match by their index"),
        ((LEFT, RIGHT[:2]), "3 rows of the inputs and the 2 of the outputs"),
        ((INPUTS.T, OUTPUTS), "3 numbers in each row of the inputs, not 2"),
        ((LEFT.set_axis(["a", "b"], axis=1), RIGHT), "no column 'width'"),
    ],
)
def test_a_pair_that_does_not_match_is_refused(pair, message):
    with pytest.raises(ValueError, match=message):
        named(pair)


def test_an_array_is_refused_for_inputs_that_have_no_order():
    with pytest.raises(ValueError, match="by keyword alone"):
        read_table((INPUTS, OUTPUTS), replace(NAMED, is_ordered=False), [(), (2,)])


def test_every_digit_is_read():
    numbers = np.random.default_rng(0).lognormal(0, 9, (200, 5))
    table = named(saved(pd.DataFrame(numbers, columns=STORM.columns).to_csv()))
    assert_array_equal(np.c_[table.inputs, table.outputs], numbers)


@pytest.mark.parametrize("style", ["%.4g", "%.3f", "%.8e"])
def test_the_digits_that_were_written_bound_the_loss(style):
    exact = np.random.default_rng(0).lognormal(0, 2, (200, 2))
    written = np.char.mod(style, exact).astype(float)
    assert (np.abs(written - exact) <= 1.001 * rounding(written)).all()
    assert_allclose(np.max(np.abs(written - exact) / rounding(written)), 1, atol=0.2)


@pytest.mark.parametrize(
    "keys",
    [
        {"member": ["9", "10", "base"]},
        {"run": ["wet", "dry", "mean"]},
        {"case": ["a", "a", "b"], "repeat": [1, 2, 1]},
        {"job": [7, 8, 9], "host": "node7"},
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["frames", "files", "an index"])
def test_a_pair_is_matched_by_any_key(keys, form):
    left = LEFT.assign(**keys).iloc[SHUFFLE].reset_index(drop=True)
    right = RIGHT.assign(**keys).rename(columns=str.upper)
    if form == "files":
        left, right = saved(left.to_csv(index=False), "in"), saved(right.to_csv(index=False), "out")
    assert_whole(named((left.set_index([*keys]) if form == "an index" else left, right)))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"job": [7, 8, 9]}, {"job": [8, 7, 10]}),
        ({"job": ["a", "b", "c"]}, {"job": ["b", "a", "a"]}),
        ({"job": ["a", "a", "b"]}, {"job": ["a", "b", "a"]}),
        ({"job": ["m1", "m2", "m3"]}, {"job": [3, 2, 1]}),
        ({"job": [7, 8, 9], "row": [0, 1, 2]}, {"job": [9, 8, 7], "row": [0, 1, 2]}),
        ({}, {"slope": [4.5, 3.2, -2.2]}),
    ],
)
def test_a_pair_whose_key_disagrees_is_not_matched_by_order(ours, theirs):
    with pytest.raises(ValueError, match=r"do not match by their (job|row|slope)"):
        named((LEFT.assign(**ours), RIGHT.assign(**theirs)))


def test_keys_that_are_too_long_for_a_float_stay_apart():
    keys = {"job": 2**60 + np.arange(3)}
    left = LEFT.assign(**keys).iloc[SHUFFLE].reset_index(drop=True)
    assert_whole(named((left, RIGHT.assign(**keys))))


def test_a_pair_may_share_a_measurement_and_repeat_its_inputs_rounded():
    right = RIGHT.assign(seconds=[60.5, 71.5, 9.5], slope=[-2.2, 3.2, 4.5])
    assert_whole(named((LEFT.assign(seconds=[0.1, 0.3, 0.2]), right)))


def test_fortran_leaves_the_letter_out_of_a_long_exponent():
    table = unnamed(saved(SPACED.replace("30.5", "0.305+102").replace("0.004", "-.4000-200")))
    assert table.outputs[0].tolist() == [0.305e102, -0.4e-200, 7.25]


def test_a_fill_value_is_judged_against_its_own_output():
    table = unnamed(saved(CLEAN.replace("30.5", "250000").replace("0.004", "-999")))
    assert_array_equal(table.outputs[0], [250000, np.nan, 7.25])
    assert unnamed(with_outputs(a=999.9, b=1.5, c=0.2)).outputs.tolist() == [[999.9, 1.5, 0.2]]
