"""Make the calls that the loop asks for, and resume it from a store."""

import math
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.execution.stored_evaluator import StoredEvaluator
from pymc_gphmc.learning.loop import Loop
from pymc_gphmc.learning.multifidelity import CoarseModel
from pymc_gphmc.model.digests import digest, rounded_for_digest
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.true_density import Batch, TrueDensity, evaluations_of
from pymc_gphmc.runs.run import GIVEN, Run
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Request, Role
from pymc_gphmc.state.serialisation import deserialise, serialise, surrogate_digest

# The version in the keys of plans. A release that asks for other calls must raise it, so as to
# learn from the stored runs and not replay their plans.
_METHOD = 6
# The version in the keys of finished surrogates. It is separate, so that a new release reuses a
# finished surrogate and does not pay for it again.
_RESULT_VERSION = 3
_MAX_ERRORS = 20  # calls after which to give up, if every one has raised an exception
# Calls after which to give up, if none has a finite log density. This many draws find a region that
# holds 1% of the prior, 98 times in 100.
_MAX_FAILURES = 400


class NoFiniteStart(ValueError):
    """The error raised when the model's density is zero at every point that was tried."""

    n_calls = 0


def explore_afresh(
    true_density: TrueDensity,
    rng: np.random.Generator,
    *,
    max_calls: int | None = None,
    starts: int | None = None,
    progressbar: bool = False,
    known: Sequence[Run] = (),
    n_spent: int = 0,
    trace: Any = None,
) -> Exploration:
    """Return an exploration that starts from the prior, and reuses `known` or stored runs.

    `n_spent` calls have already gone into checking the known runs. The `trace` of an earlier study
    is a hint for the search.
    """
    factorisation = true_density.factorisation
    seed = int(rng.integers(2**62))
    prior = Prior.of(factorisation, np.random.default_rng(seed), trace)
    initial = rounded_for_digest(np.append(factorisation.initial, prior.hints[:1]))
    options = repr((max_calls, starts, len(known)))
    given = [run.outputs for run in known if run.phase == GIVEN and not run.failure]
    key, finished = _look_up(
        true_density, digest(factorisation.key, initial, seed, options, *given)
    )
    if finished:
        return finished
    loop = Loop(prior, seed, math.inf if max_calls is None else max_calls, starts)
    state = LoopState(n_calls=n_spent + factorisation.has_simulated_prior * (max_calls != 0))
    state = replace(
        state, may_call=not any(b.is_absent for b in factorisation.simulator.blackboxes)
    )
    if max_calls != 0 and factorisation.simulator.has_coarse:
        loop, state = _with_coarse(loop, state)
    runs = evaluations_of(
        factorisation, [*known, *true_density.evaluator.inherit(digest(_METHOD, key))], prior.centre
    )
    return _run_loop(loop, true_density, runs, state, key, progressbar)


def explore_further(
    true_density: TrueDensity,
    earlier: Exploration,
    rng: np.random.Generator,
    *,
    max_calls: int | None,
    progressbar: bool,
) -> Exploration:
    """Return the `earlier` exploration, continued for up to `max_calls` more calls."""
    factorisation = true_density.factorisation
    seed = int(rng.integers(2**62))
    key, finished = _look_up(
        true_density, f"{surrogate_digest(earlier)} {[earlier.n_calls, seed]} {max_calls}"
    )
    if finished:
        return finished
    prior = Prior.of(factorisation, np.random.default_rng(seed))
    loop = Loop(prior, seed, math.inf if max_calls is None else earlier.n_calls + max_calls)
    state = replace(earlier, is_tested=False)
    if earlier.uses_coarse:
        coarse = CoarseModel(
            _coarse_density(factorisation), replace(earlier, evaluations=Evaluations())
        )
        coarse.at(earlier.evaluations.positions)
        loop = replace(loop, coarse=coarse)
    return _run_loop(loop, true_density, Evaluations(), state, key, progressbar)


def _look_up(true_density: TrueDensity, key: str) -> tuple[str, Exploration | None]:
    """Return the key under which a store keeps this exploration, and any result stored there."""
    evaluator = true_density.evaluator
    while True:
        key = digest(_RESULT_VERSION, key)
        if not isinstance(evaluator, StoredEvaluator):
            return key, None
        if not (file := evaluator.store.journal.surrogate(key)):
            return key, None
        if state := deserialise(
            file, true_density.factorisation, f"A surrogate in {evaluator.store.path}"
        ):
            return key, Exploration.finished(state)


def _run_loop(
    loop: Loop,
    true_density: TrueDensity,
    runs: Evaluations,
    state: LoopState,
    key: str,
    progressbar: bool,
) -> Exploration:
    """Return the exploration from making the loop's calls until it asks for no more.

    Each batch is recorded before it is called. A resumed exploration takes the recorded batches in
    place of its own, which would differ on another processor because walkers amplify rounding.
    """
    began = perf_counter()
    evaluator = true_density.evaluator
    figures = TextColumn("{task.completed} calls{task.fields[found]}")
    columns = "{task.description}", BarColumn(20), figures, TimeElapsedColumn()
    with Progress(*columns, disable=not progressbar) as progress:
        total = None if loop.max_calls == math.inf else loop.max_calls
        task = progress.add_task("Searching", total=total, found="")
        while True:
            name = f"{digest(_METHOD, key)} {state.n_calls}"
            plan = evaluator.plan(name)
            loop = replace(loop, n_parallel=plan["width"] if plan else evaluator.n_parallel)
            request, state = loop.propose(runs, state)
            if plan:
                request = Request(np.array(plan["positions"]), np.array(plan["roles"]))
            _check_start(true_density.factorisation, state, is_over=not request.size)
            if not request.size:
                exploration, request, state = loop.finish(state)
            stage = "Exploring" if state.validations else "Searching"
            progress.update(
                task, description=stage, completed=state.n_calls, found=_progress_text(state)
            )
            if not request.size:
                break
            planned = true_density.with_plan(name, request._asdict() | {"width": loop.n_parallel})
            batch = Batch(
                request.positions, request.phases, state.uses_jacobian, request.roles == Role.REPEAT
            )
            runs = planned(batch)
            state = replace(state, request=request, n_calls=state.n_calls + len(runs))
            runs, state = _retry_without_gradient(true_density, runs, state, loop.max_calls)
        progress.update(task, description="Explored", total=state.n_calls)
    exploration = replace(exploration, seconds=state.seconds + perf_counter() - began)
    if isinstance(evaluator, StoredEvaluator):
        evaluator.store.journal.keep_surrogate(
            key, serialise(exploration, true_density.factorisation)
        )
    return exploration


def _retry_without_gradient(
    true_density: TrueDensity, runs: Evaluations, state: LoopState, max_calls: float
) -> tuple[Evaluations, LoopState]:
    """Return `runs` and `state`, after repeating without a gradient each call that raised.

    An exception may have come from the gradient alone, and then the point is still good.
    """
    raised = [row for row, each in enumerate(runs) if "\n" in (each.failure or "")]
    raised = raised[: int(min(len(raised), max_calls - state.n_calls))]
    if not (state.uses_jacobian and raised):
        return runs, state
    answers = list(runs)
    fault = state.gradient_fault
    again = true_density(
        Batch(runs.positions[raised], [state.request.phases[row] for row in raised])
    )
    for row, answer in zip(raised, again, strict=True):
        if not answer.failure:
            fault = "raised " + str(answers[row].failure).partition("\n")[0]
        answers[row] = answer
    state = replace(state, gradient_fault=fault, n_calls=state.n_calls + len(again))
    return Evaluations(answers), state


def _with_coarse(loop: Loop, state: LoopState) -> tuple[Loop, LoopState]:
    """Return a loop and state that start from an exploration of the coarse model.

    The coarse model is explored by the same loop, with no limit on its calls.
    """
    true_density = _coarse_density(loop.prior.factorisation)
    blank = LoopState(gradient_fault="is not the coarse model's")
    try:
        cheap = _run_loop(
            replace(loop, max_calls=math.inf), true_density, Evaluations(), blank, "", False
        )
    except NoFiniteStart as error:
        return loop, replace(state, n_coarse_calls=error.n_calls)
    state = replace(state, uses_coarse=True, blocks=cheap.blocks, n_coarse_calls=cheap.n_calls)
    return replace(loop, coarse=CoarseModel(true_density, cheap)), state


def _coarse_density(factorisation: Factorisation) -> TrueDensity:
    return TrueDensity(factorisation, Evaluator(factorisation.simulator.coarse))


def _check_start(factorisation: Factorisation, state: LoopState, *, is_over: bool) -> None:
    """Give up if no call has found any density, and sooner if all have raised an exception."""
    runs = state.evaluations.runs
    has_only_raised = all("\n" in (run.failure or "") for run in runs)
    limit = _MAX_ERRORS if has_only_raised else _MAX_FAILURES
    if state.best > -np.inf or not (is_over or state.n_calls >= limit):
        return
    if not runs or any(run.failure in (None, "-inf") for run in runs):
        cause = f"the log density was -inf or NaN after all {len(runs)} calls"
        cause += ". Check the data, and what the noise model makes of the outputs"
        more = ""
    else:
        cause = f"{factorisation.simulator.name} failed in all {len(runs)} calls"
        more = f" The first failure, at inputs {runs[0].inputs}: {runs[0].failure}"
    error = NoFiniteStart(
        f"No finite start: {cause}. Pass initvals= with a point where the model has a finite log "
        f"density.{more}"
    )
    error.n_calls = state.n_calls
    raise error


def _progress_text(state: LoopState) -> str:
    """Return the progress bar's text on the best log density and the surrogate error."""
    error = f", surrogate error {state.validations[-1].error:.2g}" if state.validations else ""
    return f", best log density {state.best:.1f}{error}"
