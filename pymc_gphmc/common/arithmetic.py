"""Floating-point and thread settings for the sampler's own arithmetic, never for a simulator's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController


@contextmanager
def sampler_arithmetic() -> Iterator[None]:
    """Silence NumPy's floating-point warnings, and keep BLAS and OpenMP to one thread.

    An overflow only leads to a rejection, and so needs no warning. The matrices are too small to
    gain from threads, and chains would compete for them. The number of threads also changes
    rounding, which would make the draws depend on `cores`.
    """
    with _thread_pools().limit(limits=1), np.errstate(all="ignore"):
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
