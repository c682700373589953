"""How much an emulator's errors can move a probability about what it records."""

import numpy as np
import pytest

from pymc_gphmc.diagnostics.output_errors import misplacement

TRUE, ERRORS = np.random.default_rng(0).normal(size=(2, 100_000))


@pytest.mark.parametrize("size", [0.02, 0.2])
def test_it_is_the_share_that_crosses_the_median(size):
    emulated = TRUE + size * ERRORS
    crossing = np.mean((TRUE > 0) != (emulated > 0))
    assert misplacement(5e-9 * TRUE, 5e-9 * emulated) == pytest.approx(crossing, rel=0.1)


def test_a_number_that_barely_varies_is_judged_on_the_scale_of_its_array():
    true = np.c_[TRUE, 1e-4 * TRUE]
    emulated = np.c_[TRUE, 1e-4 * ERRORS]
    assert misplacement(true, emulated).max() < 0.001
    assert misplacement(true[:, 1], emulated[:, 1]) > 0.4


def test_a_nan_must_be_matched():
    with np.errstate(invalid="ignore"):
        shares = misplacement(np.full((10, 2), np.nan), np.tile([np.nan, 0.0], (10, 1)))
    assert shares.tolist() == [0, 1]
