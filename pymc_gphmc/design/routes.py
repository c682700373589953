"""The ways to a posterior. Each gives walkers in every mode that it finds, and its own record."""

import math
from collections.abc import Sequence

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.exploration import Search
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.initial_design import initialise
from pymc_gphmc.design.laplace import Laplace, measure_if_typical, measure_width
from pymc_gphmc.design.multistart import N_SCREENED, Multistart
from pymc_gphmc.design.offline import covers_prior, guessed_optima, located
from pymc_gphmc.design.starts import N_DRAWS, first_finite, prior_scales
from pymc_gphmc.design.structure import FEW_INPUTS, find_blocks
from pymc_gphmc.design.tempering import Annealing, batch_for_tempering, temper
from pymc_gphmc.design.verification import check_repeatable, try_gradient
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.posterior.approximation import separate
from pymc_gphmc.posterior.exact import Evaluation
from pymc_gphmc.simulator.runs import GIVEN, Run

_ABOVE_NOISE = 8.0  # nats

Found = tuple[list[Population], Search]


class Routes:
    """For `n_starts` starts, or as many as it takes, and with the `known` runs paid for."""

    def __init__(
        self, history: History, n_starts: int | None, known: Sequence[Run], rng: np.random.Generator
    ) -> None:
        self.history, self.n_starts, self.known, self.rng = history, n_starts, known, rng
        self.factorisation = factorisation = history.factorisation
        n = max(N_DRAWS, 3 * (n_starts or 0), factorisation.simulator.n_inputs + 64)
        self.draws = factorisation.prior_draws(n, rng)
        self.basis = prior_scales(factorisation, self.draws)

    def best(self) -> Asking[Found]:
        """Finite differences are too dear in hundreds of inputs, and are lost in noise."""
        history, simulator = self.history, self.factorisation.simulator
        needs_probing = simulator.n_inputs > FEW_INPUTS or simulator.is_stochastic
        if needs_probing or self.n_starts == 1:
            chosen = [self.factorisation.initial]
            start = yield from first_finite(history, chosen, list(self.draws), self.rng)
        if needs_probing:
            history.blocks = yield from find_blocks(history, start, self.draws, self.rng)
        is_wide = history.blocks or min(simulator.n_inputs, len(self.basis)) > MAX_DENSE
        if self.n_starts == 1 and (laplace := (yield from self._width_at(start))):
            return (yield from self._initialised([laplace])), Search(1, False, False)
        if simulator.is_stochastic or is_wide:
            return (yield from self.by_tempering(start))
        return (yield from self.by_search())

    def by_search(self, *, is_unfinished: bool = False) -> Asking[Found]:
        """Start from the optima of earlier runs, the initial point, and draws from the prior."""
        history, n_starts, centre = self.history, self.n_starts, np.median(self.draws, axis=0)
        optima = {run.inputs.tobytes(): run for run in self.known if run.phase == "check"}
        former = list(located(self.factorisation, [*optima.values()], centre).positions)
        given = located(
            self.factorisation, [run for run in self.known if run.phase == GIVEN], centre
        )
        # A full search need not be made again, and a start of the user's only adds to it.
        is_repeat = sum(run.phase == "search" for run in self.known) >= N_SCREENED
        n_former = len(former) * (is_repeat and not is_unfinished)
        n_screened = 0 if n_former or n_starts == 1 else min(N_SCREENED, history.max_calls / 8)
        if given and not former:
            former = guessed_optima(self.factorisation, given, self.draws, self.rng)
            n_former = len(former) + 1
        own = [] if n_starts == 1 else self.factorisation.other_starts()
        search = Multistart(
            history, self.basis, self.rng, n_starts and n_starts + len(own), n_former
        )
        screened = given if covers_prior(self.factorisation, given, self.draws) else int(n_screened)
        yield from search.run([*former, self.factorisation.initial, *own], self.draws, screened)
        found = [basin.laplace for basin in search.basins.heavy]
        return (yield from self._initialised(found)), search.result

    def by_tempering(self, start: Evaluation) -> Asking[Found]:
        history, rng = self.history, self.rng
        yield from check_repeatable(history, start)
        if not history.blocks:
            yield from try_gradient(history, start, self.basis, rng)
        size = history.width * math.ceil(batch_for_tempering(history) / history.width)
        n_first = max(2 * size, N_SCREENED * self.factorisation.simulator.is_stochastic)
        positions = self.draws[: int(min(n_first, history.remaining / 4))]
        first = yield from history.evaluate(positions, "explore")
        self._adopt(np.median(self.draws, axis=0))
        annealing = Annealing.from_prior(history, self.draws, rng, first.extended([start]))
        annealing = yield from temper(annealing, size, 0.7 * history.remaining, rng)
        return separate(annealing.walkers, rng), Search(0, bool(annealing.beta < 1), False)

    def _width_at(self, start: Evaluation) -> Asking[Laplace | None]:
        """A log-likelihood's optimum is dear, and is not needed if `start` is in the posterior.

        Under noise that cannot be tested, and the user's word is taken for it.
        """
        history, guess = self.history, Laplace(start, self.basis)
        if self.factorisation.simulator.is_stochastic:
            return (yield from measure_width(history, guess, history.remaining / 3, _ABOVE_NOISE))
        is_bare = history.n_outputs == 1 and not self.factorisation.offers_jacobian(1)
        if is_bare and self.factorisation.layout.continuous.all() and not self.known:
            return (yield from measure_if_typical(history, guess))
        return None

    def _initialised(self, optima: Sequence[Laplace]) -> Asking[list[Population]]:
        n_known = self._adopt(optima[0].optimum.position)
        return (yield from initialise(self.history, optima, n_known, self.rng))

    def _adopt(self, guess: Array) -> int:
        """Add the known runs, and say how many of them lie near the best density."""
        history, seen = self.history, {each.inputs.tobytes() for each in self.history.evaluations}
        new = located(
            self.factorisation, [r for r in self.known if r.inputs.tobytes() not in seen], guess
        )
        history.add(new)
        return int(np.sum(new.logp > history.best - len(guess) - 20))
