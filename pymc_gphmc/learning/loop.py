"""The exploration loop, which finds the posterior and learns the simulator there.

The loop chooses the calls, and its caller makes them:

    request, state = loop.propose(runs, state, n)
    runs = true_density(Batch(request.positions, request.phases))

A batch is shared among draws from the prior, local searches and walkers on the surrogate. The only
calls that the loop makes itself are those of a cheap coarse model.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.emulator.subspace import MAX_DENSE, needs_subspace
from pymc_gphmc.learning import fitting, tempering
from pymc_gphmc.learning.multifidelity import CoarseModel
from pymc_gphmc.learning.stopping import n_to_learn
from pymc_gphmc.learning.structure import check_dimensions, probes, update_blocks
from pymc_gphmc.learning.verification import simulator_checks, update_checks
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.search import screening
from pymc_gphmc.search.multistart import Multistart
from pymc_gphmc.search.screening import LEAST_SCREENED
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import LoopState, SearchStatus
from pymc_gphmc.state.prior import Prior, is_allowed
from pymc_gphmc.state.request import Request, Role
from pymc_gphmc.state.validation import POOR_ERROR

_MAX_REFILLS = 100  # the most attempts to fill a batch with new, allowed positions


@dataclass(frozen=True)
class Loop:
    """The settings of an exploration, and the rules that take its state from round to round.

    Attributes
    ----------
    prior : Prior
        The model, and draws from its prior.
    seed : int
        The seed that, with the number of calls so far, fixes each round's random numbers.
    max_calls : float
        The budget of calls.
    starts : int or None
        How many local searches to make, or None for as many as it takes.
    n_parallel : int
        How many calls run at once.
    coarse : CoarseModel or None
        A cheap approximation to the simulator, if there is one.
    """

    prior: Prior
    seed: int
    max_calls: float = math.inf
    starts: int | None = None
    n_parallel: int = 1
    coarse: CoarseModel | None = None

    def propose(
        self, runs: Evaluations, state: LoopState, n: int | None = None
    ) -> tuple[Request, LoopState]:
        """Return the next `n` calls, and the state that has learnt from `runs` and awaits them.

        By default there are as many calls as are useful, and none once the exploration is over.
        """
        state = self.learn(runs, state)
        request = self.choose(state, self.n_useful(state) if n is None else n)
        return request, replace(state, request=request)

    @sampler_arithmetic()
    def learn(self, runs: Evaluations, state: LoopState) -> LoopState:
        """Return the state after learning from `runs`, with no calls awaited.

        The runs need not be the ones that were requested.
        """
        state = replace(state, evaluations=state.evaluations.updated(runs))
        rng = self._rng(state, "learn")
        if state.best > -np.inf:
            state = update_checks(self.prior, state, runs)
            state = update_blocks(self.prior, state, runs, rng)
            if state.blocks is None and not self.max_calls:  # No probe can be made.
                state = replace(state, blocks=(), probes=Evaluations())
            may_have_blocks = state.blocks is None or bool(state.blocks)
            check_dimensions(self.prior.factorisation, has_blocks=may_have_blocks)
        if state.best > -np.inf and state.blocks is not None and not self._n_to_screen(state):
            if self.coarse and state.uses_coarse:
                state = self.coarse.applied(self.prior, state, rng)
            if self._uses_tempering(state) and not state.is_untempered:
                state = self._advance_tempering(state, rng)
            else:
                state = self._refit(self._advance_search(state, runs), runs, rng)
                if not (state.search_status.is_complete or self._n_searching(state)):
                    # A good fit releases the calls that were reserved for it.
                    state = self._advance_search(state, Evaluations())
        return replace(state, request=Request.joined())

    @sampler_arithmetic()
    def choose(self, state: LoopState, n: int) -> Request:
        """Return up to `n` calls that the prior allows, and that are new or deliberate repeats.

        The search gets the calls that it needs and, until there are walkers, all that it can use.
        The rest come from q or, if there is no q yet, from the prior.
        """
        if not n:
            return Request.joined()
        rng = self._rng(state, "choose")
        first = np.array([*self._multistart.chosen, *self.prior.hints])
        starts = Request.of(first[: n * (state.q is None)], Role.SCREEN)
        tests = self._checks(state), probes(self.prior, state, self.n_parallel, rng)
        request = self._add_new_calls(state, Request.joined(), Request.joined(starts, *tests))
        n_left = n - request.size
        if state.searches and n_left > 0 and (n_searching := self._n_searching(state)):
            n_searching = min(n_left, max(n_searching, n_left // 2)) if state.q else n_left
            request = self._add_new_calls(
                state, request, self._multistart.request(state, n_searching, rng)
            )
        draw = fitting.request_from_surrogate if state.q else screening.request_from_prior
        for n_refills in range(_MAX_REFILLS):
            if request.size >= n:
                break
            if n_refills and state.q:  # The walkers' present draws may all have been called.
                state = replace(state, q=state.q.moved(rng))
            awaiting = replace(state, request=Request.joined(state.request, request))
            request = self._add_new_calls(
                state, request, draw(self.prior, awaiting, n - request.size, rng)
            )
        return request.rows(slice(n))

    @sampler_arithmetic()
    def n_useful(self, state: LoopState) -> int:
        """Return the size of the next batch: a multiple of `n_parallel`, if the budget allows."""
        n = 1
        if state.best > -np.inf:
            n = self._n_searching(state) or n_to_learn(state, self.max_calls)
        if n:
            n += self._checks(state).size
            n = self.n_parallel * max(1, round(n / self.n_parallel))
        return int(max(0, min(n, self.max_calls - state.n_calls)))

    def finish(self, state: LoopState) -> tuple[Exploration, Request, LoopState]:
        """Return the finalised exploration, any calls that must still test it, and the state.

        The request and the state are as in `propose`. The exploration is over if the request is
        empty.
        """
        rng = self._rng(state, "finish")
        exploration = self.result(state).finalised(rng)
        state = exploration.reopened(state, rng)
        request = self.choose(state, self.n_useful(state))
        return exploration, request, replace(state, request=request)

    def is_searching(self, state: LoopState) -> bool:
        """Return whether more calls are wanted to find the posterior."""
        return state.q is None or self._n_searching(state) > 0

    @sampler_arithmetic()
    def result(self, state: LoopState) -> Exploration:
        """Return the exploration as it stands, without finalising it.

        If the search has not reached the posterior, q is only a guess.
        """
        rng = self._rng(state, "result")
        status = state.search_status
        if self.is_searching(state) and self.max_calls:
            status = status._replace(is_cut_short=True)
        # With no budget, tempering waits until the prior is screened.
        may_be_unscreened = self.max_calls < math.inf or status.is_unscreened
        if status.was_tempered and may_be_unscreened and not (state.uses_coarse or self.starts):
            is_unscreened = screening.is_unscreened(self.prior, state.evaluations.runs.inputs)
            status = status._replace(is_unscreened=is_unscreened)
        if state.q is None and state.searches:
            new_optima = self._multistart.new_optima(state, is_over=True)
            state = fitting.update_surrogate(self.prior, state, new_optima, None, rng)
        while not state.is_untempered:
            state = tempering.annealed(self.prior, state, rng)
        return replace(Exploration(**vars(state)), search_status=status)

    def _advance_search(self, state: LoopState, runs: Evaluations) -> LoopState:
        """Return the state after any local searches have learnt from `runs`."""
        if self.coarse and state.uses_coarse:
            search_status = self.coarse.explored.search_status
            is_cut_short = search_status.is_cut_short or not self._multistart.is_screened(state)
            return replace(state, search_status=search_status._replace(is_cut_short=is_cut_short))
        status = state.search_status
        is_unfinished = state.searches or status.is_cut_short or status.is_finding_modes
        is_search = is_unfinished and not self._uses_tempering(state)
        return self._multistart.advance(state, runs) if is_search else state

    def _advance_tempering(self, state: LoopState, rng: np.random.Generator) -> LoopState:
        """Return the state with beta raised: all the way to 1 if tempering gets no more calls."""
        state = tempering.annealed(self.prior, state, rng)
        is_cut_short = not state.is_untempered and self.max_calls > 0
        state = replace(state, search_status=SearchStatus(0, is_cut_short, False))
        while not (state.is_untempered or self._n_searching(state)):
            state = tempering.annealed(self.prior, state, rng)
        return state

    def _refit(self, state: LoopState, runs: Evaluations, rng: np.random.Generator) -> LoopState:
        """Return the state with q validated on `runs` and refitted, if there is reason to refit.

        New optima get walkers once the search leaves some of the parallel calls unused.
        """
        q = state.q
        n_searching = self._n_searching(state)
        new_optima = []
        if n_searching < self.n_parallel:
            new_optima = self._multistart.new_optima(state, is_over=not n_searching)
        validation = fitting.validate(q, state, runs) if q else None
        if not (new_optima or validation or (q and not n_searching)):
            return state
        # A small error shows that tempering has reached the posterior.
        if validation and validation.error < POOR_ERROR and state.search_status.was_tempered:
            state = replace(state, search_status=state.search_status._replace(is_cut_short=False))
        state = fitting.update_surrogate(self.prior, state, new_optima, validation, rng)
        if (
            not validation
            or new_optima
            or self._n_searching(state)
            or n_to_learn(state, self.max_calls)
        ):
            return state
        is_poor = validation.error > POOR_ERROR / 3 and state.n_calls < self.max_calls
        # A poor final fit may mean that the blocks are wrong, so try again without them.
        if is_poor and state.blocks and self.prior.n_features <= MAX_DENSE:
            state = replace(state, blocks=(), validations=(), is_tested=False)
            return fitting.update_surrogate(self.prior, state, [], None, rng)
        # No call will test a fit that may have invented a mode, so the previous fit is safer.
        return state if state.is_tested else replace(state, q=q)

    def _add_new_calls(self, state: LoopState, request: Request, more: Request) -> Request:
        """Return `request` plus the allowed rows of `more` that are new or deliberate repeats."""
        factorisation = self.prior.factorisation
        if not more.size:
            return request
        more = more._replace(positions=factorisation.layout.rounded(more.positions))
        more = more.rows(is_allowed(factorisation, more.positions))
        earlier = *state.evaluations.positions, *state.request.positions, *request.positions
        seen = {each.tobytes() for each in earlier}
        is_new = more.roles == Role.REPEAT
        for row, position in enumerate(more.positions):
            is_new[row] |= position.tobytes() not in seen
            seen.add(position.tobytes())
        return Request.joined(request, more.rows(is_new))

    def _checks(self, state: LoopState) -> Request:
        """Return the calls that are due to test the simulator's determinism and gradient."""
        is_frugal = state.best > -np.inf and not self._multistart.n_spare(state)
        return simulator_checks(self.prior, state, self._rng(state, "check"), is_frugal=is_frugal)

    def _n_to_screen(self, state: LoopState) -> int:
        """Return how many more draws from the prior to call before the search can begin."""
        if state.q or state.searches:
            return 0
        if self._uses_tempering(state):
            n_wanted = max(2 * tempering.batch_size(self.prior, state), LEAST_SCREENED)
            uncovered_draws = screening.uncovered_draws(
                self.prior, state.evaluations.runs.inputs, LEAST_SCREENED
            )
            n = max(n_wanted - len(state.evaluations), len(uncovered_draws))
            return int(max(0, min(n, self.max_calls / 4 - state.n_calls)))
        return self._multistart.n_to_screen(state)

    def _n_searching(self, state: LoopState) -> int:
        """Return how many calls the search's next step needs, within the budget."""
        if state.blocks is None:
            n = probes(self.prior, state, self.n_parallel, self._rng(state, "choose")).size
        elif state.q and not state.is_untempered:
            n = tempering.batch_size(self.prior, state)
        else:
            n = self._n_to_screen(state) or self._multistart.n_wanted(state)
        return int(min(n, self._multistart.n_allowed(state)))

    def _uses_tempering(self, state: LoopState) -> bool:
        """Return whether the search uses tempering instead of local searches.

        Local searches are too expensive with hundreds of inputs, are misled by noise, and cannot
        work without new calls.
        """
        if self.prior.factorisation.simulator.is_stochastic and self.max_calls:
            return self.starts != 1
        is_large = needs_subspace(self.prior.n_features, state.n_outputs, state.uses_jacobian)
        return bool(state.blocks) or is_large or not self.max_calls

    @property
    def _multistart(self) -> Multistart:
        return Multistart(self.prior, self.starts, self.max_calls, self.n_parallel)

    def _rng(self, state: LoopState, use: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, state.n_calls, *use.encode()])
