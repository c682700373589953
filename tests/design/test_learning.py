"""The loop of exploration recovers from a fit that leads its walkers astray."""

from dataclasses import replace

import numpy as np
import pymc as pm

from pymc_gphmc import explore
from pymc_gphmc.design import learning
from pymc_gphmc.emulator import emulator
from tests.linear import assert_right, linear_model
from tests.support import Opaque


def test_walkers_in_an_invented_mode_do_not_set_the_next_fits_scales(monkeypatch):
    refit, centres = learning.refit, []

    def astray_at_first(history, modes, *arguments):
        centres.append(modes[0].mean)
        q = refit(history, modes, *arguments)
        if len(centres) > 1:
            return q
        draws = q.modes[0].draws._replace(position=q.modes[0].draws.position + 3)
        return replace(q, modes=[replace(q.modes[0], draws=draws)])

    monkeypatch.setattr(learning, "refit", astray_at_first)
    with pm.Model():
        loglik = Opaque(lambda x: -np.sum(50 * x**2 + 500 * x**4))
        pm.Potential("loglik", loglik(pm.Normal("x", 0, 5, shape=2)))
        surrogate = explore(rng=1, progressbar=False)
    assert len(centres) > 2
    assert np.abs(centres).max() < 0.1
    assert surrogate.error < 0.1


def test_a_fit_that_fails_falls_back_on_the_last_good_one(monkeypatch):
    refit, n_fits = learning.refit, []

    def failing_later(*arguments):
        n_fits.append(1)
        if len(n_fits) > 1:
            raise np.linalg.LinAlgError
        return refit(*arguments)

    monkeypatch.setattr(learning, "refit", failing_later)
    trace = explore(linear_model(), progressbar=False).sample(200, random_seed=1)
    assert len(n_fits) > 1
    assert_right(trace)


def quartic_model():
    with pm.Model() as model:
        loglik = Opaque(lambda x: -np.sum(50 * x**2 + 5000 * x**4))
        pm.Potential("loglik", loglik(pm.Normal("x", shape=2)))
    return model


def test_a_pilot_stage_that_refutes_the_forecast_is_learnt_from(monkeypatch):
    pilot_batch, n_learnt = learning.pilot_batch, []

    def noting(q, *arguments):
        n_learnt.append(q.density.emulator.n_learnt)
        return pilot_batch(q, *arguments)

    monkeypatch.setattr(learning, "pilot_batch", noting)
    monkeypatch.setattr(learning, "would_pay", lambda *_: False)
    monkeypatch.setattr(learning.Round, "waste", property(lambda _: 9.0 * (len(n_learnt) == 1)))
    monkeypatch.setattr(learning, "forecast", lambda rounds: 0.0)
    rounds = explore(quartic_model(), starts=1, progressbar=False).exploration.rounds
    assert len(n_learnt) == 2
    assert n_learnt[1] - n_learnt[0] > len(rounds[2].actual)


def test_an_expert_with_too_many_runs_is_split(monkeypatch):
    monkeypatch.setattr(emulator, "MAX_POINTS", 50)
    surrogate = explore(quartic_model(), starts=1, max_calls=130, progressbar=False)
    assert len(surrogate.exploration.q.density.emulator.experts) > 1
    assert surrogate.sample(10, audit=30, random_seed=1).posterior.attrs["audit_error"] < 0.1
