"""Find the variables and inputs whose values are categories, and so have no order."""

import numpy as np
import pymc as pm

from pymc_gphmc.common.types import Array


def categorical_variables(model: pm.Model) -> list[str]:
    """Return the names of the free variables whose distribution is `Categorical`."""
    return [rv.name for rv in model.free_RVs if isinstance(rv.owner.op, pm.Categorical)]


def nominal_inputs(inputs: Array, categories: Array) -> Array:
    """Return a mask (d,) of the columns of `inputs` (n, d) that copy a categorical variable.

    `categories` (n, c) holds the categorical variables at the same n draws, and a copy may differ
    by a constant. Comparing values finds a category however the model has cast or stacked it. A
    number that the model looks up by category still counts as a number.
    """
    is_nominal = np.zeros(inputs.shape[1], bool)
    for labels in categories.T:
        is_nominal |= np.ptp(inputs - labels[:, None], axis=0) == 0
    return is_nominal & (np.ptp(inputs, axis=0) > 0)
