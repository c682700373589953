from types import SimpleNamespace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

from pymc_gphmc import GPHMCWarning, blackbox, forecast, read_store
from pymc_gphmc.common.errors import StoreError
from tests.support import SEED

pytestmark = pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")

AMOUNT, RATE = np.random.default_rng(SEED).lognormal(0, 0.15, (2, 2, 150))
TRACE = xr.Dataset(
    {"amount": (("chain", "draw"), AMOUNT), "rate": (("chain", "draw"), RATE)},
    {"chain": [0, 1], "draw": np.arange(100, 250)},
)
LATER = np.array([2.0, 3.0])
TRUE = AMOUNT[..., None] * np.exp(-RATE[..., None] * LATER)


def decay(amount, rate, hours):
    return amount * np.exp(-rate * hours)


def parameters():
    return pm.LogNormal("amount"), pm.LogNormal("rate")


def later(function=decay):
    """The model of the trace, with new hours."""
    with pm.Model(coords={"hour": LATER}) as model:
        simulator = blackbox(function, 2) if function else blackbox(shape=2)
        left = simulator(*parameters(), pm.Data("hours", LATER / 2))
        pm.Normal("y", pm.Deterministic("left", left, dims="hour"), 0.5, observed=[0.0, 0.0])
        pm.set_data({"hours": LATER})
    return model


def assert_close(result):
    assert np.median(np.abs(result.predictions["left"] - TRUE) / TRUE.std(axis=(0, 1))) < 0.02


def test_every_draw_gets_a_value_from_ten_calls_an_input(counter):
    result = forecast(TRACE, later(counter.counting(decay)))
    predictions = result.predictions
    assert len(counter) == 20
    assert_close(result)
    assert predictions["left"].dims == ("chain", "draw", "hour")
    assert predictions["draw"].values.tolist() == TRACE["draw"].values.tolist()
    assert (predictions["y"].values - TRUE).std() == pytest.approx(0.5, abs=0.07)
    assert predictions["emulated"].values.tolist() == ["left[2.0]", "left[3.0]"]


def test_a_count_is_forecast_as_a_count():
    result = forecast(TRACE, later(lambda *inputs: np.rint(1000 * decay(*inputs))), max_calls=40)
    counts, true = result.predictions["left"].values, np.rint(1000 * TRUE)
    assert np.mean(counts == true) > 0.4


def test_no_event_is_ruled_out_that_may_lie_beyond_the_runs():
    is_run = np.quantile(RATE, 0.92) > RATE
    inputs = np.c_[AMOUNT[is_run], RATE[is_run]]
    result = forecast(TRACE, later(None), runs=(inputs, TRUE[is_run]))
    assert result.predictions.attrs["smallest_probability"] >= 1 - is_run.mean() - 1e-9


def test_a_blackbox_that_is_added_is_the_only_one_called(counter):
    with later(counter.counting(decay)) as model:
        pm.Deterministic("product", blackbox(np.multiply)(model["amount"], model["rate"]))
        predictions = forecast(TRACE, var_names="product").predictions
    assert not len(counter)
    assert np.abs(predictions["product"] - AMOUNT * RATE).mean() < 0.005


def test_a_threshold_is_named_and_the_draws_carry_its_error():
    def flood(amount, rate):
        return {"level": amount / rate, "spill": float(amount > rate)}

    with pm.Model():
        for name, result in blackbox(flood, {"level": (), "spill": ()})(*parameters()).items():
            pm.Deterministic(name, result)
        with pytest.warns(GPHMCWarning, match="The forecast of spill is poor"):
            predictions = forecast(TRACE, max_calls=30).predictions
    true = AMOUNT > RATE
    error = (predictions["spill"].values - true).std() / true.std()
    assert 0.4 < float(predictions["held_out_error"].sel(emulated="spill")) / error < 2.5
    assert float(predictions["spill"].mean()) == pytest.approx(true.mean(), abs=0.12)


def test_a_variable_that_the_trace_lacks_comes_from_its_prior():
    with pm.Model():
        hours = pm.Uniform("hours", 1, 3)
        pm.Deterministic("left", blackbox(decay)(*parameters(), hours))
        predictions = forecast(TRACE, var_names=["left", "hours"]).predictions
    true = decay(AMOUNT, RATE, predictions["hours"].values)
    assert np.ptp(predictions["hours"].values) > 1.8
    assert np.abs(predictions["left"] - true).mean() < 0.05 * true.std()


def test_a_store_pays_once(counter, tmp_path):
    model = later(counter.counting(decay))
    first, again = (forecast(TRACE, model, store=tmp_path / "run.db") for _ in range(2))
    assert 20 + 3 <= len(counter) <= 20 + 5  # The check repeats the last run, and the extremes.
    assert np.array_equal(first.predictions["left"], again.predictions["left"])
    assert set(read_store(tmp_path / "run.db")["phase"].values) == {"forecast"}


def test_a_queue_takes_a_table_and_gives_one_back():
    model = later(None)
    table = forecast(TRACE, model, ask=True, max_calls=25)
    assert list(table.columns) == ["run", "amount", "rate"]
    results = decay(table[["amount"]].values, table[["rate"]].values, LATER)
    told = pd.DataFrame({"run": table["run"], "y[0]": results[:, 0], "y[1]": results[:, 1]})
    assert_close(forecast(TRACE, model, runs=told[::-1]))


def test_failures_are_warned_of_and_too_many_refused():
    def stiff(limit):
        return lambda amount, rate, hours: decay(amount, rate, hours) if rate < limit else 1 / 0

    with pytest.warns(GPHMCWarning, match="runs of .* failed.*ZeroDivisionError"):
        assert_close(forecast(TRACE, later(stiff(1.25))))
    with pytest.raises(ValueError, match="needs 5 good runs"):
        forecast(TRACE, later(stiff(0)))


def test_the_calls_outlive_a_fault_of_the_model():
    with later() as model, pytest.warns(GPHMCWarning, match="only the simulator's results"):
        assert_close(forecast(TRACE, var_names=["left", pm.Poisson("n", -model["left"]).name]))


@pytest.mark.parametrize(
    ("trace", "options", "cause"),
    [
        (TRACE, {"var_names": "lost"}, "no variable called 'lost'"),
        (TRACE, {"var_names": "rate"}, "nothing to emulate"),
        (TRACE, {"max_calls": 3}, "max_calls"),
        (TRACE.rename(amount="a", rate="b"), {}, "none of the model's free variables"),
        (TRACE.expand_dims(site=2), {}, "has the shape"),
        ({"rate": 1.0}, {}, "needs a trace"),
    ],
)
def test_a_mistake_is_refused_before_any_call(trace, options, cause, counter):
    with pytest.raises((TypeError, ValueError), match=cause):
        forecast(trace, later(counter.counting(decay)), **options)
    assert not len(counter)


def forecast_of(function, *derived, shape=(), n_inputs=2, stochastic=False, **options):
    """Of `y = function(x)` and of `z = derived(y)`, at 1,000 standard normal draws `x`."""
    x = np.random.default_rng(SEED).normal(size=(2, 500, n_inputs))
    trace = xr.Dataset({"x": (("chain", "draw", "axis"), x)})
    with pm.Model():
        simulator = blackbox(function, shape, stochastic=stochastic)
        y = pm.Deterministic("y", simulator(pm.Normal("x", shape=n_inputs)))
        for each in derived:
            pm.Deterministic("z", each(y))
        return x, forecast(trace, **options).predictions


def test_no_bound_is_guessed_from_the_runs():
    inside = np.random.default_rng(SEED).uniform(-1.9, 1.9, (40, 1))
    x, predictions = forecast_of(None, n_inputs=1, runs=(inside, 0.5 + inside / 4))
    assert np.allclose(predictions["y"], 0.5 + x[..., 0] / 4, atol=1e-4)
    assert predictions["y"].min() < 0 < 1 < predictions["y"].max()


def test_a_rate_is_kept_positive_where_the_model_needs_that():
    def rates(x):
        return np.array([30 * np.exp(0.9 * x[0] * x[1]), 2.5 + x[0]])

    with pytest.warns(GPHMCWarning, match="is poor"):
        x, predictions = forecast_of(rates, lambda y: pm.Poisson("n", y[0]), shape=2)
    assert predictions["n"].min() >= 0
    assert np.allclose(predictions["y"][..., 1], 2.5 + x[..., 0], atol=1e-3)


def test_the_most_extreme_draws_are_run(counter):
    x, predictions = forecast_of(counter.counting(lambda x: np.exp(x[0] / 3)), n_inputs=1)
    assert len(counter) == 20
    assert predictions["y"].max() == np.exp(x.max() / 3)
    assert predictions["y"].min() == np.exp(x.min() / 3)


def test_a_smooth_forecast_and_its_threshold_give_no_warning():
    def smooth(x):
        return np.exp(x[..., 0] / 4) + np.sin(x[..., 1] / 2)

    x, predictions = forecast_of(smooth, lambda y: y > 2)
    assert float(predictions["z"].mean()) == pytest.approx(np.mean(smooth(x) > 2), abs=0.005)
    assert 3 / 25 < predictions.attrs["smallest_probability"] < 3 / 8


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_the_error_is_that_of_the_variable(noise):
    def heads(x):
        return 100 * np.sin(x[0] / 2) + 60 * x[1] + np.array([0, np.cos(9 * x[0] * x[1])])

    def drop(y):
        return pm.Normal("n", y[1] - y[0], noise) if noise else y[1] - y[0]

    with pytest.warns(GPHMCWarning, match="forecast of z is poor"):
        _, predictions = forecast_of(heads, drop, shape=2, var_names=["y", "z"])
    assert predictions["held_out_error"].max() < 0.1 < predictions["z"].attrs["held_out_error"]


def test_a_small_difference_of_outputs_is_learnt_by_itself():
    def heads(x):
        return 500 * np.sin(x[0] / 1.5) + 300 * x[1] + np.array([0, np.tanh(x[1] / 2)])

    x, predictions = forecast_of(heads, lambda y: y[1] - y[0], shape=2, max_calls=25)
    true = np.tanh(x[..., 1] / 2)
    assert np.std(predictions["z"].values - true) < 0.1 * true.std()


def test_a_rough_output_that_was_not_asked_for_gives_no_warning():
    def both(x):
        return np.array([x[0], np.sin(20 * x[1])])

    x, predictions = forecast_of(both, lambda y: y[0], shape=2, var_names="z")
    assert np.allclose(predictions["z"], x[..., 0], atol=1e-3)


def test_most_draws_stay_on_a_plateau():
    with pytest.warns(GPHMCWarning, match="is poor"):
        _, predictions = forecast_of(lambda x: max(0, x[0] - x[1] - 2.5))
    assert (predictions["y"] == 0).mean() > 0.75


def test_what_the_runs_cannot_show_is_warned_of():
    with pytest.warns(GPHMCWarning, match="No run has varied y.*20 runs cannot rule out"):
        forecast_of(lambda x: (0.1 + x[0]) - x[0])
    with pytest.warns(GPHMCWarning, match="is random"):
        forecast_of(lambda x, rng: x[0] + (rng.random() < 1e-9), stochastic=True)
    half = np.abs(np.random.default_rng(SEED).normal(size=(50, 1)))
    with pytest.warns(GPHMCWarning, match=r"of the draws lie beyond the runs in x\[0\]"):
        forecast_of(None, n_inputs=1, runs=(half, half))


def test_a_store_sees_a_limit_that_only_low_outputs_meet(tmp_path):
    def limited(floor):
        return lambda x: max(floor, x[0] + x[1])

    forecast_of(limited(-99), store=tmp_path / "run.db")
    with pytest.raises(StoreError, match="has changed"):
        forecast_of(limited(-2), store=tmp_path / "run.db")


def test_given_runs_are_checked_before_calls_join_them():
    x = np.random.default_rng(SEED).normal(size=(20, 1))
    with pytest.raises(ValueError, match="do not come from"):
        forecast_of(lambda x: min(x[0], 0.5), n_inputs=1, runs=(x, x), max_calls=5)


def answered(table):
    results = decay(table[["amount"]].values, table[["rate"]].values, LATER)
    return table.assign(**{"y[0]": results[:, 0], "y[1]": results[:, 1]})


def test_results_belong_to_their_inputs():
    model = later(None)
    reversed_trace, other_trace = TRACE.isel(draw=slice(None, None, -1)), TRACE * 1.01
    table = answered(forecast(reversed_trace, model, ask=True, random_seed=5))
    numbered = table.drop(columns=["amount", "rate"])
    assert_close(forecast(TRACE, model, runs=numbered))
    assert_close(forecast(TRACE, model, runs=answered(forecast(other_trace, model, ask=True))))
    with pytest.raises(ValueError, match="not asked of this trace"):
        forecast(other_trace, model, runs=numbered)
    model.set_data("hours", 2 * LATER)
    with pytest.raises(ValueError, match="under these conditions"):
        forecast(TRACE, model, runs=numbered)


def test_missing_jobs_are_warned_of_and_asked_for_again():
    model = later(None)
    table = answered(forecast(TRACE, model, ask=True))
    is_slow = table["amount"] * table["rate"] > (table["amount"] * table["rate"]).quantile(0.8)
    with pytest.warns(GPHMCWarning) as caught:
        forecast(TRACE, model, runs=table[~is_slow].drop(columns="run").round(5))
    assert "asked for are missing" in str(caught[0].message)
    again = forecast(TRACE, model, runs=table[~is_slow], ask=True, max_calls=is_slow.sum())
    assert again["run"].tolist() == table["run"][is_slow].tolist()


@pytest.mark.parametrize("fill", [-1e30, 9.97e36, -9999, np.nan])
def test_one_filled_cell_fails_its_run(fill):
    model = later(None)
    table = answered(forecast(TRACE, model, ask=True))
    table.loc[3, "y[1]"] = fill
    with pytest.warns(GPHMCWarning, match="1 of the 20 runs"):
        assert_close(forecast(TRACE, model, runs=table))


def test_a_category_has_no_order_and_each_level_is_run():
    effects = np.array([0.0, 4.0, -3.0, 1.0, 9.0])
    law = np.random.default_rng(SEED).integers(4, size=RATE.shape)
    law[0, 7] = 4
    trace = TRACE.assign(law=(("chain", "draw"), law))
    with pm.Model():
        simulator = blackbox(lambda rate, law: rate + effects[law], ())
        pm.Deterministic("y", simulator(pm.LogNormal("rate"), pm.Categorical("law", [0.2] * 5)))
        assert np.allclose(forecast(trace).predictions["y"], RATE + effects[law], atol=0.02)
        inputs = np.c_[RATE[1], law[1]]
        with pytest.warns(GPHMCWarning) as caught:
            forecast(trace, runs=(inputs, RATE[1] + effects[law[1]]))
    assert any("No run has law=4" in str(each.message) for each in caught)


def by_site(sites, dims=("site", "layer")):
    with pm.Model(coords={"site": sites, "layer": ["top", "base"]}) as model:
        U10 = pm.Normal("U10", dims=dims)
        pm.Deterministic("y", blackbox(np.negative, U10.eval().shape)(U10), dims=dims)
    return model


def test_draws_go_by_label():
    draws = np.random.default_rng(SEED).normal(size=(1, 100, 3, 2))
    coords = {"site": ["a", "b", "c"], "layer": ["base", "top"]}
    trace = xr.Dataset({"U10": (("chain", "draw", *coords), draws)}, coords)
    model = by_site(["c", "a"], dims=("layer", "site"))
    predictions = forecast(trace, model).predictions
    assert abs(predictions["y"] + trace["U10"]).max() < 1e-3
    assert predictions["emulated"].values[0] == "y[top, c]"
    assert forecast(trace, model, ask=True, labels=True).columns[1].endswith("[top, c]")
    with pytest.raises(ValueError, match="labels along 'site' that U10 lacks"):
        forecast(trace, by_site(["a", "b", "d"]))


def test_a_variable_is_drawn_afresh_if_the_data_in_its_prior_have_changed():
    trace = SimpleNamespace(posterior=TRACE, constant_data=xr.Dataset({"centre": 0.0}))
    with pm.Model():
        amount = pm.LogNormal("amount", pm.Data("centre", 0.0), 0.1)
        pm.Deterministic("y", blackbox(np.add)(amount, pm.LogNormal("rate")))
        assert np.allclose(forecast(trace).predictions["y"], AMOUNT + RATE, atol=0.05)
        pm.set_data({"centre": 2.0})
        with pytest.warns(GPHMCWarning, match="priors of amount read other pm.Data"):
            y = forecast(trace).predictions["y"]
    assert np.log(y - RATE).mean() == pytest.approx(2, abs=0.03)
