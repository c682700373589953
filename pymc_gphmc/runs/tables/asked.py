"""Write the table of runs that a user is asked to make, and match the user's reply to it."""

from functools import partial
from itertools import compress

import numpy as np
import pandas as pd

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.digits import rounding
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.tables.table import NUMBER, RunTable

_MAX_FALSE_MATCH = 0.01  # the chance of taking a run of the user's own for one that was asked for


def asked_frame(
    numbers: Array, inputs: Array, names: Names, *, labels: bool = False
) -> pd.DataFrame:
    """Return the table of runs to make, with their run `numbers` and their `inputs`.

    The column names hold positions or, if `labels` is true, the model's coords.
    """
    frame = pd.DataFrame(inputs, columns=(names if labels else names.by_position).input_labels)
    frame.insert(0, names.unused_name(NUMBER), numbers)
    return frame


def match_asked_inputs(table: RunTable, asked: Array) -> Array:
    """Return each row's inputs, restored to full precision if the row is a run that was `asked`."""
    if table.numbers is None:
        assert table.inputs is not None
        rows = map(
            partial(_match_row, asked),
            table.inputs,
            1.01 * rounding(table.inputs),
            table.places,
        )
        return np.reshape(list(rows), table.inputs.shape)
    is_own = np.isnan(table.numbers) & (table.inputs is not None)
    is_whole = table.numbers == np.abs(table.numbers.round())
    is_unknown = ~is_own & ~(is_whole & (table.numbers < len(asked)))
    for number, place in compress(zip(table.numbers, table.places, strict=True), is_unknown):
        raise ValueError(f"In {place}, column {NUMBER!r}: run {number:g} was never asked for.")
    numbered = asked[table.numbers[~is_own].astype(int)]
    if table.inputs is None:
        return numbered
    inputs = table.inputs.copy()
    inputs[~is_own] = numbered
    is_same = is_within(inputs, table.inputs, 1.01 * rounding(table.inputs))
    for place in compress(table.places, ~is_same):
        raise ValueError(f"In {place}: this row has other inputs than its run.")
    return inputs


def _match_row(asked: Array, inputs: Array, margin: Array, place: str) -> Array:
    """Return the `asked` row that `inputs` were rounded from, or else `inputs` themselves."""
    # A few columns rule out most runs, so that only a few are compared in full.
    some = slice(None, None, 1 + len(inputs) // 3)
    near = asked[is_within(asked[:, some], inputs[some], margin[some])]
    fits = near[is_within(near, inputs, margin)]
    if not len(fits) or (fits == inputs).all(axis=1).any():
        return inputs
    coincidences = len(asked) * np.prod(2 * margin / np.maximum(np.abs(inputs), 2 * margin))
    if len(fits) > 1 or coincidences > _MAX_FALSE_MATCH:
        raise ValueError(
            f"In {place}: this row has too few digits to tell which run it is. Add the column "
            f"{NUMBER!r}, and leave it empty for a run of your own choosing."
        )
    return fits[0]


def is_within(asked: Array, written: Array, margin: Array) -> Array:
    """Return whether each row of `asked` inputs equals the `written` ones, to within `margin`."""
    return np.all(np.abs(asked - written) <= margin + 1e-12 * np.abs(written), axis=-1)
