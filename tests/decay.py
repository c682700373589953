"""A small calibration, its runs as a table, and its posterior by quadrature."""

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import softmax

from pymc_gphmc import blackbox
from tests.support import assert_moments

TIMES, SEEN = np.array([0.5, 1.0, 2.0]), np.array([7.9, 5.8, 3.9])
OUTPUTS = ["y[0]", "y[1]", "y[2]"]


def decay(amount, rate):
    return np.asarray(amount)[..., None] * np.exp(-np.asarray(rate)[..., None] * TIMES)


def counted(counter, function=decay):
    function = counter.counting(function)
    return lambda amount, rate: function(amount, rate)


def model_of(simulator=None):
    with pm.Model() as model:
        amount, rate = pm.LogNormal("amount", 2, 0.5), pm.LogNormal("rate", -0.5, 0.5)
        predicted = (simulator or blackbox(decay, 3))(amount, rate)
        pm.Normal("y", pm.Deterministic("predicted", predicted), 0.3, observed=SEEN)
    return model


def answered(frame):
    return frame.assign(**dict(zip(OUTPUTS, decay(frame["amount"], frame["rate"]).T, strict=True)))


def table(n=40):
    inputs = np.random.default_rng(1).lognormal([2.2, -0.7], [0.2, 0.4], (n, 2))
    return answered(pd.DataFrame(inputs, columns=["amount", "rate"]))


def assert_right(trace):
    logs = np.stack(np.meshgrid(np.linspace(1.5, 3, 200), np.linspace(-2, 0.5, 200))).reshape(2, -1)
    misfit = np.sum((decay(*np.exp(logs)) - SEEN) ** 2, axis=1) / 0.3**2
    weights = softmax(-(misfit + 4 * (logs[0] - 2) ** 2 + 4 * (logs[1] + 0.5) ** 2) / 2)
    for name, values in zip(("amount", "rate"), np.exp(logs), strict=True):
        mean = weights @ values
        assert_moments(trace.posterior[name], mean, np.sqrt(weights @ (values - mean) ** 2))
