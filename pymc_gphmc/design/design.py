"""A whole exploration as `ask` and `tell`: search, initialise, learn."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.exploration import Exploration, Search
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.learning import initialise, learn
from pymc_gphmc.design.multistart import N_SCREENED, Multistart
from pymc_gphmc.design.rounds import Round
from pymc_gphmc.design.starts import N_DRAWS, prior_scales
from pymc_gphmc.design.verification import check_drift
from pymc_gphmc.model.inverse import locate
from pymc_gphmc.model.starts import initial_point, prior_draws, simulated_variables
from pymc_gphmc.posterior.approximation import Approximation
from pymc_gphmc.posterior.exact import Batch, Evaluations, assumed
from pymc_gphmc.simulator.runs import Run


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
        history.n_calls += bool(simulated_variables(factorisation.model))  # for the initial point
        search = yield from self._search(n_starts, known)
        optima = [basin.laplace for basin in search.basins.heavy]
        located = locate(factorisation, known, optima[0].optimum.position)
        seen = {each.inputs.tobytes() for each in history.evaluations}
        history.add(
            assumed(factorisation, x, r) for x, r in located if r.inputs.tobytes() not in seen
        )
        modes = yield from initialise(history, optima, len(located), self._rng)
        q = yield from learn(history, modes, self.rounds, self._rng)
        yield from check_drift(history)
        self._finish(q, search.result)

    def _search(
        self, n_starts: int | None, known: Sequence[Run], *, is_unfinished: bool = False
    ) -> Asking[Multistart]:
        """Start from the optima of earlier runs, the initial point, and draws from the prior."""
        factorisation, rng = self.history.factorisation, self._rng
        model, layout, initial = factorisation.model, factorisation.layout, factorisation.initial
        draws = prior_draws(model, layout, initial, max(N_DRAWS, 3 * (n_starts or 0)), rng)
        basis = prior_scales(factorisation, draws)
        optima = {run.inputs.tobytes(): run for run in known if run.phase == "check"}
        former = [x for x, _ in locate(factorisation, [*optima.values()], np.median(draws, axis=0))]
        # A full search need not be made again, and a start of the user's only adds to it.
        is_repeat = not is_unfinished and sum(run.phase == "search" for run in known) >= N_SCREENED
        own, n_former = [] if n_starts == 1 else self._default_start(), is_repeat * len(former)
        n_screened = 0 if n_former or n_starts == 1 else min(N_SCREENED, self.history.max_calls / 8)
        search = Multistart(self.history, basis, rng, n_starts and n_starts + len(own), n_former)
        yield from search.run([*former, initial, *own], draws, int(n_screened))
        return search

    def _default_start(self) -> list[Array]:
        """PyMC's own initial point, if `initvals` has displaced it and it costs no call."""
        model, layout = self.history.factorisation.model, self.history.factorisation.layout
        own = [] if simulated_variables(model) else [layout.flatten(initial_point(model, None))]
        return [x for x in own if not np.array_equal(x, self.history.factorisation.initial)]

    def _refine(self, earlier: Exploration) -> Asking[None]:
        history, modes, result = self.history, [*earlier.q.modes], earlier.search
        history.uses_jacobian, history.randomness = earlier.uses_jacobian, earlier.randomness
        history.add(earlier.evaluations)
        least = 4 * (history.factorisation.simulator.n_inputs + 3)  # for a start or two
        if (result.is_cut_short or result.is_contested) and history.remaining >= least:
            search = yield from self._search(None, earlier.evaluations.runs, is_unfinished=True)
            optima = [basin.laplace for basin in search.basins.heavy]
            modes += yield from initialise(history, optima, 0, self._rng)
            result = search.result
        q = yield from learn(history, modes, self.rounds, self._rng)
        self._finish(q, result)
        rounds = [replace(each, n_calls=earlier.n_calls + each.n_calls) for each in self.rounds]
        self.result = replace(
            self.result,
            rounds=[*earlier.rounds, *rounds],
            n_calls=earlier.n_calls + self.result.n_calls,
            seconds=earlier.seconds + self.result.seconds,
        )

    def _finish(self, q: Approximation, search: Search) -> None:
        history = self.history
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
        )
