"""A good gradient saves calls, and a bad one is dropped with a warning."""

import numpy as np
import pytest

from pymc_gphmc import GPHMCWarning
from tests.factorised import Factorised, Normal, explored
from tests.linear import DESIGN, assert_right_draws, linear_factorised
from tests.support import free_draws


@pytest.mark.parametrize(
    ("jacobian", "cause"),
    [
        (lambda x: 1.2 * DESIGN, "disagrees with finite differences"),
        (lambda x: 0 * DESIGN, "is zero"),
        (lambda x: np.nan * DESIGN, "is not finite"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
    ids=["wrong", "zero", "NaN", "raises"],
)
def test_a_bad_gradient_is_dropped(jacobian, cause):
    with pytest.warns(GPHMCWarning, match=f"gradient of function {cause}") as caught:
        surrogate = explored(linear_factorised(jacobian=jacobian))
    assert sum(each.category is GPHMCWarning for each in caught) == 1
    assert not surrogate.failures
    assert not surrogate.exploration.uses_jacobian
    assert_right_draws(free_draws(surrogate))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
def test_a_good_gradient_saves_calls(monkeypatch):
    """Both fits use the kernel alone, since only the one with no gradient would take a network."""
    monkeypatch.setattr("pymc_gphmc.emulator.fitting._LEAST_TYPICAL", np.inf)
    root = np.linalg.cholesky(np.linalg.inv(0.1 * np.eye(8) + 0.5))

    def learnt(**options):
        def loglik(x):
            return -np.sum(np.hypot(1, x @ root))

        return explored(Factorised(loglik, Normal(1, 3), size=8, **options), starts=3)

    plain = learnt()
    helped = learnt(jacobian=lambda x: -root @ (x @ root / np.hypot(1, x @ root)))
    assert helped.n_calls < plain.n_calls
    # Each stops at another error. That falls about as 1 / n, so the products are comparable.
    assert helped.n_calls * helped.error < 0.5 * plain.n_calls * plain.error
