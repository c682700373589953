"""The model's coords label a simulator's inputs and outputs."""

import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest

from pymc_gphmc import blackbox
from pymc_gphmc.model.coords import variable_labels
from pymc_gphmc.model.factorisation import Factorisation

COORDS = {"soil": ["silt", "peat"], "gauge": ["weir", "mill", "ford"], "bank": ["a", "b", "c"]}
GAUGES = ["flow[weir]", "flow[mill]", "flow[ford]"]
PLACES = ["flow[0]", "flow[1]", "flow[2]"]
SEEN = np.array([1.0, 2.0, 3.0])


def names_of(observe, shape=3, **options):
    with pm.Model(coords=COORDS) as model, warnings.catch_warnings():
        warnings.simplefilter("ignore", pm.exceptions.ImputationWarning)
        drag = pm.math.exp(pm.Normal("log_drag", dims="soil"))
        observe(
            blackbox(lambda drag: {"flow": np.ones(shape)}, shape={"flow": shape})(drag)["flow"]
        )
    return Factorisation(model, **options).simulator.names


def gauged(mean, dims="gauge", name="seen", observed=SEEN):
    return pm.Normal(name, mean, observed=observed, dims=dims)


@pytest.mark.parametrize(
    "values",
    [
        ["left bank", "right, upper"],
        [7, 3],
        [0.5, 2.0],
        pd.date_range("2021-03-01", periods=2),
        pd.date_range("2021-03-01", periods=2).date,
    ],
)
def test_labels_are_those_of_arviz(values):
    with pm.Model(coords={"soil": COORDS["soil"], "other": values}) as model:
        pm.Normal("k", dims=("soil", "other"))
    trace = pm.predictions_to_inference_data({"k": np.ones((1, 4, 2, 2))}, model=model)
    summary = az.summary(trace, group="predictions", kind="stats")
    assert variable_labels(model, "k", (2, 2)) == list(summary.index)


def test_an_axis_has_positions_if_its_labels_repeat_or_are_missing():
    with pm.Model(coords={"twice": ["a", "a"], "soil": COORDS["soil"]}) as model:
        model.add_coord("bare", length=1)
        pm.Normal("k", dims=("twice", "bare", "soil"))
    assert variable_labels(model, "k", (2, 1, 2))[-2:] == ["k[1, 0, silt]", "k[1, 0, peat]"]


@pytest.mark.parametrize(
    ("observe", "expected"),
    [
        (lambda flow: gauged(pm.math.log(flow) + pm.Normal("bias")), GAUGES),
        (lambda flow: gauged(flow, observed=np.array([1, np.nan, 3])), GAUGES),
        (lambda flow: gauged(flow[:, None], ("gauge", "soil"), observed=np.ones((3, 2))), GAUGES),
        (lambda flow: gauged(pm.Deterministic("q", flow, dims="gauge")[::-1], "bank"), GAUGES),
        (
            lambda flow: pm.Censored("y", pm.Normal.dist(flow), 0, 9, observed=SEEN, dims="gauge"),
            GAUGES,
        ),
        (lambda flow: gauged(flow[[2, 0, 1]]), PLACES),
        (lambda flow: gauged(flow.cumsum()), PLACES),
        (lambda flow: (gauged(flow), gauged(2 * flow, "bank", "other")), PLACES),
    ],
)
def test_outputs_take_the_coords_that_they_reach_element_for_element(observe, expected):
    names = names_of(observe)
    assert names.output_labels([(3,)]) == expected
    assert names.input_labels == ["drag[silt]", "drag[peat]"]


def test_axes_follow_a_transpose():
    names = names_of(lambda z: gauged(z.T, ("gauge", "soil"), observed=np.ones((3, 2))), (2, 3))
    assert names.output_labels([(2, 3)])[:2] == ["flow[silt, weir]", "flow[silt, mill]"]


def test_the_variables_behind_a_log_likelihood_keep_their_labels():
    assert names_of(gauged, emulate="loglik").input_labels == ["log_drag[silt]", "log_drag[peat]"]


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_a_model_written_with_pymc_dims_has_labels_too():
    dims = pytest.importorskip("pymc.dims")

    def observe(flow):
        mean, seen = (dims.as_xtensor(each, dims=("gauge",)) for each in (flow, SEEN))
        dims.Normal("seen", 2 * mean, observed=seen)

    assert names_of(observe).output_labels([(3,)]) == GAUGES
