"""The text form of PEST's matrix files, as used for a covariance."""

from pathlib import Path

import numpy as np
import pandas as pd

from pymc_gphmc.pest.text import read_lines

_DIAGONAL = -1  # the code of a file that holds the diagonal alone


def read_matrix(path: Path) -> pd.DataFrame:
    """Return a square matrix, with its rows and columns labelled by their names."""
    first, *lines = read_lines(path)
    header = first.text.split()
    if len(header) != 3 or header[0] != header[1] or header[2] not in ("-1", "1", "2"):
        raise first.error(
            "a covariance must be a square matrix in PEST's text form, which begins with the "
            "numbers of rows and columns and a code. Uncertainty files (.unc) and binary files "
            "(.jcb) are not supported: convert them, as with pyemu's Cov.to_ascii."
        )
    n = int(first.value(header[0], "the number of rows"))
    is_diagonal = int(header[2]) == _DIAGONAL
    values: list[float] = []
    names: list[list[str]] = []
    for line in lines:
        if line.text.lstrip().startswith("*"):
            names.append([])
        elif names:
            names[-1] += filter(None, [line.text.strip().lower()])
        else:
            values += [line.value(word, "an element") for word in line.text.split()]
    if len(values) != (n if is_diagonal else n**2):
        raise first.error(f"the file has {len(values)} elements, which do not make {n} rows.")
    if not names or any(len(each) != n or len(set(each)) != n for each in names):
        raise first.error(f"the elements must be followed by {n} distinct names for the rows.")
    matrix = np.diag(values) if is_diagonal else np.reshape(values, (n, n))
    return pd.DataFrame(matrix, names[0], names[-1])
