"""ArviZ's own functions on our traces, exact and approximate."""

from copy import deepcopy

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy.stats import norm

from pymc_gphmc import report


@pytest.fixture(params=["exact", "approximate"])
def trace(request, bent):
    return deepcopy(getattr(bent, request.param))


def test_summary(trace):
    summary = az.summary(trace, var_names="theta", round_to=8)
    means = trace.posterior["theta"].mean(("chain", "draw"))
    np.testing.assert_allclose(summary["mean"], means, atol=1e-7)
    assert (summary["r_hat"] < 1.1).all()


@pytest.mark.usefixtures("figures")
@pytest.mark.parametrize("name", ["plot_trace", "plot_rank", "plot_energy"])
def test_plots(trace, name):
    getattr(az, name)(trace, **{} if name == "plot_energy" else {"var_names": "theta"})
    plt.gcf().canvas.draw()
    assert any(ax.has_data() for ax in plt.gcf().axes)


def test_energy_lies_above_the_potential_by_half_a_nat_for_each_dimension(trace):
    stats = trace.sample_stats
    assert float((stats["energy"] + stats["lp"]).mean()) == pytest.approx(3 / 2, abs=0.5)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")  # two observations are too few
@pytest.mark.filterwarnings("ignore::pymc_gphmc.GPHMCWarning")
def test_loo(trace, bent):
    theta = trace.posterior["theta"].values
    theta[..., 0] = np.minimum(theta[..., 0], 1)  # an approximate draw may lie where calls fail
    pm.compute_log_likelihood(trace, model=bent.model, progressbar=False)
    expected = norm.logpdf(0, theta[..., 0], trace.posterior["[red]noise $^$"])
    np.testing.assert_allclose(trace.log_likelihood["y"][..., 0], expected)
    result = az.loo(trace, pointwise=True)
    assert np.isfinite(result.pareto_k).all()
    assert result.pareto_k.shape == (2,)


def test_netcdf_keeps_all_that_the_report_reads(trace, bent, tmp_path):
    trace.to_netcdf(tmp_path / "trace.nc")
    loaded = az.from_netcdf(tmp_path / "trace.nc")
    np.testing.assert_array_equal(loaded.posterior["theta"], trace.posterior["theta"])
    assert str(report(loaded, bent.surrogate)) == str(report(trace, bent.surrogate))
