"""A simulated pharmacokinetic study, with three parameters for each subject."""

import numpy as np
import pymc as pm

from tests.benchmarks.meter import Metered

HOURS = np.array([0.5, 1, 2, 4, 7, 12, 24])
TYPICAL, SPREAD, NOISE = np.log([1.2, 3.0, 30.0]), np.array([0.4, 0.3, 0.2]), 0.1


def concentrations(log_parameters):
    """After an oral dose of 300 mg, from rows of log absorption rate, clearance and volume."""
    absorption, clearance, volume = np.exp(log_parameters.reshape(-1, 3).T[..., None])
    elimination = clearance / volume
    curve = np.exp(-elimination * HOURS) - np.exp(-absorption * HOURS)
    return (300 / volume * absorption / (absorption - elimination) * curve).ravel()


def study(n_subjects, seed, *, is_centred=False):
    """The model, whose Deterministic "judged" has the population's parameters and two subjects'."""
    rng = np.random.default_rng(seed)
    truth = concentrations(TYPICAL + SPREAD * rng.standard_normal((n_subjects, 3)))
    observed = truth * np.exp(NOISE * rng.standard_normal(truth.size))
    with pm.Model() as model:
        typical = pm.Normal("typical", np.log([1, 3, 30]), 0.5)
        spread, noise = pm.LogNormal("spread", -1.2, 0.4, shape=3), pm.HalfNormal("noise", 0.3)
        if is_centred:
            own = pm.Normal("own", typical, spread, shape=(n_subjects, 3))
        else:
            own = typical + spread * pm.Normal("standard", shape=(n_subjects, 3))
        predicted = Metered(concentrations, (truth.size,))(own.ravel())
        pm.LogNormal("observed", pm.math.log(predicted), noise, observed=observed)
        pm.Deterministic("judged", pm.math.concatenate([typical, spread, [noise], own[:2].ravel()]))
    return model
