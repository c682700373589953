"""The advice on a misfit, and its picture, go by the model's names, coords and gaps."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib.dates import date2num

from pymc_gphmc import blackbox, plots, report
from tests.handwritten import handwritten
from tests.support import unaudited

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

SITES = ["weir", "ford", "mill", "$lock"]
DAYS = pd.date_range("2024-03-01", periods=12)
DEPTHS = np.array([5, 0.5, 40, 2, 10, 1, 20, 80])


def normal(mean, **options):
    pm.Normal("y", mean, 0.1, **options)


def multivariate(mean, **options):
    pm.MvNormal("y", mean, 0.01 * np.eye(len(SITES)), **options)


def fitted(coords, wrong, gaps=(), observe=normal):
    """A trace and a surrogate, for data that are 15 deviations too high at the `wrong` places."""
    rng = np.random.default_rng(0)
    shape = tuple(map(len, coords.values()))
    design = rng.uniform(-1, 1, (2, np.prod(shape)))
    data = rng.normal(0, 0.1, shape)
    data[wrong] += 1.5
    for gap in gaps:
        data[gap] = np.nan
    with pm.Model(coords=coords) as model:
        mean = blackbox(lambda x: x @ design, design.shape[1])(pm.Normal("x", shape=2))
        observe(mean.reshape(shape), observed=data, dims=list(coords))
    surrogate = handwritten(model, lambda x: x @ design)
    return unaudited(surrogate), surrogate


@pytest.mark.parametrize(
    ("coords", "wrong", "gaps", "observe", "place"),
    [
        ({"n": range(100, 120)}, 13, [0, 1, 7], normal, "at y[113]"),
        ({"n": range(30)}, [13, 16], [14, 15], normal, "from y[13] to y[16]"),
        ({"depth": [*DEPTHS, *-DEPTHS]}, [1, 3, 5], [], normal, "from y[0.5] to y[2.0]"),
        ({"site": SITES, "n": range(9)}, (2, 4), [(0, 1), 1], normal, "at y[mill, 4]"),
        ({"n": range(9), "site": SITES}, (4, 1), [2], multivariate, "at y[4, ford]"),
    ],
)
def test_the_advice_names_the_users_place(coords, wrong, gaps, observe, place):
    result = report(*fitted(coords, wrong, gaps, observe))
    assert result.misfits == ["y"]
    assert f"does not fit y. It is worst {place}, where the data lie above" in result.advice[0]


def drawn(coords, wrong, gaps=()):
    """The lower axes, where its points lie, and where each line that joins points does."""
    [above], [below] = plots.fit(*fitted(coords, wrong, gaps), var_names="y")
    above.figure.canvas.draw()
    _, *joins, points = below.lines
    np.testing.assert_array_equal(above.lines[0].get_xydata()[:, 0], points.get_xydata()[:, 0])
    return below, points.get_xydata(), [line.get_xydata()[:, 0].tolist() for line in joins]


@pytest.mark.usefixtures("figures")
class TestPicture:
    def test_numbers_are_joined_in_their_order_across_a_gap(self):
        ax, points, joins = drawn({"depth": DEPTHS}, 6, [3])
        assert ax.get_xlabel() == "depth"
        assert points[points[:, 1].argmax(), 0] == 20
        assert joins == [[0.5, 1, 5, 10, 20, 40, 80]]

    def test_each_site_has_a_line_through_time(self):
        ax, _, joins = drawn({"day": DAYS, "site": SITES}, (5, 2))
        assert joins == [date2num(DAYS).tolist()] * len(SITES)
        assert "mill" in ax.texts[0].get_text()

    def test_categories_are_labelled_and_not_joined(self):
        ax, _, joins = drawn({"site": SITES}, 0, [1])
        assert [each.get_text() for each in ax.get_xticklabels()] == ["weir", "mill", "$lock"]
        assert not joins

    def test_repeats_at_one_dose_are_not_joined(self):
        _, points, joins = drawn({"dose": [1, 1, 3, 3, 9, 9]}, 0)
        assert points[:, 0].tolist() == [1, 1, 3, 3, 9, 9]
        assert not joins
