"""Fix a surrogate, tune its walkers' moves closely, and check that they give draws from it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.annealing import (
    N_PARTICLES,
    Ladder,
    annealed_draws,
    choose_rungs,
    has_short_trajectories,
    is_thin,
    needs_annealing,
    tempered_modes,
)
from pymc_gphmc.mcmc.convergence import MAX_SWEEPS, converge, converge_annealed
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior

_MOST_STEPS = 3000  # leapfrog steps in one move; a ladder is quicker than walkers that need more
_EXTRA_SWEEPS = 6  # the most sweeps that walkers in a box make beyond those that pass the check
_N_BOOSTS = 4  # times that the mixture of a mode in a box is extended to where its walkers stick
_N_LADDER_STARTS = 3  # ever lower powers beta that are tried as the start of a ladder


@sampler_arithmetic()
def finalised(
    q: SurrogatePosterior, rng: np.random.Generator, *, is_trusted: bool = True
) -> SurrogatePosterior:
    """Return q with tuned moves, a tested convergence, and no variance in its emulator.

    Only a mode that `needs_annealing`, in a fit that `is_trusted`, is tempered far. Such a mode was
    also tempered during learning, when calls could still test what that found.
    """
    modes = []
    starts = []
    for index, mode in enumerate(q.modes):
        target = q.within(index)
        until_easy = is_trusted and needs_annealing(mode)
        draws = annealed_draws(mode, q.path(index), rng, until_easy=until_easy)
        walkers = draws.position
        tuned = mode.restarted(draws, target, rng).finalised(target, rng)
        tuned = tuned.stabilised(walkers, target, rng)
        for _ in range(_N_BOOSTS if tuned.dynamics.box else 0):
            tuned, walkers = tuned.boosted(walkers, target, rng)
        modes.append(tuned)
        starts.append(walkers)
    density = replace(q.density, emulator=q.density.emulator.without_variance())
    return check_convergence(
        SurrogatePosterior(density, modes, q.shares).with_shares(4000, rng), starts, rng
    )


@sampler_arithmetic()
def briefly_checked(q: SurrogatePosterior, rng: np.random.Generator) -> SurrogatePosterior:
    """Return q with no variance, and with the `convergence` of its walkers after two sweeps."""
    q = replace(q, density=replace(q.density, emulator=q.density.emulator.without_variance()))
    return replace(q, convergence=converge(q.kernel, q.pooled_draws(N_PARTICLES, rng), rng, 2))


def check_convergence(
    q: SurrogatePosterior, starts: Sequence[Array], rng: np.random.Generator
) -> SurrogatePosterior:
    """Return q with the `convergence` of walkers from each mode's `starts`, or else of a ladder."""
    may_temper = q.modes[0].can_resample
    n_steps = max(mode.dynamics.n_steps for mode in q.modes)
    max_sweeps = min(MAX_SWEEPS, _MOST_STEPS // n_steps) if may_temper else MAX_SWEEPS
    convergence = converge(q.kernel, _pooled_positions(starts, q.shares, rng), rng, max_sweeps)
    if convergence.has_passed and any(mode.dynamics.box for mode in q.modes):
        lag = convergence.n_sweeps
        # Walkers leave a small side sheet more slowly than the check's pass mark can show.
        convergence = convergence._replace(n_sweeps=lag + min(lag, _EXTRA_SWEEPS))
    is_slow = any(map(has_short_trajectories, q.modes))
    # Annealing loses the thin parts of a flat sheet, so a ladder is no remedy there.
    is_bent = any(is_thin(mode) or not mode.dynamics.box for mode in q.modes)
    needs_ladder = is_slow or (is_bent and not convergence.has_passed)
    with_ladder = may_temper and needs_ladder and _with_ladder(q, rng)
    return with_ladder or replace(q, convergence=convergence)


def _with_ladder(q: SurrogatePosterior, rng: np.random.Generator) -> SurrogatePosterior | None:
    """Return q with a temperature ladder, or None if walkers converge at no beta that is tried."""
    paths = [*map(q.path, range(len(q.modes)))]
    modes = q.modes
    beta = 1.0
    for _ in range(_N_LADDER_STARTS):
        modes, beta = tempered_modes(modes, paths, rng, beta=beta)
        modes = [mode.finalised(path(beta), rng) for mode, path in zip(modes, paths, strict=True)]
        # The emulator is rough this far from its runs, and walkers with long steps would stick.
        short_stepped = [replace(mode, dynamics=mode.dynamics.halved().halved()) for mode in modes]
        starts = _pooled_positions([mode.sample(N_PARTICLES, rng) for mode in modes], q.shares, rng)
        at_start = converge(q.kernel_at(beta, short_stepped), starts, rng)
        if at_start.has_passed:
            break
    else:
        return None
    rungs, _ = choose_rungs(q.density.tempered, beta, modes[0], at_start.walkers, rng)
    tempered_kernel = q.kernel_at(beta, short_stepped, at_start.n_sweeps)
    ladder = Ladder(beta, short_stepped, at_start.walkers, rungs)
    ladder, convergence = converge_annealed(ladder, tempered_kernel, q.density.tempered, rng)
    return replace(q, ladder=ladder, convergence=convergence)


def _pooled_positions(by_mode: Sequence[Array], shares: Array, rng: np.random.Generator) -> Array:
    """Return positions whose rows each come from one mode, chosen at random by the `shares`."""
    labels = rng.choice(len(by_mode), N_PARTICLES, p=shares)
    return np.array(by_mode)[labels, np.arange(N_PARTICLES)]
