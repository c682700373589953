"""An exploration that makes its own calls: how it starts, goes on, and resumes from a store."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.api.driver import Stage, drive
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.execution.stored_evaluator import StoredEvaluator
from pymc_gphmc.learning.loop import Loop
from pymc_gphmc.learning.multifidelity import CoarseModel
from pymc_gphmc.learning.stopping import NoFiniteStart, check_start
from pymc_gphmc.model.digests import rounded_for_digest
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


class Coarse(NamedTuple):
    """A coarse model once it is explored, or None if there is none that works, and its calls."""

    model: CoarseModel | None = None
    n_calls: int = 0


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
    state = LoopState(
        n_calls=n_spent + factorisation.has_simulated_prior * (max_calls != 0),
        may_call=not any(box.is_absent for box in factorisation.simulator.blackboxes),
    )
    if max_calls != 0:
        loop, state = with_coarse(loop, state, explore_coarse(loop))
    runs = evaluations_of(
        factorisation, [*known, *true_density.evaluator.inherit(digest(_METHOD, key))], prior.centre
    )
    return Explorer(loop, true_density, state, key, runs).run(progressbar)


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
    state: LoopState = replace(earlier, is_tested=False)
    if earlier.uses_coarse:
        coarse = CoarseModel(
            _coarse_density(factorisation), replace(earlier, evaluations=Evaluations())
        )
        loop, state = with_coarse(loop, state, Coarse(coarse))
    return Explorer(loop, true_density, state, key).run(progressbar)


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


@dataclass
class Explorer:
    """An exploration as a study for the driver, which starts from `state` and some earlier `runs`.

    A store knows its batches by `key`. When it is resumed, it goes through all its rounds again,
    with the store's answers, and so gives the same draws as if it had never stopped. It takes the
    recorded batches in place of its own, which would differ on another processor because walkers
    amplify rounding.
    """

    loop: Loop
    true_density: TrueDensity
    state: LoopState
    key: str = ""
    runs: Evaluations = field(default_factory=Evaluations)
    round_size = 0

    def __post_init__(self) -> None:
        self.evaluator = self.true_density.evaluator
        self._n_rounds = 0
        self._result: Exploration | None = None

    def run(self, progressbar: bool) -> Exploration:
        """Return the exploration from driving this study to its end, and keep it in any store."""
        began = perf_counter()
        drive(self, progressbar=progressbar)
        assert self._result is not None
        result = replace(self._result, seconds=self._result.seconds + perf_counter() - began)
        if isinstance(self.evaluator, StoredEvaluator):
            file = serialise(result, result.factorisation)
            self.evaluator.store.journal.keep_surrogate(self.key, file)
        return result

    @property
    def stage(self) -> Stage:
        state = self.state
        name = "Exploring" if state.validations else "Searching"
        max_calls = None if self.loop.max_calls == math.inf else int(self.loop.max_calls)
        return Stage(
            name if state.request.size else "Explored",
            self._n_rounds,
            state.n_calls,
            max_calls,
            state,
        )

    def ask(self) -> Request:
        """Learn from the runs that were told, and return the next batch."""
        plan = self.evaluator.plan(self._plan_key)
        width = max(self.evaluator.n_parallel, self.evaluator.trial.n_left)
        self.loop = replace(self.loop, n_parallel=plan["width"] if plan else width)
        request, state = self.loop.propose(self.runs, self.state)
        if plan:
            request = Request(np.array(plan["positions"]), np.array(plan["roles"]))
        check_start(self.true_density.factorisation, state, is_over=not request.size)
        if not request.size:
            self._result, request, state = self.loop.finish(state)
        self.state = replace(state, request=request)
        self._n_rounds += 1
        return request

    def call(self, batch: Request) -> Evaluations:
        plan = batch._asdict() | {"width": self.loop.n_parallel}
        is_repeat = batch.roles == Role.REPEAT
        planned = self.true_density.with_plan(self._plan_key, plan)
        return planned(Batch(batch.positions, batch.phases, self.state.uses_jacobian, is_repeat))

    def tell(self, results: Evaluations) -> None:
        """Take the results, after repeating without a gradient each call that raised.

        An exception may have come from the gradient alone, and then the point is still good.
        """
        state = self.state
        n_calls = state.n_calls + len(results)
        fault = state.gradient_fault
        answers = list(results)
        raised = [row for row, each in enumerate(results) if "\n" in (each.failure or "")]
        raised = raised[: int(min(len(raised), self.loop.max_calls - n_calls))]
        if state.uses_jacobian and raised:
            phases = [state.request.phases[row] for row in raised]
            again = self.true_density(Batch(results.positions[raised], phases))
            n_calls += len(again)
            for row, answer in zip(raised, again, strict=True):
                if not answer.failure:
                    fault = "raised " + str(answers[row].failure).partition("\n")[0]
                answers[row] = answer
        self.runs = Evaluations(answers)
        self.state = replace(state, gradient_fault=fault, n_calls=n_calls)

    @property
    def _plan_key(self) -> str:
        return f"{digest(_METHOD, self.key)} {self.state.n_calls}"


def explore_coarse(loop: Loop) -> Coarse:
    """Return the coarse model, if any, explored by the same loop with no limit on its calls."""
    if not loop.prior.factorisation.simulator.has_coarse:
        return Coarse()
    true_density = _coarse_density(loop.prior.factorisation)
    blank = LoopState(gradient_fault="is not the coarse model's")
    explorer = Explorer(replace(loop, max_calls=math.inf), true_density, blank)
    try:
        cheap = explorer.run(progressbar=False)
    except NoFiniteStart as error:
        return Coarse(None, error.n_calls)
    return Coarse(CoarseModel(true_density, cheap), cheap.n_calls)


def with_coarse(loop: Loop, state: LoopState, coarse: Coarse) -> tuple[Loop, LoopState]:
    """Return the loop and the state, set to use the `coarse` model if it works."""
    state = replace(
        state, uses_coarse=bool(coarse.model), n_coarse_calls=state.n_coarse_calls or coarse.n_calls
    )
    if coarse.model and not state.q:
        state = replace(state, blocks=coarse.model.explored.blocks)
    elif coarse.model:  # It has called the coarse model since that was explored.
        coarse.model.at(state.evaluations.positions)
    return replace(loop, coarse=coarse.model), state


def _coarse_density(factorisation: Factorisation) -> TrueDensity:
    return TrueDensity(factorisation, Evaluator(factorisation.simulator.coarse))
