"""Rasmussen's trajectory: it glides on the surrogate, and the true density judges its end.

Where the true density has a gradient, the surrogate's error kicks it at each call. That is split
HMC (Neal 2011, section 5.5.1): the surrogate takes the stiff part of the force, so the steps
between calls can be long.
"""

from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.hamiltonian import Phase, rotation
from pymc_gphmc.mcmc.target import Density


class Glide(NamedTuple):
    """An integrator whose drift is `n_inner` steps on `surrogate`."""

    surrogate: Density
    n_inner: int

    def __call__(self, start: Phase, true: Density, factor: Array, step_size: Array) -> Phase:
        """Advance by one call of `true`. Where its force is NaN, there is no kick."""

        def guide(position: Array) -> tuple[Array, Array]:
            logq, force = self.surrogate(position)
            return logq, np.nan_to_num(force)  # Any force that depends on position alone will do.

        def kicked(phase: Phase, force: Array) -> Array:
            return phase.momentum + step_size / 2 * (np.nan_to_num(force - phase.force) @ factor)

        phase = Phase(start.position, start.momentum, *guide(start.position))
        phase = phase._replace(momentum=kicked(phase, start.force))
        for _ in range(self.n_inner):
            phase = rotation(phase, guide, factor, step_size / self.n_inner)
        logp, force = true(phase.position)
        return Phase(phase.position, kicked(phase, force), logp, force)
