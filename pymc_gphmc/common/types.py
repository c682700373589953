"""The types that every part of the package shares."""

from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
FilePath = str | PathLike[str]
Seed = int | np.random.SeedSequence | np.random.Generator | None
