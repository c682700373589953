"""Nested R-hat on autoregressive chains, whose memory and effective size are known."""

import numpy as np
import pytest

from pymc_gphmc.diagnostics.nested import NestedCheck
from tests.support import SEED


def chains(correlation, n_steps, start_sd=1.0, size=12):
    """The last three quarters of 16 superchains of `size` chains, in 20 quantities."""
    rng = np.random.default_rng(SEED)
    x = np.repeat(rng.normal(0, start_sd, (16, 20)), size, axis=0)
    scale = np.sqrt(1 - correlation**2)
    steps = [x := correlation * x + scale * rng.normal(size=x.shape) for _ in range(n_steps)]
    return np.stack(steps[n_steps // 4 :], axis=1)


def test_chains_that_have_mixed_pass_and_their_size_is_measured():
    check = NestedCheck.of(chains(0.8, 90))
    assert check.r_hat < check.limit
    assert check.autocorrelation_time == pytest.approx(9, rel=0.3)
    assert check.ess == pytest.approx(192 * 45 / 9, rel=0.4)


def test_one_quantity_that_remembers_its_start_fails():
    values = chains(0.8, 90)
    values[..., 0] = chains(0.99, 90)[..., 0]
    assert not NestedCheck.of(values).has_passed


def test_chains_that_still_spread_out_from_one_place_fail_although_they_agree():
    check = NestedCheck.of(chains(0.999, 60, start_sd=0.0, size=64))
    assert check.r_hat < check.limit
    assert not check.has_passed
