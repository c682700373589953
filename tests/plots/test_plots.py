import importlib
import sys
from copy import copy, deepcopy
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy.stats import norm

from pymc_gphmc import blackbox, explore, plots
from tests.support import SEED

pytestmark = pytest.mark.usefixtures("figures")

NOISE = "[red]noise $^$"  # Matplotlib would raise if it read this as mathematics


def marks(ax, label):
    """The coordinates (n, 2) of what is drawn under `label`."""
    [artist] = [each for each in (*ax.lines, *ax.collections) if each.get_label() == label]
    return np.asarray(artist.get_xydata() if artist in ax.lines else artist.get_offsets())


def test_learning_shows_each_round_and_the_audit(bent):
    ax = plots.learning(bent.surrogate)
    calls, errors = marks(ax, "on new calls").T
    assert np.all(np.diff([0, *calls, bent.calls["explore"]]) > 0)
    assert errors[-1] == bent.surrogate.error
    assert marks(ax, "audit").tolist() == [[bent.calls["explore"], bent.surrogate.last_audit.error]]


def test_predictions_show_every_held_out_call(bent):
    audit, ax = bent.surrogate.last_audit, plots.predictions(bent.surrogate)
    shown = np.concatenate([marks(ax, "typical draws"), marks(ax, "in the tails")])
    is_on_scale = audit.actual > audit.predicted.min() - 5
    expected = np.c_[audit.actual, audit.predicted][is_on_scale]
    assert sorted(shown.tolist()) == sorted(expected.tolist())
    assert sum(len(each.get_offsets()) for each in ax.collections) == 40


def test_predictions_fall_back_on_the_last_batch_and_mark_lost_calls(bent):
    surrogate, last = copy(bent.surrogate), bent.surrogate.exploration.validations[-1]
    last = replace(last, actual=np.r_[-np.inf, last.predicted[1:]])
    surrogate.exploration, surrogate.last_audit = (
        replace(surrogate.exploration, validations=[last]),
        None,
    )
    ax = plots.predictions(surrogate)
    assert marks(ax, "off the scale, or zero").tolist() == [[ax.get_xlim()[0], last.predicted[0]]]
    surrogate.exploration = replace(surrogate.exploration, validations=[])
    for plot in (plots.learning, plots.predictions):
        with pytest.raises(ValueError, match="refine"):
            plot(surrogate)


@pytest.mark.parametrize("kind", ["exact", "approximate"])
def test_pairs_show_draws_and_calls_on_the_scale_of_the_trace(bent, kind):
    trace, before = getattr(bent, kind), len(bent.counter)
    grid = plots.pairs(trace, bent.surrogate)
    grid[0, 0].figure.canvas.draw()
    assert [ax.get_xlabel() for ax in grid[-1]] == ["theta[0]", "theta[1]", NOISE]
    draws = trace.posterior["theta"].values.reshape(-1, 2)
    np.testing.assert_array_equal(marks(grid[1, 0], "draws"), draws)
    theta, noise = marks(grid[2, 0], "training calls").T
    assert theta.max() <= 1 < marks(grid[1, 0], "failed calls")[:, 0].min()
    assert np.median(noise) == pytest.approx(1, abs=0.2)
    assert len(bent.counter) == before


def test_pairs_include_failures_in_the_chains(bent):
    trace = deepcopy(bent.exact)
    trace.sample_stats["failed_inputs"].values[0, 0] = 1.25, -0.5
    grid = plots.pairs(trace, bent.surrogate, var_names=["theta[1]", "theta[0]"])
    assert [-0.5, 1.25] in marks(grid[1, 0], "failed calls").tolist()


def test_landscape_shows_the_true_energy_and_is_surest_near_the_calls(bent):
    before = len(bent.counter)
    left, right = plots.landscape(bent.surrogate, n_trajectories=3)
    assert len(left.lines) == 3
    np.testing.assert_array_equal(
        marks(left, "its end"), [line.get_xydata()[-1] for line in left.lines]
    )
    x, y = left.collections[0].get_paths()[0].vertices.T  # the outline of the lowest half nat
    energy = -norm.logpdf([x, (y - np.sin(x)) / 0.4, x / 3, y / 3]).sum(axis=0)
    assert np.median(energy + 4 * norm.logpdf(0)) == pytest.approx(0.5, abs=0.2)
    sigma = right.collections[0].get_array()
    assert sigma[len(sigma) // 2, len(sigma) // 2] < sigma[[0, -1]][:, [0, -1]].min()
    assert len(bent.counter) == before


def test_each_plot_draws_on_the_axes_it_is_given(bent):
    figure, axes = plt.subplots(1, 5)
    assert plots.learning(bent.surrogate, ax=axes[0]) is axes[0]
    assert plots.predictions(bent.surrogate, ax=axes[1]) is axes[1]
    assert plots.pairs(bent.exact, bent.surrogate, var_names=NOISE, axes=axes[2])[0, 0] is axes[2]
    pair = plots.landscape(bent.surrogate, NOISE, n_trajectories=0, axes=axes[3:])
    assert list(pair) == list(axes[3:])
    assert (pair[0].get_xlabel(), pair[0].get_ylabel()) == (f"{NOISE}, unconstrained", "theta[0]")
    figure.canvas.draw()
    assert all(ax.has_data() for ax in axes)
    assert plt.get_fignums() == [figure.number]


def test_bad_arguments_name_the_choices(bent):
    with pytest.raises(ValueError, match=r"share \['theta'"):
        plots.pairs(bent.exact, bent.surrogate, var_names="phi")
    with pytest.raises(ValueError, match=r"has theta\[0\], theta\[1\]"):
        plots.landscape(bent.surrogate, "theta[0]", "theta[0]")
    with pytest.raises(ValueError, match="from 0 to 0"):
        plots.landscape(bent.surrogate, mode=1)
    with pytest.raises(ValueError, match="needs 2 axes, and was given 1"):
        plots.landscape(bent.surrogate, axes=plt.gca())


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "pymc_gphmc.plots")
    with pytest.raises(ImportError, match="pip install matplotlib"):
        importlib.import_module("pymc_gphmc.plots")


def test_plots_show_the_models_labels_and_take_positions_too():
    with pm.Model(coords={"soil": ["silt", "peat"], "gauge": ["weir", "mill"]}):
        flow = blackbox(lambda drag: drag.cumsum(), 2)(pm.Normal("drag", dims="soil"))
        pm.Normal("seen", flow, 0.5, observed=[0.2, 0.4], dims="gauge")
        surrogate = explore(starts=1, progressbar=False)
    trace = surrogate.sample(20, chains=2, random_seed=SEED)
    grid = plots.pairs(trace, surrogate, var_names=["drag[1]", "drag[silt]"])
    assert [ax.get_xlabel() for ax in grid[-1]] == ["drag[peat]", "drag[silt]"]
    left, _ = plots.landscape(surrogate, "drag[1]", n_trajectories=0)
    assert (left.get_xlabel(), left.get_ylabel()) == ("drag[peat]", "drag[silt]")
    ticks = plots.coverage(surrogate).get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["y[weir]", "y[mill]"]
