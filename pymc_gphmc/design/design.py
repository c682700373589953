"""A whole exploration as `ask` and `tell`: search, initialise, learn."""

import math
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.exploration import Exploration, Search
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.laplace import Laplace, measure_width
from pymc_gphmc.design.learning import initialise, learn
from pymc_gphmc.design.multistart import N_SCREENED, Multistart
from pymc_gphmc.design.rounds import POOR_ERROR, Round
from pymc_gphmc.design.starts import N_DRAWS, first_finite, prior_scales
from pymc_gphmc.design.structure import FEW_INPUTS, find_blocks
from pymc_gphmc.design.tempering import Annealing, batch_for_tempering, temper
from pymc_gphmc.design.verification import check_drift, check_repeatable, try_gradient
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.model.inverse import locate
from pymc_gphmc.model.starts import initial_point, prior_draws, simulated_variables
from pymc_gphmc.posterior.approximation import Approximation, separate
from pymc_gphmc.posterior.exact import Batch, Evaluation, Evaluations, assumed
from pymc_gphmc.simulator.runs import Run

_ABOVE_NOISE = 8.0  # nats
_WORST_R_HAT = 2.0  # among walkers, each with only a few draws

Found = tuple[list[Population], Search]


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
        history, factorisation, rng = self.history, self.history.factorisation, self._rng
        history.n_calls += bool(simulated_variables(factorisation.model))  # for the initial point
        draws = self._prior_draws(n_starts)
        simulator = factorisation.simulator
        if simulator.n_inputs > FEW_INPUTS or simulator.is_stochastic:
            start = yield from first_finite(history, [factorisation.initial], list(draws), rng)
            history.blocks = yield from find_blocks(history, start, draws, rng)
        is_wide = history.blocks or min(simulator.n_inputs, len(draws.T)) > MAX_DENSE
        if simulator.is_stochastic and n_starts == 1:
            modes, search = yield from self._around(start, draws, known)
        elif simulator.is_stochastic or is_wide:
            modes, search = yield from self._by_tempering(start, draws, known)
        else:
            modes, search = yield from self._by_search(n_starts, draws, known)
        q = yield from self._learn(modes)
        yield from check_drift(history)
        if not search.n_starts:
            search = search._replace(is_contested=max(m.r_hat for m in q.modes) > _WORST_R_HAT)
        self._finish(q, search)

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

    def _prior_draws(self, n_starts: int | None) -> Array:
        factorisation = self.history.factorisation
        n = max(N_DRAWS, 3 * (n_starts or 0), factorisation.simulator.n_inputs + 64)
        return prior_draws(
            factorisation.model, factorisation.layout, factorisation.initial, n, self._rng
        )

    def _by_search(self, n_starts: int | None, draws: Array, known: Sequence[Run]) -> Asking[Found]:
        search = yield from self._search(n_starts, draws, known)
        optima = [basin.laplace for basin in search.basins.heavy]
        n_known = self._adopt(known, optima[0].optimum.position)
        return (yield from initialise(self.history, optima, n_known, self._rng)), search.result

    def _by_tempering(self, start: Evaluation, draws: Array, known: Sequence[Run]) -> Asking[Found]:
        """Finite differences are too dear in hundreds of inputs, and are lost in noise."""
        history, rng = self.history, self._rng
        yield from check_repeatable(history, start)
        if not history.blocks:
            yield from try_gradient(history, start, prior_scales(history.factorisation, draws), rng)
        size = history.width * math.ceil(batch_for_tempering(history) / history.width)
        n_screened = N_SCREENED * history.factorisation.simulator.is_stochastic
        first = yield from history.evaluate(
            draws[: int(min(max(2 * size, n_screened), history.remaining / 4))], "explore"
        )
        self._adopt(known, np.median(draws, axis=0))
        annealing = Annealing.from_prior(history, draws, rng, first.extended([start]))
        annealing = yield from temper(annealing, size, 0.7 * history.remaining, rng)
        return separate(annealing.walkers, rng), Search(0, bool(annealing.beta < 1), False)

    def _around(self, start: Evaluation, draws: Array, known: Sequence[Run]) -> Asking[Found]:
        """Take the user's word that `start` is in the posterior, and only measure its width."""
        history, guess = (
            self.history,
            Laplace(start, prior_scales(self.history.factorisation, draws)),
        )
        laplace = yield from measure_width(history, guess, history.remaining / 3, fall=_ABOVE_NOISE)
        n_known = self._adopt(known, start.position)
        return (yield from initialise(history, [laplace], n_known, self._rng)), Search(
            1, False, False
        )

    def _adopt(self, known: Sequence[Run], guess: Array) -> int:
        """Add the runs that are paid for already, and say how many of them the model can reach."""
        history, factorisation = self.history, self.history.factorisation
        located = locate(factorisation, known, guess)
        seen = {each.inputs.tobytes() for each in history.evaluations}
        history.add(
            assumed(factorisation, x, r) for x, r in located if r.inputs.tobytes() not in seen
        )
        return len(located)

    def _search(
        self,
        n_starts: int | None,
        draws: Array,
        known: Sequence[Run],
        *,
        is_unfinished: bool = False,
    ) -> Asking[Multistart]:
        """Start from the optima of earlier runs, the initial point, and draws from the prior."""
        factorisation, rng = self.history.factorisation, self._rng
        initial, basis = factorisation.initial, prior_scales(factorisation, draws)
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
        history.blocks = getattr(earlier.q.density.emulator, "blocks", ())
        history.add(earlier.evaluations)
        least = 4 * (history.factorisation.simulator.n_inputs + 3)  # for a start or two
        is_unfinished = result.n_starts and (result.is_cut_short or result.is_contested)
        if is_unfinished and history.remaining >= least:
            search = yield from self._search(
                None, self._prior_draws(None), earlier.evaluations.runs, is_unfinished=True
            )
            optima = [basin.laplace for basin in search.basins.heavy]
            modes += yield from initialise(history, optima, 0, self._rng)
            result = search.result
        q = yield from self._learn(modes)
        if not result.n_starts:  # Learning has finished whatever tempering had not.
            result = result._replace(is_cut_short=result.is_cut_short and not self.rounds)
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
