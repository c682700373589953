"""The loop of exploration recovers from a fit that leads its walkers astray."""

from dataclasses import replace

import numpy as np
import pytest

from pymc_gphmc.learning import fitting
from tests.factorised import Factorised, Normal, explored, fitted_to_prior
from tests.linear import assert_right_draws, linear_factorised, predict
from tests.support import audited, calls_made, free_draws, gphmc, sample


def quartic(height=5000, prior=1.0):
    return Factorised(lambda x: -np.sum(50 * x**2 + height * x**4), Normal(0.0, prior))


@pytest.mark.slow
def test_walkers_in_an_invented_mode_do_not_set_the_next_fits_scales(monkeypatch):
    refit, centres = fitting.refit, []

    def astray_at_first(prior, state, modes, *arguments):
        centres.append(modes[0].mean)
        q = refit(prior, state, modes, *arguments)
        if len(centres) > 1:
            return q
        draws = q.modes[0].draws._replace(position=q.modes[0].draws.position + 3)
        return replace(q, modes=[replace(q.modes[0], draws=draws)])

    monkeypatch.setattr(fitting, "refit", astray_at_first)
    surrogate = explored(quartic(height=500, prior=5.0))
    assert len(centres) > 2
    assert np.abs(centres).max() < 0.1
    assert surrogate.error < 0.1


@pytest.mark.slow
def test_a_fit_that_fails_falls_back_on_the_last_good_one(monkeypatch):
    refit, n_fits = fitting.refit, []

    def failing_later(*arguments):
        n_fits.append(1)
        if len(n_fits) > 1:
            raise np.linalg.LinAlgError
        return refit(*arguments)

    monkeypatch.setattr(fitting, "refit", failing_later)
    surrogate = explored(linear_factorised())
    assert len(n_fits) > 1
    assert_right_draws(free_draws(surrogate))


@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_a_starved_surrogate_is_refined_and_then_gives_exact_draws(counter):
    def wavy(x):
        return predict(x) + 0.4 * np.sin(2 * predict(x))

    surrogate = explored(linear_factorised(counter.counting(wavy)), max_calls=16)
    assert len(counter) == 16
    before = audited(surrogate, 30).error
    assert surrogate.refine(100, progressbar=False).last_audit is None
    assert audited(surrogate, 30).error < before / 3
    assert len(counter) == surrogate.n_calls <= 16 + 30 + 100 + 30
    step = gphmc(surrogate)
    trace = sample(step, 100)
    assert len(counter) == calls_made(step, trace)
    assert trace.sample_stats["acceptance_rate"].mean() > 0.85


def test_an_input_that_has_overflowed_stops_nothing():
    density, _ = fitted_to_prior(linear_factorised(), 20)
    [expert] = density.emulator.experts
    mixing = np.array([[2.0, 2.0], [2.0, -2.0]])
    turned = replace(expert.hyper.input_map, whiten=mixing, axes=mixing)
    design = expert.hyper.design._replace(input_map=turned)
    expert = expert.with_hyper(design=design)
    with np.errstate(all="ignore"):
        assert np.isfinite(expert.uncertainty(np.full((1, 2), np.inf)))
