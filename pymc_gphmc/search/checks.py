"""Checks that the simulator is what it claims: a function, and one with that gradient."""

import warnings

import numpy as np

from pymc_gphmc._types import Array, GPHMCWarning
from pymc_gphmc.posterior.exact import Evaluation
from pymc_gphmc.search.ledger import Ledger


def try_gradient(
    ledger: Ledger, here: Evaluation, factor: Array, rng: np.random.Generator
) -> Evaluation:
    """Start to use the simulator's Jacobian, if it has one that passes `check_gradient`."""
    ledger.uses_jacobian = ledger.factorisation.offers_jacobian(here.outputs.size)
    if ledger.uses_jacobian:
        again = ledger.evaluate(here.position[None], "search")
        here = again[0] if again and again[0].logp > -np.inf else here
        check_gradient(ledger, here, factor, rng)
    return here


def check_gradient(
    ledger: Ledger, here: Evaluation, factor: Array, rng: np.random.Generator
) -> None:
    """Drop the Jacobian unless it predicts small steps, drawn with the covariance root `factor`."""
    if not ledger.uses_jacobian:
        return
    if here.jacobian is None:
        ledger.drop_jacobian("is not finite")
        return
    # One step size can be too long for a narrow posterior, the other too short for a noisy solver.
    for size in (1e-2, 1e-5):
        steps = size * rng.standard_normal((2, factor.shape[1])) @ factor.T
        probes = ledger.evaluate(here.position + steps, "search")
        probes = [probe for probe in probes if probe.jacobian is not None]
        if not ledger.uses_jacobian or (probes and _agrees(here, probes)):
            return
    ledger.drop_jacobian("disagrees with finite differences" if here.jacobian.any() else "is zero")


def _agrees(here: Evaluation, probes: list[Evaluation]) -> bool:
    """Whether the trapezium rule, on the Jacobians at both ends, gives the change in outputs."""
    changes = np.array([probe.outputs - here.outputs for probe in probes])
    steps = np.array([probe.inputs - here.inputs for probe in probes])
    ends = np.array([(here.jacobian, probe.jacobian) for probe in probes])
    integrals = np.einsum("pmd,pd->pm", ends.mean(axis=1), steps)
    rounding = 1e-14 * np.linalg.norm(here.outputs)
    return bool(np.linalg.norm(changes - integrals) <= 0.03 * np.linalg.norm(changes) + rounding)


def check_repeatable(ledger: Ledger, here: Evaluation) -> None:
    """Call again at `here`, and warn if the log density is not the same."""
    for again in ledger.evaluate(here.position[None], "check", repeat=True):
        if abs(again.logp - here.logp) > 1e-6 * max(1, abs(here.logp) * 1e-3):
            warnings.warn(
                f"{ledger.factorisation.simulator.name} gave two different answers for the inputs "
                f"{here.inputs}: log densities of {here.logp:.8g} and {again.logp:.8g}. GPHMC is "
                "exact for a deterministic function only: fix the simulator's random seed.",
                GPHMCWarning,
                stacklevel=2,
            )
