"""Freeze a surrogate, fit its walkers' moves closely, and check that they give draws from it."""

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
    tempered_modes,
)
from pymc_gphmc.mcmc.convergence import MAX_SWEEPS, converge, converge_annealed
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior

_MOST_STEPS = 1200  # of leapfrog: a ladder is quicker than walkers that need more
_N_TOPS = 3


@sampler_arithmetic()
def finalised(
    q: SurrogatePosterior, rng: np.random.Generator, *, is_trusted: bool = True
) -> SurrogatePosterior:
    """Only a thin mode is heated far, as it was while calls could still test what that finds."""
    modes, starts = [], []
    for index, mode in enumerate(q.modes):
        target = q.within(index)
        draws = annealed_draws(mode, q.path(index), rng, goes_far=is_trusted and is_thin(mode))
        modes.append(mode.restarted(draws, target, rng).finalised(target, rng))
        starts.append(draws.position)
    density = replace(q.density, emulator=q.density.emulator.without_variance())
    return check_convergence(
        SurrogatePosterior(density, modes, q.shares).with_shares(4000, rng), starts, rng
    )


def check_convergence(
    q: SurrogatePosterior, starts: Sequence[Array], rng: np.random.Generator
) -> SurrogatePosterior:
    """With the `convergence` of walkers from each mode's `starts`, or else of a ladder."""
    may_heat = q.modes[0].can_resample
    n_steps = max(mode.dynamics.n_steps for mode in q.modes)
    max_sweeps = min(MAX_SWEEPS, _MOST_STEPS // n_steps) if may_heat else MAX_SWEEPS
    convergence = converge(q.kernel, _mixed(starts, q.shares, rng), rng, max_sweeps)
    needs_ladder = not convergence.has_passed or any(map(has_short_trajectories, q.modes))
    laddered = may_heat and needs_ladder and _laddered(q, rng)
    return laddered or replace(q, convergence=convergence)


def _laddered(q: SurrogatePosterior, rng: np.random.Generator) -> SurrogatePosterior | None:
    """None if walkers do not converge at any top that is tried either."""
    paths = [*map(q.path, range(len(q.modes)))]
    modes, beta = q.modes, 1.0
    for _ in range(_N_TOPS):
        modes, beta = tempered_modes(modes, paths, rng, beta=beta)
        modes = [mode.finalised(path(beta), rng) for mode, path in zip(modes, paths, strict=True)]
        # The emulator is rough this far from its runs, and walkers with long steps would stick.
        careful = [replace(mode, dynamics=mode.dynamics.halved().halved()) for mode in modes]
        starts = _mixed([mode.sample(N_PARTICLES, rng) for mode in modes], q.shares, rng)
        top = converge(q.kernel_at(beta, careful), starts, rng)
        if top.has_passed:
            break
    else:
        return None
    rungs, _ = choose_rungs(q.density.tempered, beta, modes[0], top.walkers, rng)
    hot = q.kernel_at(beta, careful, top.n_sweeps)
    ladder = Ladder(beta, careful, top.walkers, rungs)
    ladder, convergence = converge_annealed(ladder, hot, q.density.tempered, rng)
    return replace(q, ladder=ladder, convergence=convergence)


def _mixed(by_mode: Sequence[Array], shares: Array, rng: np.random.Generator) -> Array:
    """Each row of positions from one of the modes, which is drawn by their `shares`."""
    labels = rng.choice(len(by_mode), N_PARTICLES, p=shares)
    return np.array(by_mode)[labels, np.arange(N_PARTICLES)]
