"""A campaign's status: the loop's state after the results in its store, and the verdict on it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pymc_gphmc.api.campaign.asked_runs import AskedRuns
from pymc_gphmc.api.explorer import Coarse, with_coarse
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.audit import Audit, audit_batch, evaluate_audit
from pymc_gphmc.diagnostics.predictive_check import Misfit, PredictiveCheck, optimality_gap
from pymc_gphmc.emulator.subspace import MAX_LEARNT
from pymc_gphmc.learning.loop import Loop
from pymc_gphmc.learning.stopping import has_stalled
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.true_density import Batch, evaluation_from, evaluations_of, nudged
from pymc_gphmc.search.screening import LEAST_SCREENED
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.request import Request
from pymc_gphmc.state.serialisation import deserialise, serialise
from pymc_gphmc.state.validation import POOR_ERROR

_LEAST_AUDIT = 25  # runs, as fewer give no Pareto k
NEXT_STEPS = {
    "waiting": "Run the pending runs, with run() or yourself to tell(), or give_up() on them.",
    "searching": "It is searching for the posterior: run() it further, or ask() for more runs.",
    "learning": (
        "It has found a posterior, and the fit has yet to pass: run() it further, or ask() for "
        "more runs."
    ),
    "stalled": (
        "It has stalled: the error of its fit has ceased to fall, and more runs may not help. "
        "Check that the simulator is neither noisy nor rough, that its outputs are written with "
        "enough digits, and that none are mixed up. ask(n, exact=True) gives exact draws even so."
    ),
    "sampling": (
        "Its surrogate has stalled, so each round is now one step of a chain for each member: "
        "run() it further, or ask() for more runs."
    ),
    "blocked": "It is not done, and more runs may not help.",
    "done": (
        "It is done: draw from surrogate(), or make exact runs with run(exact=n) or "
        "ask(n, exact=True)."
    ),
}


class CampaignStatus:
    """What is learnt from the runs that were `asked` for and told, computed as it is needed.

    `called` is the factorisation whose simulator made the runs. The `loop` belongs to the
    factorisation that is learnt, which differs for a stochastic simulator. `coarse` returns the
    exploration of any coarse model, which takes a while.
    """

    def __init__(
        self, asked: AskedRuns, called: Factorisation, loop: Loop, coarse: Callable[[], Coarse]
    ) -> None:
        self.asked = asked
        self._called = called
        self._finalised_name = f"{asked.results_name} polished"
        n_parallel = len(asked.batches[-1].inputs) if asked.batches else 0
        self._loop = replace(loop, n_parallel=max(n_parallel, LEAST_SCREENED))
        self._coarse = coarse

    @cached_property
    def state(self) -> LoopState:
        """Return the state that has learnt every result, continuing from the last batch's state."""
        if stored := self._stored_state(self.asked.results_name):
            return replace(stored, may_call=False, n_batches=len(self.asked.batches))
        state = self._state_before(len(self.asked.batches) - 1)
        loop = self._loop
        # Until the search begins, a stored state cannot show whether it uses the coarse model.
        if state.uses_coarse or not (state.q or state.searches):
            loop, state = with_coarse(loop, state, self._coarse())
        state = loop.learn(self._evaluations, state)
        if state.best > -np.inf:
            self._store_state(self.asked.results_name, state)
        return state

    @cached_property
    def exploration(self) -> Exploration:
        """Return the exploration so far, or raise ValueError if too few good runs are told."""
        if not self._has_enough_runs:
            raise ValueError("Too few good runs have been told to fit a surrogate. Ask for more.")
        return self._loop.result(self.state)

    @cached_property
    def finalised(self) -> Exploration:
        """Return the finalised exploration, which is stored so that all processes agree on it."""
        if stored := self._stored_state(self._finalised_name):
            return replace(Exploration.finished(stored), n_batches=len(self.asked.batches))
        exploration = self.exploration.finalised(np.random.default_rng(self._loop.seed))
        self._store_state(self._finalised_name, exploration)
        return exploration

    @cached_property
    def audit(self) -> Audit | None:
        """Return an audit from the latest runs, or None if they cannot give one.

        The surrogate that is audited is the one that chose the first of the `_audit_runs`, since it
        has learnt from none of them.
        """
        if not self._audit_runs:
            return None
        first, answers, is_typical = self._audit_runs
        before = self._state_before(first)
        if before.q is None or not before.is_untempered:
            return None
        plan = audit_batch(before.q, len(answers), np.random.default_rng(self._loop.seed))
        plan = plan._replace(batch=Batch(answers.positions, "audit"), is_typical=is_typical)
        audit = evaluate_audit(Exploration(**vars(before)), plan, answers)
        if not audit.is_accurate:
            return audit.of(self.exploration)
        return audit.of(self.finalised) if self.finalised.is_tested else None

    @cached_property
    def misfits(self) -> list[Misfit]:
        """Return the model's misfits to its data, or none while it is too soon to tell."""
        can_tell = (
            self._has_enough_runs and optimality_gap(self.state) < np.inf and self._called.observed
        )
        return PredictiveCheck.of(self.exploration).misfits() if can_tell else []

    @cached_property
    def verdict(self) -> str:
        """Return the campaign's status in one word, which is a key of `NEXT_STEPS`."""
        if self._loop.is_searching(self.state):
            return "searching"
        last = self.state.validations[-1:]
        # An audit takes time, so it is skipped if the fit is plainly too poor to pass.
        is_hopeless = last and last[0].error > POOR_ERROR and not last[0].noise
        if is_hopeless or self.audit is None or not self.audit.is_accurate:
            if not self._has_stalled:
                return "learning"
            return "sampling" if self._needs_chains else "stalled"
        return "done" if self.audit.passed else "blocked"

    @property
    def error(self) -> float:
        """Return the surrogate error on the last batch in nats, or NaN if it was not measured."""
        is_tested = self._last_round == len(self.asked.batches) - 1 and self.state.validations
        return self.state.validations[-1].error if is_tested else np.nan

    @property
    def early_exact_warning(self) -> str:
        """Return a warning of what to expect from an exact batch that is asked for too soon."""
        validations = self.state.validations
        share = f"about {validations[-1].acceptance:.0%}" if validations else "an unknown share"
        return (
            f"The campaign is not done, so expect an acceptance rate of {share} from these exact "
            f"runs, and a warning if their draws fall short. {NEXT_STEPS[self.verdict]}"
        )

    @property
    def summary(self) -> str:
        """Return a few sentences on the campaign's status, and on what to do next."""
        asked = self.asked
        is_waiting = len(asked.pending) and self.verdict in ("searching", "learning")
        text = f"{asked.summary} {NEXT_STEPS['waiting' if is_waiting else self.verdict]}"
        if self.verdict == "blocked" and self.audit:
            text += f" {self.audit.verdict}"
            if self.audit.strays and self._audit_runs:
                strays = self._audit_runs[1].positions[self.audit.strays]
                numbers = (self._all_requests.positions[:, None] == strays).all(axis=2).any(axis=1)
                text += f" To run those again, use retry({np.flatnonzero(numbers).tolist()})."
        return " ".join([text, *map(str, self.misfits)])

    @property
    def outcome(self) -> dict[str, Any]:
        """Return the last round's entries in the campaign's progress."""
        return {"error": self.error, "verdict": self.verdict}

    @property
    def is_waiting(self) -> bool:
        """Return whether most of the last round's runs have yet to be told."""
        return self._last_round != len(self.asked.batches) - 1 and len(self.asked.pending) > 0

    @property
    def logp(self) -> dict[int, float]:
        """Return the log density of each run that was learnt from, by its number."""
        return self.asked.logp(self._evaluations)

    @property
    def key(self) -> str:
        """Return the key under which the store has the `state`."""
        return self._key(self.asked.results_name)

    def next_batch(self, n: int, rng: np.random.Generator) -> Request:
        """Return a request for `n` new runs, shuffled so that any part of it is a fair sample."""
        asked = self.asked
        pending = self._all_requests.rows(asked.pending)
        loop = replace(self._loop, seed=int(rng.integers(2**62)), n_parallel=max(n, LEAST_SCREENED))
        finalised = self._stored_state(self._finalised_name)
        state = (
            Exploration.finished(finalised).reopened(self.state, rng) if finalised else self.state
        )
        chosen = loop.choose(replace(state, request=pending), n)
        # Stuck walkers may give fewer than n points, so points are repeated and then nudged apart.
        positions, roles = chosen.rows(np.resize(np.arange(chosen.size), n))
        earlier = {row.tobytes() for row in asked.inputs} | asked.told.keys()
        for row, inputs in enumerate(self._called.before(positions)[0]):
            if inputs.tobytes() in earlier:
                positions[row] = self._called.layout.rounded(nudged(positions[row][None], rng))[0]
            earlier.add(inputs.tobytes())
        return Request(positions, roles).rows(rng.permutation(len(roles)))

    @property
    def _has_stalled(self) -> bool:
        """Return whether more runs would not improve q.

        A field's error falls too slowly to see in a few rounds, but until the emulator is full,
        that saves the chains more runs than it costs.
        """
        if self.state.is_field:
            return (
                len(self.state.evaluations.good) >= MAX_LEARNT and len(self.state.validations) > 1
            )
        return has_stalled(self.state.validations)

    @property
    def _needs_chains(self) -> bool:
        """Return whether the members go on by Rasmussen's move: in a field, or if q is poor.

        That move cannot avoid the rejections that a stochastic simulator's noise causes. The chains
        also need their surrogate to be in the store, which has no room for the very largest.
        """
        error = np.median([each.error for each in self.state.validations[-3:]])
        is_poor = error > POOR_ERROR or self.state.is_field
        if self._called.simulator.is_stochastic or error == np.inf or not is_poor:
            return False
        return bool(self.asked.store.journal.surrogate(self.key))

    @property
    def _has_enough_runs(self) -> bool:
        is_enough = len(self._evaluations.good) > self._loop.prior.n_features + 2
        return is_enough or (self.state.q is not None and self.state.is_field)

    @cached_property
    def _last_round(self) -> int | None:
        """Return the index of the last round of which at least half is told, or None."""
        counts = pd.Series(self.asked.is_told).groupby(self.asked.rounds).mean()
        return max(counts.index[counts >= 0.5], default=None)

    @cached_property
    def _audit_runs(self) -> tuple[int, Evaluations, Array] | None:
        """Return the latest rounds that together hold enough runs for an audit, or None.

        The result is the first round's index, the rounds' evaluations, and a mask of those that
        were plain draws from q. It is None unless the last round tested the current surrogate.
        """
        if not self.state.is_tested or self._last_round is None:
            return None
        for first in range(self._last_round, -1, -1):
            numbers = (first <= self.asked.rounds) & (self.asked.rounds <= self._last_round)
            answers, is_typical = self._all_requests.rows(numbers).tests(self._evaluations)
            if not is_typical.any():
                break
            if len(answers) >= _LEAST_AUDIT:
                return first, answers, is_typical
        return None

    @cached_property
    def _all_requests(self) -> Request:
        """Return one request, with a row for each run number."""
        return Request.joined(*(Request(each.positions, each.roles) for each in self.asked.batches))

    @cached_property
    def _evaluations(self) -> Evaluations:
        """Return the results as evaluations, at the positions that were asked for.

        A run that was not asked for, or was asked for in another model, has its position found from
        its inputs.
        """
        called = self._called
        left = {run.inputs.tobytes(): run for run in self.asked.results}
        evaluations = []
        for batch in self.asked.batches:
            is_same = batch.is_of(called)
            for position, row in zip(batch.positions[is_same], batch.inputs[is_same], strict=True):
                if run := left.pop(row.tobytes(), None):
                    evaluations.append(evaluation_from(called, position, run))
        evaluations += evaluations_of(called, [*left.values()], called.initial)
        return Evaluations(map(self._as_learnt, evaluations))

    def _as_learnt(self, evaluation: Evaluation) -> Evaluation:
        """Return `evaluation`, with the log-likelihood as a stochastic simulator's output."""
        learnt = self._loop.prior.factorisation
        position, logp, run = evaluation
        if learnt is self._called or run is None:
            return evaluation
        [inputs], [log_prior] = learnt.before(position[None])
        run = replace(run, inputs=inputs)
        if not run.failure:
            run = replace(run, outputs=np.array([logp - log_prior]), shapes=((),))
        return evaluation_from(learnt, position, run)

    def _state_before(self, round_: int) -> LoopState:
        """Return the state that chose a round's batch, awaiting all the runs it has not seen.

        The state is blank if the stored one has learnt a result that was later retracted.
        """
        state = self._stored_state(self.asked.batches[round_].results) if round_ >= 0 else None
        now = {each.inputs.tobytes(): each for each in self._evaluations}
        seen = state.evaluations.real if state else Evaluations()
        if state is None or not all(
            _is_unchanged(each, now.get(each.inputs.tobytes())) for each in seen
        ):
            state = LoopState()
        positions = {each.position.tobytes() for each in state.evaluations}
        is_new = np.array(
            [row.tobytes() not in positions for row in self._all_requests.positions], bool
        )
        is_its_own = bool(state.evaluations) or len(self.asked.batches) == 1
        request = self._all_requests.rows(is_new & is_its_own)
        return replace(
            state,
            request=request,
            may_call=False,
            n_batches=len(self.asked.batches),
            n_calls=len(self.asked.told),
        )

    def _stored_state(self, results_name: str) -> LoopState | None:
        store = self.asked.store
        file = store.journal.surrogate(self._key(results_name))
        factorisation = self._loop.prior.factorisation
        return deserialise(file, factorisation, f"A surrogate in {store.path}") if file else None

    def _store_state(self, results_name: str, state: LoopState) -> None:
        file = serialise(state, self._loop.prior.factorisation)
        self.asked.store.journal.keep_surrogate(self._key(results_name), file)

    def _key(self, results_name: str) -> str:
        starts = f" from {self._loop.starts} starts" * bool(self._loop.starts)
        return f"campaign {self._called.key} {results_name}{starts}"


def _is_unchanged(learnt: Evaluation, now: Evaluation | None) -> bool:
    """Return whether a run that was `learnt` is unchanged, but for more digits or a rerun."""
    if learnt.failure:
        return True
    return bool(
        now
        and not now.failure
        and np.allclose(now.outputs, learnt.outputs, rtol=0.01, equal_nan=True)
    )
