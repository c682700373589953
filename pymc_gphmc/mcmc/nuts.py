"""The multinomial No-U-Turn sampler (Betancourt 2018, appendix A), for many walkers at once.

All trajectories double in step, and a walker leaves the batch when its own has ended. So a
transition costs as many calls of the density as its longest trajectory has steps.
"""

from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.hamiltonian import DIVERGENCE, Dynamics, Phase, energy, launch, leapfrog
from pymc_gphmc.mcmc.target import Density, State, Target, acceptance_probability

MAX_DEPTH = 8


class Trajectory(NamedTuple):
    """What happened to each walker. `kinetic` is the energy of the momentum that it ends with."""

    kinetic: Array
    step_size: Array
    n_steps: Array
    diverging: Array


class _Subtree(NamedTuple):
    """One doubling: its far end, its momenta (n, B, k) from near to far, and a draw from it."""

    end: Phase
    momenta: Array
    draw: Phase
    log_weight: Array
    has_ended: Array  # by diverging, or at a wall beyond which the density is zero
    diverging: Array


def nuts_step(
    position: Array, target: Target, dynamics: Dynamics, rng: np.random.Generator
) -> tuple[Array, Array, Trajectory]:
    """New positions and their log density. Reversible with respect to `target`.

    The trajectory follows `target.density`, and one Metropolis test then allows for `reshape`.
    """
    start, step_size = launch(State(position, *target.density(position)), dynamics, rng)
    end, n_steps, diverging = _sample_trajectory(
        start, target.density, dynamics.factor, step_size, rng
    )
    before, after = (target.amended(each.position, each.logp) for each in (start, end))
    rate = acceptance_probability((after - end.logp) - (before - start.logp))
    accepted = rng.random(len(rate)) < rate
    end = _where(accepted, end, start)
    trajectory = Trajectory(
        energy(end._replace(logp=np.zeros(1))), step_size[:, 0], n_steps, diverging
    )
    return end.position, np.where(accepted, after, before), trajectory


def _sample_trajectory(
    start: Phase, density: Density, factor: Array, step_size: Array, rng: np.random.Generator
) -> tuple[Phase, Array, Array]:
    """Double at random ends until a U-turn, and draw a state, favouring each newer half."""
    draw, rows = Phase(*map(np.copy, start)), np.arange(len(start.logp))
    n_steps, diverging = np.zeros(len(rows), int), np.zeros(len(rows), bool)
    first, last, momenta, level = start, start, start.momentum[None], energy(start)
    log_weight = np.zeros(len(rows))
    while rows.size and len(momenta) < 2**MAX_DEPTH:
        # The trajectory is turned round at random, and always grows beyond its last state.
        is_turned = rng.random(len(rows)) < 0.5
        first, last = _where(is_turned, last, first), _where(is_turned, first, last)
        momenta = np.where(is_turned[:, None], momenta[::-1], momenta)
        step_size = np.where(is_turned[:, None], -step_size, step_size)
        new = _grow(last, len(momenta), density, factor, step_size, level[rows], rng)
        n_steps[rows] += len(momenta)
        diverging[rows] = new.diverging
        is_valid = ~new.has_ended & ~_turns_anywhere(new.momenta)
        is_taken = is_valid & (np.log(rng.random(len(rows))) < new.log_weight - log_weight)
        for field, values in zip(draw, new.draw, strict=True):
            field[rows[is_taken]] = values[is_taken]
        momenta = np.concatenate([momenta, new.momenta])
        going = is_valid & ~_turns(momenta)
        first, last = _rows(first, going), _rows(new.end, going)
        rows, momenta, step_size = rows[going], momenta[:, going], step_size[going]
        log_weight = np.logaddexp(log_weight, new.log_weight)[going]
    return draw, n_steps, diverging


def _grow(
    start: Phase,
    n: int,
    density: Density,
    factor: Array,
    step_size: Array,
    level: Array,
    rng: np.random.Generator,
) -> _Subtree:
    """Take `n` steps, and draw one of them with weight exp(`level` - energy)."""
    leaves = [start]
    for _ in range(n):
        leaves.append(leapfrog(leaves[-1], density, factor, step_size))
    stacked = Phase(*map(np.array, zip(*leaves[1:], strict=True)))
    log_weights = level - energy(stacked)
    choice = np.argmax(log_weights + rng.gumbel(size=log_weights.shape), axis=0)
    draw = _rows(stacked, (choice, np.arange(len(choice))))
    is_sound = np.abs(log_weights) < DIVERGENCE
    has_ended = ~is_sound.all(axis=0)
    is_at_wall = stacked.logp[is_sound.argmin(axis=0), np.arange(len(choice))] == -np.inf
    log_weight = np.logaddexp.reduce(log_weights)
    diverging = has_ended & ~is_at_wall
    return _Subtree(leaves[-1], stacked.momentum, draw, log_weight, has_ended, diverging)


def _turns_anywhere(momenta: Array) -> Array:
    """Whether any balanced subtree of the momenta (n, B, k) makes a U-turn."""
    turns = np.zeros(momenta.shape[1], bool)
    for level in range(1, len(momenta).bit_length()):
        subtrees = momenta.reshape(-1, 2**level, *momenta.shape[1:]).swapaxes(0, 1)
        turns |= _turns(subtrees).any(axis=0)
    return turns


def _turns(momenta: Array) -> Array:
    """Whether the momenta (n, ..., k) make a U-turn: all of them, or a half and one more.

    The two shorter spans catch an orbit that has gone nearly full circle.
    """
    half = len(momenta) // 2
    spans = (momenta, momenta[: half + 1], momenta[half - 1 :]) if half > 1 else (momenta,)
    ends = [np.einsum("e...k,...k->e...", span[[0, -1]], span.sum(axis=0)) for span in spans]
    return np.asarray((np.concatenate(ends) <= 0).any(axis=0))


def _rows(phase: Phase, index: Array | tuple[Array, Array]) -> Phase:
    return Phase(*(field[index] for field in phase))


def _where(mask: Array, chosen: Phase, other: Phase) -> Phase:
    return Phase(*(np.where(mask, a.T, b.T).T for a, b in zip(chosen, other, strict=True)))
