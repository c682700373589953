"""Give a stochastic function a new generator for every new point."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.simulator.routine import name_of


class Seeded:
    """Calls `function` with the keyword `rng`, seeded by every digit of the arguments.

    Those come from the run's seeds, and no two proposals share them. So estimates are independent,
    yet a run repeats and resumes wherever its calls are made, and every step method that asks
    about the current point gets the estimate that the chain holds.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.__name__ = function, name_of(function)
        with suppress(ValueError):  # Native functions need not have a signature.
            if not _takes_rng(inspect.signature(function)):
                raise TypeError(
                    f"With stochastic=True, {self.__name__} must take a keyword argument rng, and "
                    "draw all its random numbers from that generator."
                )
            self.__signature__ = inspect.signature(partial(function, rng=None))

    def __call__(self, *args: Array) -> Any:
        digest = hashlib.blake2b(b"".join([self.__name__.encode(), *(a.tobytes() for a in args)]))
        return self.function(*args, rng=np.random.default_rng(int.from_bytes(digest.digest())))


def _takes_rng(signature: inspect.Signature) -> bool:
    with suppress(TypeError):
        return bool(signature.bind_partial(rng=None))
    return False
