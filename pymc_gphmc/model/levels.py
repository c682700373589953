"""The simulator's inputs whose values are labels, and so have no order."""

import numpy as np
import pymc as pm

from pymc_gphmc.common.types import Array


def categorical_variables(model: pm.Model) -> list[str]:
    """The names of the free variables whose distribution is `Categorical`."""
    return [rv.name for rv in model.free_RVs if isinstance(rv.owner.op, pm.Categorical)]


def nominal_inputs(inputs: Array, categories: Array) -> Array:
    """A mask (d,) of the columns of `inputs` (n, d) that repeat one of `categories` (n, c).

    The rows are joint draws. So a label is found however the model has cast or stacked it, and a
    number that the model has looked up by it is left a number.
    """
    is_nominal = np.zeros(inputs.shape[1], bool)
    for labels in categories.T:
        is_nominal |= np.ptp(inputs - labels[:, None], axis=0) == 0
    return is_nominal & (np.ptp(inputs, axis=0) > 0)
