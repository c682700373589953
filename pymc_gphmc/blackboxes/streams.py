"""Give each invocation of a stochastic blackbox its own stream of random numbers.

A product of unbiased estimates is unbiased only if they are independent.
"""

import hashlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm

from pymc_gphmc.common.types import Array

_TOKENS: WeakKeyDictionary[Any, dict[str, list[str]]] = WeakKeyDictionary()
"""For each model, the blackboxes of each name in the order of their first use."""


def stream_number(name: str, token: str) -> int:
    """Return how many other blackboxes of this `name` the current model used before this one.

    `token` identifies the blackbox. The number is the same whenever the model is built again.
    Blackboxes that are used outside any model are counted together.
    """
    context = pm.Model.get_context(error_if_none=False, allow_block_model_access=True)
    tokens = _TOKENS.setdefault(getattr(context, "root", pm.Model), {}).setdefault(name, [])
    if token not in tokens:
        tokens.append(token)
    return tokens.index(token)


def generator(name: str, args: Sequence[Array], numbers: Sequence[int] = ()) -> np.random.Generator:
    """Return a generator seeded by `name`, `args` and `numbers` that tell equal invocations apart.

    The arguments derive from the sampler's seeds, and recur only if a walker has not moved.
    Sampling can therefore be reproduced and resumed wherever its calls are made, and every step
    method that asks about the current point gets the estimate that the chain holds.
    """
    parts = [name.encode(), *(arg.tobytes() for arg in args)]
    if any(numbers):
        parts.append(repr(list(numbers)).encode())
    return np.random.default_rng(int.from_bytes(hashlib.blake2b(b"".join(parts)).digest()))
