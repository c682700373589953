"""Check that a surrogate belongs to a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluation
from pymc_gphmc.posterior.true_density import evaluation_from

_REMEDY = (
    "Explore this model afresh: initvals=trace starts from the old posterior, and store= reuses "
    "the calls of an unchanged simulator."
)


def check_signature(signature: dict[str, Any], factorisation: Factorisation) -> None:
    """Refuse a model with other variables, or with another kind of simulator."""
    for key, value in factorisation.signature.items():
        if signature[key] != value:
            raise ValueError(
                f"The surrogate does not fit this model: it was made for {key} {signature[key]}, "
                f"and the model has {value}. {_REMEDY}"
            )


def check_density(evaluations: Sequence[Evaluation], factorisation: Factorisation) -> None:
    """Refuse a model that gives the surrogate's runs other densities. This makes no call."""
    if change := density_change(evaluations, factorisation):
        raise ValueError(
            "The surrogate does not fit this model: the priors, noise model or data have "
            f"changed, and {change}. {_REMEDY}"
        )


def density_change(evaluations: Sequence[Evaluation], factorisation: Factorisation) -> str | None:
    """Return a description of how the model has changed at the best `evaluations`, or None."""
    best = sorted(evaluations, key=lambda evaluation: -evaluation.logp)[:40]
    size = np.abs([old.inputs for old in best]).max(initial=0)
    for old in best:
        [inputs], _ = factorisation.before(old.position[None])
        try:
            logp = evaluation_from(factorisation, old.position, old.run).logp
        except (AssertionError, TypeError, ValueError):  # PyTensor raises these for a wrong shape.
            return "the simulator's old results are not of the shapes that the model now reads"
        # A run from a table may have only three digits.
        precision = 1e-6 if old.run and old.run.is_full_precision else 1e-3
        is_same = np.allclose(inputs, old.inputs, rtol=10 * precision, atol=precision * size)
        if not (is_same and np.isclose(logp, old.logp, rtol=1e-6, atol=1e-4)):
            return f"a log density of {old.logp:.6g} is now {logp:.6g}"
    return None
