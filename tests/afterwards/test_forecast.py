import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

from pymc_gphmc import GPHMCWarning, blackbox, forecast, read_store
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
    assert predictions["emulated"].values.tolist() == ["left[0]", "left[1]"]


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
    assert len(counter) == 20 + 1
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
