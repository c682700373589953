"""The conditions under which the sampler's own arithmetic runs. A simulator never runs in them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController


@contextmanager
def sampler_arithmetic() -> Iterator[None]:
    """Silence overflow, which is a rejection here, and keep BLAS and OpenMP to one thread.

    The matrices are too small to gain from threads, chains would fight over them, and the number
    of threads changes rounding, so that draws would depend on `cores`.
    """
    with _thread_pools().limit(limits=1), np.errstate(all="ignore"):
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
