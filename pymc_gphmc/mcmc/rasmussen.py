"""Rasmussen's move: a trajectory on the surrogate, whose end is tested on the true density.

A real run shows by how much the emulator is off at its point, and that error changes slowly (Cui,
Fox and O'Sullivan 2011). It gives a *correction*: the force that the surrogate lacks there. The
move kicks the momentum by the correction at the start, follows the surrogate, and kicks by the
correction at the end. Each kick depends on position alone, so the whole is reversible and preserves
volume, and needs only the one run at the end.

The move has two halves, `depart` and `final_kinetic`, since that run may take days to come back.
From x to y, its log acceptance ratio is log p(y) - log p(x) + offset - the final kinetic energy.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.hamiltonian import Dynamics, energy, launch, rotation
from pymc_gphmc.mcmc.kernel import Moves
from pymc_gphmc.mcmc.target import Target

_FINER = 1.5  # Steps that are this much finer than the walkers' cost no calls, and lose less.
# The ratio of the longest trajectory to the shortest. Long ones mix the bulk, and short ones free a
# chain from a place where the surrogate is too low.
_JITTER = 8.0
_HOPELESS = 20.0  # the energy error on the surrogate at which a trajectory is not worth a run


class Offers(NamedTuple):
    """Proposals at `position` (B, D), with all that their Metropolis tests need but the runs.

    Attributes
    ----------
    offset : ndarray of shape (B,)
        The part of the log acceptance ratio that is known already. It is -inf for a proposal that
        is rejected without a run.
    momentum : ndarray of shape (B, k)
        The whitened momentum before the last kick.
    kick : ndarray of shape (B,)
        The length of that kick.
    """

    position: Array
    offset: Array
    momentum: Array
    kick: Array
    step_size: Array
    n_steps: Array

    def rows(self, index: Any) -> "Offers":
        return Offers(*(field[index] for field in self))

    def ended(self, logp: Array, kinetic: Array) -> Moves:
        """Return the moves that end at these offers, with this `logp` and `kinetic` energy."""
        diverging = np.zeros(len(logp), bool)
        return Moves(self.position, logp, kinetic, self.step_size, self.n_steps, diverging)


@np.errstate(all="ignore")
def depart(
    position: Array,
    correction: Array,
    target: Target,
    dynamics: Dynamics,
    length: float,
    rng: np.random.Generator,
) -> Offers:
    """Return the ends of trajectories on `target` of up to this `length`, in standard deviations.

    `dynamics` are those of walkers on the target. If the target is the normal with their metric,
    the proposal is Crank-Nicolson's for that normal with its mean shifted by the correction.
    """
    box = dynamics.box
    start = target.at(position)
    entered, inside, factor = dynamics.enter(start, target)
    phase, duration = launch(entered, dynamics._replace(step_size=length, jitter=_JITTER), rng)
    n_steps = math.ceil(_FINER * duration.max() / dynamics.step_size)
    step_size = duration / n_steps
    # Past one step of the walkers, the stiffest direction swings back and a kick would do harm.
    kick = np.tan(duration / 2) * (duration < min(dynamics.step_size, np.pi / 2))
    kinetic = np.vecdot(phase.momentum, phase.momentum) / 2
    phase = phase._replace(momentum=phase.momentum + kick * _white(position, correction, dynamics))
    before = energy(phase)
    is_alive = np.ones(len(position), bool)
    for _ in range(n_steps):
        phase = rotation(phase, inside.density, factor, step_size, box)
        is_alive &= phase.logp > -np.inf
    reached = inside.state(phase.position, phase.logp, phase.force)
    is_alive &= np.abs(energy(phase._replace(logp=reached.logp)) - before) < _HOPELESS
    end = box.leave(reached) if box else reached
    log_volumes = (reached.logp - end.logp) - (entered.logp - start.logp)
    return Offers(
        np.where(is_alive[:, None], end.position, position),
        np.where(is_alive, kinetic + log_volumes, -np.inf),
        np.where(is_alive[:, None], phase.momentum, 0),
        kick[:, 0],
        step_size[:, 0],
        np.full(len(position), n_steps),
    )


def final_kinetic(offers: Offers, correction: Array, dynamics: Dynamics) -> Array:
    """Return the kinetic energy (B,) after the kick by the `correction` at the offers' ends."""
    reverse = offers.kick[:, None] * _white(offers.position, correction, dynamics)
    momentum = offers.momentum + reverse
    return np.vecdot(momentum, momentum) / 2


def _white(position: Array, correction: Array, dynamics: Dynamics) -> Array:
    """Return the `correction` (B, D) as a force on the whitened momenta (B, k)."""
    if box := dynamics.box:
        return np.nan_to_num(box.on_points(position, correction) @ box.factor, posinf=0, neginf=0)
    return correction @ dynamics.factor
