"""A whole exploration as `ask` and `tell`: find the posterior, and learn the simulator there."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np

from pymc_gphmc.design.exploration import Exploration, Search
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.learning import learn
from pymc_gphmc.design.multifidelity import learn_discrepancy
from pymc_gphmc.design.offline import annealed, completed, located
from pymc_gphmc.design.rounds import POOR_ERROR, Round
from pymc_gphmc.design.routes import Routes
from pymc_gphmc.design.starts import NoFiniteStart
from pymc_gphmc.design.verification import check_drift
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.posterior.approximation import Approximation
from pymc_gphmc.posterior.exact import Batch, Evaluations
from pymc_gphmc.simulator.runs import Run

_WORST_R_HAT = 2.0  # among walkers, each with only a few draws


class Design:
    """Says where to call next, until it is `done` and has a `result`. Whoever asks makes the calls.

    Parameters
    ----------
    history : History
        Empty, with the budget.
    starts : int, optional
        How many local searches to make.
    known : sequence of Run
        Runs of the same simulator that are already paid for.
    earlier : Exploration, optional
        One to go on from, in place of a search.
    """

    result: Exploration

    def __init__(
        self,
        history: History,
        rng: np.random.Generator,
        *,
        starts: int | None = None,
        known: Sequence[Run] = (),
        earlier: Exploration | None = None,
    ) -> None:
        self.history, self.rounds = history, list[Round]()
        self._rng, self._began = rng, perf_counter()
        self._cheap = History(history.factorisation, None, 1, is_coarse=True)
        self._plan = self._refine(earlier) if earlier else self._explore(starts, known)
        self._batch = next(self._plan, None)

    @property
    def done(self) -> bool:
        return self._batch is None

    def ask(self) -> Batch:
        """The positions to evaluate next, which can all run at once."""
        assert self._batch is not None
        return self._batch

    def tell(self, evaluations: Evaluations) -> None:
        """Take the answers to the last `ask`."""
        try:
            self._batch = self._plan.send(evaluations)
        except StopIteration:
            self._batch = None

    def _explore(self, n_starts: int | None, known: Sequence[Run]) -> Asking[None]:
        history, factorisation = self.history, self.history.factorisation
        routes = Routes(history, n_starts, known, self._rng)
        if not history.max_calls:
            history.add(located(factorisation, known, np.median(routes.draws, axis=0)))
            q = completed(annealed(history, routes.draws, self._rng), self._rng, is_final=True)
            return self._finish(q.polished(self._rng), Search(0, False, False))
        history.n_calls += factorisation.has_simulated_prior  # for the initial point
        if coarse := (yield from self._explore_coarse(n_starts)):
            history.add(located(factorisation, known, coarse.q.modes[0].draws.position[-1]))
            if corrected := (yield from self._learn_discrepancy(coarse.q)):
                # PyMC will ask about its initial point, which no search has called.
                yield from history.evaluate(factorisation.initial[None], "search")
                yield from check_drift(history)
                return self._finish(corrected, coarse.search)
        modes, search = yield from routes.best()
        q = yield from self._learn(modes)
        yield from check_drift(history)
        return self._finish(q, search)

    def _explore_coarse(self, n_starts: int | None) -> Asking[Exploration | None]:
        if self.history.is_coarse or not self.history.factorisation.simulator.has_coarse:
            return None
        try:
            design = Design(self._cheap, self._rng, starts=n_starts)
            while not design.done:
                design.tell((yield design.ask()))
        except NoFiniteStart:
            return None
        self.history.blocks = self._cheap.blocks
        return replace(design.result, q=design.result.thawed())

    def _learn_discrepancy(self, q: Approximation) -> Asking[Approximation | None]:
        learnt = yield from learn_discrepancy(self.history, self._cheap, q, self.rounds, self._rng)
        if learnt is None:
            self.rounds.clear()
        return learnt

    def _learn(self, modes: Sequence[Population]) -> Asking[Approximation]:
        """If new runs refute the blocks, and the inputs are few enough, learn without them."""
        history = self.history
        q = yield from learn(history, modes, self.rounds, self._rng)
        is_poor = self.rounds and self.rounds[-1].error > POOR_ERROR / 3 and history.remaining > 0
        if is_poor and history.blocks and history.factorisation.simulator.n_inputs <= MAX_DENSE:
            history.blocks, rounds = (), list[Round]()
            q = yield from learn(history, q.modes, rounds, self._rng)
            self.rounds += rounds
        return q

    def _refine(self, earlier: Exploration) -> Asking[None]:
        history, modes, search, q = self.history, [*earlier.q.modes], earlier.search, None
        history.uses_jacobian, history.randomness = earlier.uses_jacobian, earlier.randomness
        history.blocks = earlier.q.density.blocks
        history.add(earlier.evaluations)
        least = 4 * (history.factorisation.simulator.n_inputs + 3)  # for a start or two
        is_unfinished = not search.was_tempered and (search.is_cut_short or search.is_contested)
        if len(earlier.evaluations.real) < len(earlier.evaluations) and history.remaining:
            yield from self._cheap.evaluate(earlier.evaluations.positions, "explore")
            q = yield from self._learn_discrepancy(earlier.thawed())
        elif is_unfinished and history.remaining >= least:
            routes = Routes(history, None, earlier.evaluations.runs, self._rng)
            found, search = yield from routes.by_search(is_unfinished=True)
            modes += found
        q = q or (yield from self._learn(modes))
        if search.was_tempered:  # Learning has finished whatever tempering had not.
            search = search._replace(is_cut_short=search.is_cut_short and not self.rounds)
        self._finish(q, search)
        self.result = self.result.after(earlier)

    def _finish(self, q: Approximation, search: Search) -> None:
        history = self.history
        if search.was_tempered:
            search = search._replace(is_contested=max(m.r_hat for m in q.modes) > _WORST_R_HAT)
        self.result = Exploration(
            q=q,
            evaluations=history.evaluations,
            rounds=self.rounds,
            search=search,
            n_calls=history.n_calls,
            seconds=perf_counter() - self._began,
            uses_jacobian=history.uses_jacobian,
            gradient_fault=history.gradient_fault,
            randomness=history.randomness,
            n_coarse_calls=self._cheap.n_calls,
        )
