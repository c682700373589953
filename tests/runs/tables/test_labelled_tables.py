"""Tables whose columns hold the model's labels, and variables with any name."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.tables.table import read_table

GAUGES = "weir", "old mill", "ford, upper"
DAYS = [f"2021-03-{day}T00:00:00.000000000" for day in (10, 20, 30)]


def read(source, coords=GAUGES, name="flow"):
    names = Names({"drag": ()}, [name], output_coords={name or "y": [[*map(str, coords)]]})
    return read_table(source, names, [(3,)]).outputs.tolist()


def frame(*columns):
    """Its outputs hold 0, 1, 2 and so on from left to right."""
    return pd.DataFrame([[0.5, *range(len(columns))]], columns=["drag", *columns])


@pytest.mark.parametrize("name", ["flow", ""])
@pytest.mark.parametrize("form", ["flow[{}]", "flow({})", "Flow_{}", "{}"])
def test_labels_are_found_in_any_order(form, name):
    columns = [form.format(gauge) for gauge in GAUGES[::-1]]
    assert read(frame(*columns, "seconds"), name=name) == [[2, 1, 0]]
    with pytest.raises(ValueError, match=r"no column .*weir"):
        read(frame(*columns[:2], "seconds"), name=name)


@pytest.mark.parametrize("name", ["flow", ""])
@pytest.mark.parametrize(
    ("coords", "texts", "expected"),
    [
        (GAUGES, [1, 2, 0], [2, 0, 1]),
        (DAYS, ["2021-03-30", "2021-03-10 00:00:00", "2021-03-20T00:00"], [1, 2, 0]),
        ([0.1 + 0.2, 1.0, 10.0], ["10", "0.30", "1"], [1, 2, 0]),
        ([30, 10, 20], [10, 20, 30], [2, 0, 1]),
        ([1, 2, 3], [0, 1, 2], [0, 1, 2]),
        ([1, 2, 3], [3, 2, 1], [2, 1, 0]),
        ([4, 2, 0], [0, 1, 2, 3, 4], [4, 2, 0]),
        ([2, 0, 1], ["gauge=0", "gauge=1", "gauge=2"], [2, 0, 1]),
    ],
)
def test_positions_dates_and_numbers(coords, texts, expected, name):
    assert read(frame(*(f"flow[{text}]" for text in texts)), coords, name) == [expected]


@pytest.mark.parametrize(
    ("coords", "columns", "name"),
    [
        ([2, 0, 1], ["flow[0]", "flow[1]", "flow[2]"], "flow"),
        ([2, 0, 1], ["y[0]", "y[1]", "y[2]"], ""),
        ([3, 2, 1], ["flow_1", "flow_2", "flow_3"], "flow"),
        ([3, 2, 1], ["q1", "q2", "q3"], ""),
        ([2, 3, 4], ["flow[1]", "flow[2]", "flow[3]"], "flow"),
        ([2, 3, 4], ["y[1]", "y[2]", "y[3]"], ""),
    ],
)
def test_integers_that_could_be_labels_or_positions_are_refused(coords, columns, name):
    with pytest.raises(ValueError, match="could be a label or a position"):
        read(frame(*columns), coords, name)


@pytest.mark.parametrize("coords", [GAUGES, (2, 0, 1)])
def test_arrays_go_by_order_unless_they_have_the_labels(coords):
    values = np.array([[5.0, 6.0, 7.0]])
    turned = pd.DataFrame(values[:, ::-1], columns=list(coords[::-1]))
    for outputs in values, {"flow": values}, {"flow": turned}, xr.DataArray(turned):
        assert read(([[0.5]], outputs), coords) == values.tolist()


def test_an_array_may_have_labels_on_one_axis_alone():
    names = Names({"k": (2, 2)}, ["y"], input_coords={"k": [["silt", "peat"], []]})
    table = pd.DataFrame([range(5)], columns=[*names.input_labels[::-1], "y"])
    assert read_table(table, names, [()]).inputs.tolist() == [[3, 2, 1, 0]]


@pytest.mark.parametrize("name", ["a|b", "a;b", "a,b", "a b", "%clay", "#1", "=a", "run", "Run"])
@pytest.mark.parametrize("sep", [",", "\t", " "])
@pytest.mark.parametrize("is_quoted", [True, False])
def test_a_file_may_hold_delimiters_in_its_names_and_labels(name, sep, is_quoted, tmp_path):
    names = Names({name: ()}, ["flow"], output_coords={"flow": [GAUGES]})
    header = [f'"{x}"' if is_quoted else x for x in [name, *names.output_labels([(3,)])]]
    (path := tmp_path / "runs.txt").write_text(f"{sep.join(header)}\n{sep.join('7123')}\n")
    table = read_table(path, names, [(3,)], may_number=True)
    assert (table.inputs.tolist(), table.outputs.tolist()) == ([[7]], [[1, 2, 3]])
    assert table.numbers is None
