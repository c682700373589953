"""Hashes of arrays and of functions, by which stored work is matched with the present work."""

import hashlib
from contextlib import suppress
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np
from scipy import sparse


def digest(*arrays: Any) -> str:
    """Return a hash of the shapes and contents of some arrays."""
    hasher = hashlib.sha256()
    for each in arrays:
        array = np.asarray(sparse.find(each) if sparse.issparse(each) else each)
        hasher.update(repr(array.shape).encode() + array.tobytes())
    return hasher.hexdigest()


def code_key(function: Any) -> str:
    """Return a hash of a function's own code, whatever its file and line, or its own `code_key`."""
    return getattr(function, "code_key", None) or _of_code(getattr(function, "__code__", None))


def function_key(function: Any) -> str:
    """Return a hash of a function's code, and of the values and helpers that its pickle holds."""
    if not hasattr(type(function), "code_key"):
        with suppress(Exception):
            return digest(code_key(function), cloudpickle.dumps(function))
    return code_key(function)


def _of_code(code: Any) -> str:
    if not isinstance(code, CodeType):
        return repr(code)
    return digest(code.co_code, *code.co_names, *map(_of_code, code.co_consts))
