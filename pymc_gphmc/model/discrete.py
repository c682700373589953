"""The integer variables that a simulator reads, which must move together with the others.

Walkers give each a uniform offset within its unit cell, so that one continuous proposal covers
them all. The model rounds the offset away.
"""

import numpy as np
from pytensor.graph.traversal import ancestors

from pymc_gphmc._types import Array
from pymc_gphmc.model.factorisation import Factorisation


def discrete_inputs(factorisation: Factorisation) -> list[str]:
    """The names of their value variables."""
    behind, values = set(ancestors(factorisation.partition.inputs)), factorisation.graph.values
    return [v.name for v in values if v in behind and not v.dtype.startswith("float")]


def joint_mask(factorisation: Factorisation) -> Array:
    """The coordinates that are proposed together: the continuous ones, and those."""
    layout = factorisation.layout
    return layout.continuous | layout.mask(discrete_inputs(factorisation))


def rounded(positions: Array, continuous: Array) -> Array:
    return np.where(continuous, positions, np.rint(positions))
