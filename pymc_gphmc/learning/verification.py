"""Tests that the simulator is deterministic, and that its gradient is correct."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.state.local_search import highest
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Request, Role

# The gradient is tested at two step sizes, in standard deviations, because the first can be too
# long for a narrow posterior and the second too short for a noisy solver.
_STEP_SIZES = 1e-2, 1e-5
_N_PROBES = 3  # calls at each step size


def simulator_checks(
    prior: Prior, state: LoopState, rng: np.random.Generator, *, is_frugal: bool
) -> Request:
    """Return the calls that are due to test the simulator, if any.

    Tests are due whenever the number of runs has doubled, and when learning begins. Each test
    repeats a different early run, on the posterior's flank if possible, where the density is most
    sensitive to a drift in the outputs. If `is_frugal`, the gradient is tested only once.
    """
    real = state.evaluations.real
    own = Evaluations(real[max(0, len(real) - state.n_calls) :]).good
    own = Evaluations(each for each in own if each.run and each.run.is_full_precision)
    last = max(
        (i for i, each in enumerate(own) if each.run and each.run.phase == "check"), default=0
    )
    is_climbing = any(each.is_running for each in state.searches)
    is_due = len(own) > 2 * last or (state.q and not (state.validations or is_climbing))
    if not (own and is_due) or prior.factorisation.simulator.is_stochastic:
        return Request.joined()
    deficits = own.logp.max() - own.logp
    on_flank = (deficits > 0.2) & (deficits < len(prior.centre) + 5)
    _, labels, counts = np.unique(own.positions, axis=0, return_inverse=True, return_counts=True)
    n_made = counts[labels.ravel()]
    repeat = Request.of(own[np.argmax(on_flank - 2 * n_made)].position[None], Role.REPEAT)
    if not state.uses_jacobian or (is_frugal and last):
        return repeat
    factor = highest(state.searches).factor if state.searches else prior.basis
    sizes = np.repeat(_STEP_SIZES, _N_PROBES)[:, None]
    steps = sizes * rng.standard_normal((len(sizes), factor.shape[1])) @ factor.T
    return Request.joined(
        repeat, Request.of(own[deficits.argmin()].position + steps, Role.GRADIENT)
    )


def update_checks(prior: Prior, state: LoopState, runs: Evaluations) -> LoopState:
    """Return the state updated with the results of the `simulator_checks` among `runs`."""
    for again in state.request.answers(runs, Role.REPEAT):
        first = next(e for e in state.evaluations if np.array_equal(e.position, again.position))
        if abs(again.logp - first.logp) > 1e-6 * max(1, abs(first.logp) * 1e-3):
            densities = f"log densities of {first.logp:.8g} and {again.logp:.8g}"
            state = replace(state, randomness=f"the inputs {first.inputs}: {densities}")
    fault = state.gradient_fault or _gradient_fault(state.request.answers(runs, Role.GRADIENT))
    # Runs from a table hold no Jacobian.
    can_ask = any(run.is_full_precision for run in state.evaluations.runs)
    uses_jacobian = can_ask and not fault and prior.factorisation.offers_jacobian(state.n_outputs)
    return replace(state, uses_jacobian=uses_jacobian, gradient_fault=fault)


def _gradient_fault(probes: Evaluations) -> str | None:
    """Return what is wrong with the Jacobian, or None if it passes at either step size.

    The result is also None if too few of the calls worked to make the test.
    """
    if len(probes.good) < len(_STEP_SIZES) * _N_PROBES:
        return None
    if any(each.jacobian is None for each in probes):
        return "is not finite"
    if _agrees(probes[:_N_PROBES]) or _agrees(probes[_N_PROBES:]):
        return None
    is_zero = not np.array([each.jacobian for each in probes]).any()
    return "is zero" if is_zero else "disagrees with finite differences"


def _agrees(probes: Sequence[Evaluation]) -> bool:
    """Return whether the trapezium rule on the Jacobians predicts the changes in the outputs."""
    changes = np.diff([probe.outputs for probe in probes], axis=0)
    steps = np.diff([probe.inputs for probe in probes], axis=0)
    jacobians = np.array([probe.jacobian for probe in probes])
    integrals = np.einsum("pmd,pd->pm", (jacobians[1:] + jacobians[:-1]) / 2, steps)
    rounding = 1e-14 * np.linalg.norm(probes[0].outputs)
    return bool(np.linalg.norm(changes - integrals) <= 0.03 * np.linalg.norm(changes) + rounding)
