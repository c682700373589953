"""Whole runs through `pm.sample`, on models that are compiled as a user's are."""

import sys

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import GPHMC, blackbox
from tests.linear import DATA, DESIGN, assert_right, linear_model
from tests.marks import posix, slow
from tests.support import SEED, calls_made, postprocess, sample

pytestmark = pytest.mark.usefixtures("compiled")


def test_a_draw_costs_one_call_and_its_statistics_are_true(counter, caplog, capsys, monkeypatch):
    monkeypatch.setattr("pymc.progress_bar.rich_progress.stderr", sys.stderr)  # bound on import
    with linear_model(counter=counter) as model:
        step = GPHMC(rng=SEED)
        exploring = "".join(capsys.readouterr())
        assert len(counter) == step.surrogate.n_calls
        trace = sample(step, tune=1000, progressbar=True)
    assert_right(trace)
    assert len(counter) == calls_made(step, trace) <= step.surrogate.n_calls + 2 * (300 + 5)
    assert caplog.text.count("GPHMC emulates the outputs of Opaque (2 inputs).") == 1
    assert all(word in exploring for word in ("calls", "best", "error"))
    assert "Calls" in "".join(capsys.readouterr())
    recorded = trace.sample_stats
    assert (recorded["n_calls"] == 1).all()
    assert (recorded["n_steps"] > 0).all()
    assert (recorded["step_size"] > 0).all()
    assert not recorded["diverging"].any()
    assert recorded["acceptance_rate"].mean() > 0.9
    logp = model.compile_logp(mode="FAST_COMPILE")
    expected = [logp({"x": x}) for x in trace.posterior["x"].values[0]]
    np.testing.assert_allclose(recorded["lp"][0], expected)


@posix
@pytest.mark.filterwarnings("error:Numba will use object mode")
@pytest.mark.parametrize("context", ["fork", *slow("spawn")])
def test_a_closure_costs_no_call_downstream_however_the_chains_start(counter, caplog, context):
    def run(**options):
        counter.reset()
        with pm.Model() as model:
            # The trace holds exp(log x), so that later arguments can differ by rounding.
            x = pm.LogNormal("x", 0, 1, shape=2)
            predict = blackbox(counter.counting(lambda x: DESIGN @ x), 3)
            pm.Normal("y", pm.Deterministic("predicted", predict(x / 3)), 1, observed=DATA)
            step = GPHMC(max_calls=60, rng=SEED, progressbar=False)
        trace = sample(step, 50, **options)
        postprocess(model, trace)
        assert len(counter) == calls_made(step, trace)
        draws = trace.posterior["x"].values
        np.testing.assert_allclose(trace.posterior["predicted"], draws / 3 @ DESIGN.T)
        return draws

    # PyMC computes that exponential itself, and a spawned process may round it another way.
    np.testing.assert_allclose(run(cores=2, mp_ctx=context), run(), rtol=1e-14)
    assert "Could not pickle" not in caplog.text
