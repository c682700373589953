"""The one loop that finds a posterior and learns the simulator there. It makes no dear call.

    asked, state = loop.propose(runs, state, n)
    runs += simulator(asked)

A batch is shared among draws from the prior, anchors that climb, and walkers on the surrogate.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_gphmc.common.arithmetic import own_algebra
from pymc_gphmc.emulator.subspace import MAX_DENSE, needs_subspace
from pymc_gphmc.learning import fitting, tempering
from pymc_gphmc.learning.multifidelity import Coarse
from pymc_gphmc.learning.stopping import n_to_learn
from pymc_gphmc.learning.structure import check_dimensions, probed, probes
from pymc_gphmc.learning.verification import checks, verified
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.search import screening
from pymc_gphmc.search.multistart import Multistart
from pymc_gphmc.search.screening import LEAST_SCREENED
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import Search, State
from pymc_gphmc.state.prior import Prior, is_allowed
from pymc_gphmc.state.request import Asked, Role
from pymc_gphmc.state.validation import POOR_ERROR

_MAX_REFILLS = 100


@dataclass(frozen=True)
class Loop:
    """What stays the same in every round.

    Attributes
    ----------
    prior : Prior
    seed : int
    max_calls : float
    starts : int or None
        How many local searches to make.
    width : int
        How many calls run at once.
    coarse : Coarse or None
    """

    prior: Prior
    seed: int
    max_calls: float = math.inf
    starts: int | None = None
    width: int = 1
    coarse: Coarse | None = None

    def propose(self, runs: Evaluations, state: State, n: int | None = None) -> tuple[Asked, State]:
        """The next `n` calls, and the state that has learnt from `runs` and awaits those.

        By default there are as many as are useful, and none once the exploration is over.
        """
        state = self.learn(runs, state)
        asked = self.choose(state, self.n_useful(state) if n is None else n)
        return asked, replace(state, asked=asked)

    @own_algebra()
    def learn(self, runs: Evaluations, state: State) -> State:
        """The state that has seen `runs`, which may come from anywhere, and awaits no call."""
        state = replace(state, evaluations=state.evaluations.updated(runs))
        rng = self._rng(state, "learn")
        if state.best > -np.inf:
            state = verified(self.prior, state, runs)
            state = probed(self.prior, state, runs, rng)
            if state.blocks is None and not self.max_calls:  # No probe can be made.
                state = replace(state, blocks=(), probes=Evaluations())
            may_have_blocks = state.blocks is None or bool(state.blocks)
            check_dimensions(self.prior.factorisation, has_blocks=may_have_blocks)
        if state.best > -np.inf and state.blocks is not None and not self._n_to_screen(state):
            if self.coarse and state.uses_coarse:
                state = self.coarse.applied(self.prior, state, rng)
            if self._is_tempered(state) and not state.is_cold:
                state = self._cooled(state, rng)
            else:
                state = self._refitted(self._searched(state, runs), runs, rng)
                if not (state.search.has_settled or self._n_searching(state)):
                    state = self._searched(state, Evaluations())  # A good fit frees the budget.
        return replace(state, asked=Asked.joined())

    @own_algebra()
    def choose(self, state: State, n: int) -> Asked:
        """`n` calls that the prior allows, and that have been neither made nor asked for.

        The search takes what it needs, and until there are walkers all that it can use.
        """
        if not n:
            return Asked.joined()
        rng = self._rng(state, "choose")
        first = np.array([*self._multistart.chosen, *self.prior.hints])
        starts = Asked.of(first[: n * (state.q is None)], Role.SCREEN)
        tests = self._checks(state), probes(self.prior, state, self.width, rng)
        asked = self._extended(state, Asked.joined(), Asked.joined(starts, *tests))
        n_left = n - asked.size
        if state.anchors and n_left > 0 and (n_searching := self._n_searching(state)):
            n_searching = min(n_left, max(n_searching, n_left // 2)) if state.q else n_left
            asked = self._extended(state, asked, self._multistart.asked(state, n_searching, rng))
        draw = fitting.from_q if state.q else screening.from_prior
        for n_refills in range(_MAX_REFILLS):
            if asked.size >= n:
                break
            if n_refills and state.q:  # Its walkers' draws may all have been called.
                state = replace(state, q=state.q.moved(rng))
            awaiting = replace(state, asked=Asked.joined(state.asked, asked))
            asked = self._extended(state, asked, draw(self.prior, awaiting, n - asked.size, rng))
        return asked.rows(slice(n))

    @own_algebra()
    def n_useful(self, state: State) -> int:
        """How many calls the next batch should have, in whole loads of the workers."""
        n = (
            self._n_searching(state) or n_to_learn(state, self.max_calls)
            if state.best > -np.inf
            else 1
        )
        if n:
            n += self._checks(state).size
            n = self.width * max(1, round(n / self.width))
        return int(max(0, min(n, self.max_calls - state.n_calls)))

    def finish(self, state: State) -> tuple[Exploration, Asked, State]:
        """The polished result; and, as in `propose`, any calls that should test it first."""
        rng = self._rng(state, "finish")
        exploration = self.result(state).polished(rng)
        state = exploration.reopened(state, rng)
        asked = self.choose(state, self.n_useful(state))
        return exploration, asked, replace(state, asked=asked)

    def is_searching(self, state: State) -> bool:
        """Whether calls are still wanted to find the posterior."""
        return state.q is None or self._n_searching(state) > 0

    @own_algebra()
    def result(self, state: State) -> Exploration:
        """The exploration as it stands. If it has not reached the posterior, q is a guess."""
        rng = self._rng(state, "result")
        search = state.search
        if self.is_searching(state) and self.max_calls:
            search = search._replace(is_cut_short=True)
        if search.was_tempered and not (state.uses_coarse or self.starts):
            is_unscreened = screening.is_unscreened(self.prior, state.evaluations.runs.inputs)
            search = search._replace(is_unscreened=is_unscreened)
        if state.q is None and state.anchors:
            seeds = self._multistart.seeds(state, is_over=True)
            state = fitting.learnt(self.prior, state, seeds, None, rng)
        while state.q is None or not state.is_cold:
            state = replace(state, q=tempering.cooled(self.prior, state, rng))
        return replace(Exploration(**vars(state)), search=search)

    def _searched(self, state: State, runs: Evaluations) -> State:
        if self.coarse and state.uses_coarse:
            search = self.coarse.explored.search
            is_cut_short = search.is_cut_short or not self._multistart.is_screened(state)
            return replace(state, search=search._replace(is_cut_short=is_cut_short))
        is_open = state.anchors or state.search.is_cut_short or state.search.is_contested
        is_search = is_open and not self._is_tempered(state)
        return self._multistart.advanced(state, runs) if is_search else state

    def _cooled(self, state: State, rng: np.random.Generator) -> State:
        """A step nearer to the posterior or, if no more calls can go into that, all the way."""
        state = replace(state, q=tempering.cooled(self.prior, state, rng))
        state = replace(state, search=Search(0, not state.is_cold and self.max_calls > 0, False))
        while not (state.is_cold or self._n_searching(state)):
            state = replace(state, q=tempering.cooled(self.prior, state, rng))
        return state

    def _refitted(self, state: State, runs: Evaluations, rng: np.random.Generator) -> State:
        """New optima get walkers once the search leaves calls to spare."""
        q = state.q
        n_searching = self._n_searching(state)
        seeds = self._multistart.seeds(state, is_over=not n_searching) * (n_searching < self.width)
        test = fitting.tested(q, state, runs) if q else None
        if not (seeds or test or (q and not n_searching)):
            return state
        if test and test.error < POOR_ERROR and state.search.was_tempered:  # It has arrived.
            state = replace(state, search=state.search._replace(is_cut_short=False))
        state = fitting.learnt(self.prior, state, seeds, test, rng)
        if not test or seeds or self._n_searching(state) or n_to_learn(state, self.max_calls):
            return state
        is_poor = test.error > POOR_ERROR / 3 and state.n_calls < self.max_calls
        if is_poor and state.blocks and self.prior.n_features <= MAX_DENSE:  # They may be wrong.
            state = replace(state, blocks=(), rounds=(), is_tested=False)
            return fitting.learnt(self.prior, state, [], None, rng)
        # No call will test a fit that may have invented a mode, so the one before is better.
        return state if state.is_tested else replace(state, q=q)

    def _extended(self, state: State, asked: Asked, more: Asked) -> Asked:
        """`asked`, and the rows of `more` that are allowed, and are new or are meant to repeat."""
        factorisation = self.prior.factorisation
        if not more.size:
            return asked
        more = more._replace(positions=factorisation.layout.rounded(more.positions))
        more = more.rows(is_allowed(factorisation, more.positions))
        earlier = *state.evaluations.positions, *state.asked.positions, *asked.positions
        seen = {each.tobytes() for each in earlier}
        is_new = more.roles == Role.REPEAT
        for row, position in enumerate(more.positions):
            is_new[row] |= position.tobytes() not in seen
            seen.add(position.tobytes())
        return Asked.joined(asked, more.rows(is_new))

    def _checks(self, state: State) -> Asked:
        is_frugal = state.best > -np.inf and not self._multistart.n_spare(state)
        return checks(self.prior, state, self._rng(state, "check"), is_frugal=is_frugal)

    def _n_to_screen(self, state: State) -> int:
        if state.q or state.anchors:
            return 0
        if self._is_tempered(state):
            n_wanted = max(2 * tempering.batch_size(self.prior, state), LEAST_SCREENED)
            lacking = screening.lacking(self.prior, state.evaluations.runs.inputs, LEAST_SCREENED)
            n = max(n_wanted - len(state.evaluations), len(lacking))
            return int(max(0, min(n, self.max_calls / 4 - state.n_calls)))
        return self._multistart.n_to_screen(state)

    def _n_searching(self, state: State) -> int:
        """How many calls the next step towards the posterior needs, and can have."""
        if state.blocks is None:
            n = probes(self.prior, state, self.width, self._rng(state, "choose")).size
        elif state.q and not state.is_cold:
            n = tempering.batch_size(self.prior, state)
        else:
            n = self._n_to_screen(state) or self._multistart.n_wanted(state)
        return int(min(n, self._multistart.n_allowed(state)))

    def _is_tempered(self, state: State) -> bool:
        """Local models are too dear in hundreds of inputs, are lost in noise, and need calls."""
        if self.prior.factorisation.simulator.is_stochastic and self.max_calls:
            return self.starts != 1
        is_wide = needs_subspace(self.prior.n_features, state.n_outputs, state.uses_jacobian)
        return bool(state.blocks) or is_wide or not self.max_calls

    @property
    def _multistart(self) -> Multistart:
        return Multistart(self.prior, self.starts, self.max_calls, self.width)

    def _rng(self, state: State, use: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, state.n_calls, *use.encode()])
