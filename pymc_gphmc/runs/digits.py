"""Estimate how much precision numbers lost when they were written into a table."""

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.run import Runs


@np.errstate(all="ignore")
def rounding(table: Array, fewest: int = 1) -> Array:
    """Return the largest rounding error of each number in a `table` of shape (n, k).

    The error is half a unit in the last place, as far as the digits in the number's column show. A
    column may have fixed decimal places or fixed significant digits, of which at least `fewest` are
    assumed. Each number gets the coarser of the two.
    """
    table = np.where(np.isfinite(table), table, 0.0)
    orders = np.floor(np.log10(np.where(table == 0, 1, np.abs(table))))
    digits = np.full(table.shape, 15.0)
    for n in range(13, 0, -1):
        scaled = table / 10 ** (orders + 1 - n)
        digits[np.abs(scaled - np.rint(scaled)) <= 2e-15 * np.abs(scaled)] = n
    significant = 10 ** (orders + 1 - np.maximum(digits.max(axis=0, initial=0), fewest))
    decimal = np.where(table == 0, np.inf, 10 ** (orders + 1 - digits)).min(axis=0, initial=np.inf)
    decimal = np.minimum(decimal, 10 ** (orders.max(axis=0, initial=-np.inf) + 1 - fewest))
    is_single = (table == table.astype(np.float32)).all(axis=0)
    return np.maximum(
        np.maximum(significant * (table != 0), decimal) / 2, 1e-7 * is_single * np.abs(table)
    )


@np.errstate(all="ignore")
def rounding_tolerance(runs: Runs) -> Array:
    """Return how far rounding may have moved each output of the last of these successful runs.

    The bound adds the rounding of the outputs to the effect of rounding the inputs, which is judged
    from the steepest slope towards a nearby run.
    """
    inputs = runs.inputs
    outputs = np.nan_to_num(runs.outputs, posinf=0, neginf=0)
    scale = inputs.std(axis=0) + 1e-300
    gaps = np.linalg.norm((inputs - inputs[-1]) / scale, axis=1)
    near = [row for row in np.argsort(gaps) if gaps[row] > 0][: 2 * inputs.shape[1] + 2]
    steepest = np.max(np.abs(outputs[near] - outputs[-1]) / gaps[near, None], axis=0, initial=0)
    shift = np.linalg.norm(rounding(inputs, fewest=3)[-1] / scale)
    return 1.01 * rounding(outputs)[-1] + steepest * (4 * shift + 1e-5)
