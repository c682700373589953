"""Draws and the normalising constant of a density that is tabulated on a grid."""

import numpy as np
from scipy.special import logsumexp

from tests.benchmarks.problems.base import N_REFERENCE, Reference

_NEGLIGIBLE = 1e-5


def integrate(axes, log_density, rng):
    """The midpoint rule on evenly spaced `axes`. A draw is uniform within a cell of the grid."""
    widths = np.array([axis[1] - axis[0] for axis in axes])
    total = logsumexp(log_density)
    mass = np.exp(log_density - total)
    if (on_edge := 1 - mass[(slice(1, -1),) * mass.ndim].sum()) > _NEGLIGIBLE:
        raise ValueError(f"The grid is too narrow: {on_edge:.1g} of the mass lies on its edge.")
    cells = np.unravel_index(rng.choice(mass.size, N_REFERENCE, p=mass.ravel()), mass.shape)
    centres = np.column_stack([axis[cell] for axis, cell in zip(axes, cells, strict=True)])
    draws = centres + widths * rng.uniform(-0.5, 0.5, centres.shape)
    return Reference(draws, total + np.log(widths).sum())
