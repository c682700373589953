from contextlib import nullcontext

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

from pymc_gphmc import GPHMCWarning, blackbox, data_worth, forecast, plots
from pymc_gphmc.analysis import worth_draws
from tests.benchmarks.problems.designs import LinearGaussian, autoregression, dataset
from tests.support import SEED

pytestmark = pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")

A, B, C, D = np.random.default_rng(SEED).normal(size=(4, 2000))
# The worths are 4/5, 4/5 (nearly the same reading), 1/5 and 0.
DRAWS = dataset(reading=np.c_[A, A + 0.01 * D, B, C], target=2 * A + B)
WORTHS = [0.8, 0.8, 0.2, 0]


def assert_within(result, exact, name="worth"):
    """Within twice the half-widths of the 95% intervals, which is four standard errors."""
    margins = result[f"{name}_upper"] - result[f"{name}_lower"]
    assert np.all(abs(result[name] - np.array(exact)) <= margins + 1e-3), result[name].values
    assert margins.max() < 0.15


def test_linear_gaussian_worths_and_picks(figures):
    case = LinearGaussian(np.random.default_rng(SEED), 12)
    result = data_worth(case.draws, "reading", "target", n=3)
    assert result["worth"].dims == ("site",)
    assert_within(result, case.worths)
    best = result["best"].values
    assert_within(result, case.cumulative(best), "cumulative_worth")
    rivals = [case.cumulative([*best[:2], label])[-1] for label in result["site"].values]
    assert (
        case.cumulative(best)[-1] > max(rivals[i] for i in range(12) if f"s{i}" not in best) - 0.03
    )
    picked = plots.data_worth(result)[0].lines[-1].get_xdata()
    assert {f"s{i}" for i in picked} == {*best}
    assert result["picked"].sel(site=best).values.tolist() == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("rho", [0, 0.7])
def test_the_intervals_cover_at_their_level(rho):
    covered = []
    for rng in np.random.default_rng(SEED).spawn(150):
        case = LinearGaussian(rng, 1, 4000, rho)
        result = data_worth(case.draws, "reading", "target").isel(site=0)
        covered.append(result["worth_lower"] <= case.worths[0] <= result["worth_upper"])
    assert np.mean(covered) > 0.95 - 3 * np.sqrt(0.95 * 0.05 / len(covered))


def test_a_duplicate_is_not_picked_next():
    result = data_worth(DRAWS, "reading", "target", n=2)
    assert_within(result, WORTHS)
    assert result["best"].values[1] == "s2"
    assert result["cumulative_worth"][1] > 0.99


def test_a_candidate_that_is_worthless_alone_is_picked_beside_another():
    """The last site measures the first one's error, and comes after many of noise."""
    noise = np.random.default_rng(SEED + 1).normal(size=(2000, 15))
    result = data_worth(dataset(reading=np.c_[A + B, noise, B], target=A), "reading", "target", n=2)
    assert result["best"].values.tolist() == ["s0", "s16"]
    assert result["worth"][1:].max() < 0.02


@pytest.mark.parametrize(
    ("measured", "target", "exact"),
    [
        (A, A**2 + np.sqrt(2) * B, 0.5),
        (A**2, A, 0),
        (np.exp(4 * A), A + B, 0.5),
        (B / C, A, 0),
        (A, A > 0.3, 1),
        (A, np.sin(6 * A), 1),
        (A > 0, A, 2 / np.pi),
        (0 * A, A, 0),
    ],
)
def test_nonlinear_links(measured, target, exact):
    result = data_worth(dataset(measured=measured, target=target), "measured", "target")
    assert abs(result["worth"] - exact) < (0.03 if exact in (0, 1) else 0.07)


@pytest.mark.parametrize("is_broken", [False, True])
def test_copies_of_a_draw_do_not_give_it_away(is_broken, monkeypatch):
    """Two unrelated variables are resampled, and get fresh noise. Broken: copies are not found."""
    rows = np.random.default_rng(SEED).integers(100, size=2000)
    draws = dataset(x=A[rows], measured=A[rows] + 1e-3 * C, target=B[rows] + 1e-3 * D)
    if is_broken:
        monkeypatch.setattr(worth_draws, "_first_copies", lambda arrays: np.arange(2000))
    with nullcontext() if is_broken else pytest.warns(GPHMCWarning, match="effective draws"):
        result = data_worth(draws, "measured", "target")
    assert (result["worth"] > 0.25) == is_broken


def test_ties_from_rounding_or_a_plateau_are_no_copies():
    draws = dataset(measured=A.round(2), target=np.maximum(A, 0.1 * np.pi))
    assert data_worth(draws, "measured", "target")["worth"] > 0.99


@pytest.mark.parametrize("fill", [-1e30, 1e30])
def test_a_fill_value_hides_none_of_the_other_readings(fill):
    target, noise = np.random.default_rng(SEED).normal(size=(2, 4000))
    readings = np.transpose([np.where(target < -1, each, target + noise) for each in (-99, fill)])
    near, far = data_worth(dataset(well=readings, target=target), "well", "target")["worth"].values
    assert far == pytest.approx(near, abs=0.01)
    assert far > 0.5  # the worth if no well fell dry


@pytest.mark.parametrize("dim", ["day", "sample"])
@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_dates_label_the_picks_and_the_costs(dim, zone):
    target, *noise = np.random.default_rng(SEED).normal(size=(3, 1000))
    days = pd.date_range("2024-01-01", periods=2, tz=zone)
    readings = target[:, None] + np.transpose(noise) * [0.5, 1]
    draws = dataset(reading=readings, target=target).rename(site=dim).assign_coords({dim: days})
    cost = {str(days[0]).removesuffix(" 00:00:00"): 10, days[1]: 1}
    result = data_worth(draws, "reading", "target", cost=cost)
    assert result["worth"].sel({dim: result["best"]}).item() == pytest.approx(0.5, abs=0.08)


def test_a_category_has_no_order():
    """The reading tells whether the middle level holds, which halves Gini's impurity."""
    law = np.arange(2000)[np.argsort(A)] % 3
    draws = dataset(law=law, reading=(law == 1) + 0.01 * B)
    with pm.Model():
        pm.Categorical("law", np.ones(3) / 3)
        assert_within(data_worth(draws, "reading"), 0.5)
    assert_within(data_worth(draws.assign(law=draws["law"].astype(str)), "reading"), 0.5)


def test_a_measure_of_many_levels():
    levels = np.argsort(A) % 60
    draws = dataset(measured=levels, target=B[levels] / B[:60].std() + 0.5 * C)
    assert_within(data_worth(draws, "measured", "target"), 0.8)


def test_autocorrelation_and_heavy_tails_lower_the_effective_number():
    slow = autoregression(np.random.default_rng(SEED), 2000, 0.95)
    with pytest.warns(GPHMCWarning, match="effective draws"):
        data_worth(dataset(measured=slow + B, target=slow), "measured", "target")
    with pytest.warns(GPHMCWarning, match="extreme draws.*logarithm"):
        data_worth(dataset(measured=A, target=np.exp(2 * A)), "measured", "target")


def test_a_target_of_several_numbers_has_no_units():
    draws = dataset(small=1e-9 * A, large=1e9 * B, fixed=0 * A + 0.1, reading=np.c_[A, B + C])
    assert_within(data_worth(draws, "reading"), [0.5, 0.25])


def test_several_measures_are_labelled_by_name():
    result = data_worth(
        DRAWS.assign(b=DRAWS["reading"][..., 2].drop_vars("site")), ["reading", "b"], "target"
    )
    assert result["candidate"].values.tolist() == [*(f"reading[s{i}]" for i in range(4)), "b"]
    assert_within(result, [*WORTHS, 0.2])


@pytest.mark.parametrize("n_times", [6, 100])
def test_a_series_is_one_candidate(n_times):
    """At one site every time repeats the target with noise, and the other site has noise alone."""
    noise = np.sqrt(n_times) * np.random.default_rng(SEED + 1).normal(size=(2000, n_times, 2))
    readings = A[:, None, None] * [0, 1] + noise
    draws = xr.Dataset({"reading": (("draw", "time", "site"), readings), "target": ("draw", A)})
    result = data_worth(draws, "reading", "target", series="time")
    assert_within(result, [0, 0.5])
    assert result["best"].item() == 1


@pytest.mark.parametrize(
    "cost",
    [
        [10, np.inf, 1, 1e-9],
        {"s3": 1e-9, "s2": 1, "s1": np.inf, "reading": 10},
        pd.Series([1e-9, 1, np.inf, 10], ["s3", "s2", "s1", "s0"]),
        xr.DataArray([1e-9, 1, np.inf, 10], {"site": ["s3", "s2", "s1", "s0"]}),
    ],
)
def test_costs_go_by_label_and_cheap_noise_is_not_picked(cost):
    result = data_worth(DRAWS, "reading", "target", n=2, cost=cost)
    assert result["best"].values.tolist() == ["s2", "s0"]
    assert result["cumulative_cost"].values.tolist() == [1, 11]


def test_a_grid_with_an_inactive_cell_is_mapped(figures):
    readings = np.c_[C, np.nan * C, B, A].reshape(-1, 2, 2)
    draws = xr.Dataset(
        {"reading": (("draw", "y", "x"), readings), "target": ("draw", 2 * A + B)},
        {"y": [50, 10], "x": ["$west", "east"]},
    )
    result = data_worth(draws, "reading", "target", n=2)
    assert result["best"].values.tolist() == ["reading[10, east]", "reading[10, $west]"]
    assert np.allclose(
        result["worth"].sel(x=result["best_x"], y=result["best_y"]), [0.8, 0.2], atol=0.07
    )
    assert result["worth"].sel(y=50, x="east").isnull()
    assert plots.data_worth(result)[0].lines[0].get_xydata().tolist() == [[0, 1], [1, 1]]
    assert plots.data_worth(result.isel(x=[0]))[0].lines[0].get_xydata().tolist() == [[0, 1]]
    cost = {"reading": 1, "reading[10,east]": np.inf}
    assert data_worth(draws, "reading", "target", cost=cost)["best_x"] == "$west"


def test_the_form_and_order_of_the_draws_do_not_matter():
    draws = DRAWS.isel(site=2).assign_coords(chain=range(4), draw=range(500))
    shuffled = draws.stack(sample=["chain", "draw"]).isel(sample=np.argsort(C))
    forms = draws.transpose(), shuffled, draws.to_dataframe().reset_index().iloc[np.argsort(C)]
    worths = [data_worth(each, "reading", "target")["worth"].item() for each in forms]
    assert worths == pytest.approx([data_worth(draws, "reading", "target")["worth"].item()] * 3)


def test_a_trace_has_the_models_parameters_for_its_target():
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Deterministic("twice", 2 * pm.Normal("b"))
        pm.Normal("y", a, observed=0.0)
        trace = pm.sample_prior_predictive(2000, random_seed=SEED)
        assert_within(data_worth(trace, "y"), 1 / 4)
    assert_within(data_worth(trace, "y"), 1 / 6)
    trace["posterior"] = trace.prior
    trace["posterior_predictive"] = trace.prior_predictive.isel(draw=slice(None, None, 2))
    assert_within(data_worth(trace, "y", model=model), 1 / 4)


@pytest.mark.parametrize(
    ("draws", "options", "message"),
    [
        ({"reading": A}, {}, "needs a forecast, a trace"),
        (DRAWS.drop_vars("target"), {}, "no variable called 'target'"),
        (DRAWS.rename(chain="c", draw="d"), {}, "draws must lie along"),
        (DRAWS.isel(draw=[0]), {}, "share 4 draws"),
        (DRAWS.assign(target=0 * DRAWS["target"]), {}, "no variance"),
        (DRAWS.where(DRAWS["target"] < 5), {}, "NaN or infinite in"),
        (DRAWS.astype(str), {}, "must hold numbers"),
        (DRAWS, {"n": 5}, "the limit is 4"),
        (DRAWS, {"series": "time"}, "not among the measure's dims"),
        (DRAWS, {"cost": {"s0": 1}}, "s1, s2, s3 is missing"),
        (DRAWS, {"cost": [1, 0, 1, 1]}, "s1 is missing, or is not above zero"),
        (DRAWS, {"cost": {"reading": 1, "s7": 2}}, "names s7"),
        (DRAWS.to_dataframe(), {}, "Several rows"),
        (DRAWS, {"cost": [1, 2]}, "array of that shape"),
    ],
)
def test_bad_input_is_named(draws, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        data_worth(draws, "reading", "target", **options)


def forecast_of(function, size, **options):
    """The simulator's two outputs, as a reading and a target, under a standard normal posterior."""
    x = np.random.default_rng(SEED).normal(size=(2, 500, size))
    with pm.Model():
        outputs = blackbox(function, 2)(pm.Normal("x", shape=size))
        pm.Normal("reading", outputs[0], 0.01)
        pm.Deterministic("target", outputs[1])
        return forecast(xr.Dataset({"x": (("chain", "draw", "k"), x)}), **options)


def test_the_emulators_added_error_is_no_information():
    """The emulator cannot learn the ripple, and its added error is the same in both outputs."""
    with pytest.warns(GPHMCWarning, match="is poor"):
        draws = forecast_of(lambda x: x + 2 * np.sin(1e3 * x.sum()), 2, max_calls=100)
    with pytest.warns(GPHMCWarning, match="worth may be wrong.*max_calls"):
        whole, bare = (data_worth(each, "reading", "target") for each in (draws, draws.predictions))
    assert whole["worth_upper"] < bare["worth_lower"] - 0.1


def test_an_added_error_hides_nothing_and_is_named_where_it_stays():
    draws = forecast_of(lambda x: x + np.r_[0, 0.04 * np.sin(1e3 * x[1])], 2, max_calls=60)
    assert data_worth(draws, "x", "target")["worth"][1] > 0.999
    assert_within(data_worth(draws, "reading"), 0.5)
    with pytest.warns(GPHMCWarning, match="include the error that the forecast added"):
        data_worth(draws.predictions, "reading", "target")
    draws.predictions["target"] = draws.predictions["target"].copy(
        data=-draws.predictions["reading"]
    )
    with pytest.warns(GPHMCWarning, match="include the error that the forecast added"):
        assert data_worth(draws, "reading", "target")["worth"] > 0.99


def test_precise_readings_of_a_rough_simulator_are_doubted():
    """Their difference shows x[1], and as much again of a ripple that the emulator cannot learn."""

    def rough(x):
        return np.r_[x[0], x[0] + 0.04 * (x[1] + np.sqrt(2) * np.sin(1e3 * x[0]))]

    x = np.random.default_rng(SEED).normal(size=(2, 500, 2))
    with pm.Model():
        parameters = pm.Normal("x", shape=2)
        pm.Normal("reading", blackbox(rough, 2)(parameters), 1e-3)
        pm.Deterministic("target", parameters[1])
        trace = xr.Dataset({"x": (("chain", "draw", "k"), x)})
        draws = forecast(trace, var_names=["reading", "target"], max_calls=100)
    with pytest.warns(GPHMCWarning, match="details that the forecast has not learnt"):
        result = data_worth(draws, "reading", "target", n=2)
    assert result["cumulative_worth_lower"][1] < 0.6


def test_a_forecast_from_real_runs_has_the_parameters_of_its_own_draws():
    with pytest.warns(GPHMCWarning, match="too many to emulate"):
        draws = forecast_of(lambda x: x[:2], 70, max_calls=100)
    with pytest.warns(GPHMCWarning, match="raise max_calls"):
        result = data_worth(draws, "x", "target")
    assert result["best"].item() == 1
    assert result["cumulative_worth"].item() > 0.99
