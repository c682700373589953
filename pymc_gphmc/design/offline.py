"""What runs made elsewhere say of a posterior, for no calls."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.stats import iqr

from pymc_gphmc._types import Array
from pymc_gphmc.design.history import History
from pymc_gphmc.design.learning import refit
from pymc_gphmc.design.multistart import N_SCREENED
from pymc_gphmc.design.rounds import POOR_ERROR
from pymc_gphmc.design.tempering import Annealing
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.inverse import locate
from pymc_gphmc.posterior.approximation import Approximation, Regions, separate
from pymc_gphmc.posterior.exact import Evaluations, assumed
from pymc_gphmc.simulator.runs import Run


def located(factorisation: Factorisation, runs: Sequence[Run], guess: Array) -> Evaluations:
    """Those of `runs` that the model can reach, at positions near `guess`."""
    return Evaluations(assumed(factorisation, *each) for each in locate(factorisation, runs, guess))


def annealed(history: History, draws: Array, rng: np.random.Generator) -> Annealing:
    """Walkers taken from the prior's `draws` as near to the posterior as the runs are sure of."""
    return Annealing.from_prior(history, draws, rng, history.evaluations).cooled(rng)


def completed(annealing: Annealing, rng: np.random.Generator, *, is_final: bool) -> Approximation:
    """The surrogate posterior, however unsure the rest of the way to it is.

    If the fit `is_final`, no call will test a mode that it may have invented, so those that it is
    unsure of give way to any others.
    """
    annealing = annealing.cooled_to(1, rng)
    assert annealing.density is not None
    modes, last = separate(annealing.walkers, rng), annealing.density.emulator
    if is_final:
        sigmas = [np.median(annealing.density.sigma(mode.distinct(32, rng))) for mode in modes]
        modes = [
            mode for mode, sigma in zip(modes, sigmas, strict=True) if sigma < POOR_ERROR
        ] or modes
    if len(modes) > 1 and not _has_runs_in_each(modes, annealing.history):
        density = annealing.refitted(rng).density
        assert density is not None
        return Approximation.settled(density, modes, rng, is_trusted=False)
    for error in 1.0, 0.2:
        q = refit(annealing.history, modes, last.untuned(), error, rng, is_tested=False)
        modes, last = list(q.modes), q.density.emulator
    return q


def _has_runs_in_each(modes: Sequence[Population], history: History) -> bool:
    """Enough for a linear fit. A mode with fewer is better served by one expert for them all."""
    evaluations, floors = history.evaluations, np.array([mode.draws.logp.min() for mode in modes])
    regions = Regions.around(modes)(evaluations.positions)
    counts = np.bincount(regions[evaluations.logp > floors[regions]], minlength=len(modes))
    return bool(counts.min() > history.factorisation.simulator.n_inputs + 2)


def guessed_optima(
    factorisation: Factorisation, given: Evaluations, draws: Array, rng: np.random.Generator
) -> list[Array]:
    """The top of each mode of a fit to the `given` runs or, failing a fit, the best of them."""
    history = History(factorisation, 0, 1)
    history.add(given)
    if np.sum(given.logp > -np.inf) > factorisation.simulator.n_inputs + 2:
        with suppress(np.linalg.LinAlgError):
            modes = separate(annealed(history, draws, rng).cooled_to(1, rng).walkers, rng)
            return [mode.draws.position[mode.draws.logp.argmax()] for mode in modes]
    return [given.positions[given.logp.argmax()]]


def covers_prior(factorisation: Factorisation, given: Evaluations, draws: Array) -> bool:
    """Whether the runs are so many, and so spread out, that they can stand for prior draws."""
    if len(given) < N_SCREENED:
        return False
    inputs = factorisation.before(draws)[0]
    return bool(np.all(iqr(given.runs.inputs, axis=0) >= 0.7 * iqr(inputs, axis=0)))
