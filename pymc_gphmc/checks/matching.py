"""Whether a surrogate belongs to a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation, ExactDensity, assumed

_REMEDY = "Explore this model afresh; with store=, calls of an unchanged simulator are reused."


def check_signature(signature: dict[str, Any], factorisation: Factorisation) -> None:
    """Refuse a model with other variables, or with another kind of simulator."""
    for key, value in factorisation.signature.items():
        if signature[key] != value:
            raise ValueError(
                f"The surrogate does not fit this model: it was made for {key} {signature[key]}, "
                f"and the model has {value}. {_REMEDY}"
            )


def check_density(evaluations: Sequence[Evaluation], factorisation: Factorisation) -> None:
    """Refuse a model whose cheap parts make something else of the surrogate's calls. Free."""
    for old in sorted(evaluations, key=lambda evaluation: -evaluation.logp)[:40]:
        [inputs], _ = factorisation.before(old.position[None])
        logp = assumed(factorisation, old.position, old.run).logp
        is_same = np.allclose(
            inputs, old.inputs, rtol=1e-5, atol=1e-6 * np.abs(inputs).max(initial=0)
        )
        if not (is_same and np.isclose(logp, old.logp, rtol=1e-6, atol=1e-4)):
            raise ValueError(
                "The surrogate does not fit this model: the priors, noise model or data have "
                f"changed, and a log density of {old.logp:.6g} is now {logp:.6g}. {_REMEDY}"
            )


def check_simulator(evaluations: Sequence[Evaluation], exact: ExactDensity) -> None:
    """Refuse a simulator that now gives another answer. This costs one call."""
    if not is_same_simulator(evaluations, exact):
        raise ValueError(
            f"The surrogate does not fit this model: {exact.factorisation.simulator.name} no "
            "longer gives the answers that the surrogate learnt. Explore afresh."
        )


def is_same_simulator(evaluations: Sequence[Evaluation], exact: ExactDensity) -> bool:
    """Repeat the latest good call, and compare up to rounding and any noise seen before."""
    good = [evaluation for evaluation in evaluations if evaluation.logp > -np.inf]
    first = {evaluation.inputs.tobytes(): evaluation.outputs for evaluation in good[::-1]}
    noise = max(np.abs(e.outputs - first[e.inputs.tobytes()]).max() for e in good)
    [call] = exact.evaluator.evaluate(good[-1].inputs[None], "tune")
    old, new = good[-1].outputs, call.outputs
    tolerance = 100 * noise + 1e-6 * np.abs(old).max()
    return new is not None and new.shape == old.shape and np.abs(new - old).max() <= tolerance
