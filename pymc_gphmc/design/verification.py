"""Checks that the simulator is what it claims: a function, and one with that gradient."""

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.posterior.exact import Evaluation


def try_gradient(
    history: History, here: Evaluation, factor: Array, rng: np.random.Generator
) -> Asking[Evaluation]:
    """Start to use the simulator's Jacobian, if it has one that passes `check_gradient`."""
    history.uses_jacobian = not history.is_coarse and history.factorisation.offers_jacobian(
        here.outputs.size
    )
    if history.uses_jacobian:
        again = yield from history.evaluate(here.position[None], "search")
        here = again[0] if again and again[0].logp > -np.inf else here
        yield from check_gradient(history, here, factor, rng)
    return here


def check_gradient(
    history: History, here: Evaluation, factor: Array, rng: np.random.Generator
) -> Asking[None]:
    """Drop the Jacobian unless it predicts small steps, drawn with the covariance root `factor`."""
    if not history.uses_jacobian:
        return
    if here.jacobian is None:
        history.drop_jacobian("is not finite")
        return
    # One step size can be too long for a narrow posterior, the other too short for a noisy solver.
    for size in (1e-2, 1e-5):
        steps = size * rng.standard_normal((2, factor.shape[1])) @ factor.T
        answers = yield from history.evaluate(here.position + steps, "search")
        probes = [probe for probe in answers if probe.jacobian is not None]
        if not history.uses_jacobian or (probes and _agrees(here, probes)):
            return
    history.drop_jacobian("disagrees with finite differences" if here.jacobian.any() else "is zero")


def _agrees(here: Evaluation, probes: list[Evaluation]) -> bool:
    """Whether the trapezium rule, on the Jacobians at both ends, gives the change in outputs."""
    changes = np.array([probe.outputs - here.outputs for probe in probes])
    steps = np.array([probe.inputs - here.inputs for probe in probes])
    ends = np.array([(here.jacobian, probe.jacobian) for probe in probes])
    integrals = np.einsum("pmd,pd->pm", ends.mean(axis=1), steps)
    rounding = 1e-14 * np.linalg.norm(here.outputs)
    return bool(np.linalg.norm(changes - integrals) <= 0.03 * np.linalg.norm(changes) + rounding)


def check_repeatable(history: History, here: Evaluation, phase: str = "check") -> Asking[None]:
    """Call again at `here`, and note it if the log density is not the same."""
    if history.factorisation.simulator.is_stochastic:
        return
    for again in (yield from history.evaluate(here.position[None], phase, repeat=True)):
        if abs(again.logp - here.logp) > 1e-6 * max(1, abs(here.logp) * 1e-3):
            history.randomness = (
                f"the inputs {here.inputs}: log densities of {here.logp:.8g} and {again.logp:.8g}"
            )


def check_drift(history: History) -> Asking[None]:
    """Repeat an early call on the posterior's flank, where the density feels the least change."""
    flank = history.best - history.factorisation.layout.size - 5, history.best - 0.2
    if early := next(
        (
            e
            for e in history.evaluations
            if flank[0] < e.logp < flank[1] and e.run and e.run.is_exact
        ),
        None,
    ):
        yield from check_repeatable(history, early, "explore")
