"""Run PyTensor's graphs on NumPy, as compiling one takes longer than a small test does."""

from contextlib import contextmanager
from functools import reduce

import numpy as np
import pytensor
import pytest
from pytensor.compile.mode import Mode
from pytensor.link.vm import VMLinker
from pytensor.scalar import Add, Mul
from pytensor.scalar.math import Softplus
from pytensor.tensor.elemwise import Elemwise

FOR_CHILDREN = "mode=FAST_COMPILE,cxx="
"""The nearest that `PYTENSOR_FLAGS` can come to it."""


@contextmanager
def interpreting():
    # FAST_COMPILE would leave Python loops over a batch's rows. Fused loops would be Python too.
    linker = VMLinker(allow_gc=False, use_cloop=False, c_thunks=False)
    mode = Mode(linker, "fast_run").excluding("fusion", "inplace", "cxx_only", "BlasOpt")
    flags = pytensor.config.change_flags(mode=mode, cxx="", traceback__limit=0)
    with flags, pytest.MonkeyPatch.context() as patch:
        # PyTensor would loop in Python over a softplus, and over a product of three factors.
        for op in Softplus, pytensor.tensor.softplus:
            patch.setattr(op, "nfunc_spec", ("scipy.special.softplus", 1, 1), raising=False)
        patch.setattr(Elemwise, "perform", _by_pairs(Elemwise.perform))
        yield


def _by_pairs(perform):
    ufuncs = {Add: np.add, Mul: np.multiply}

    def perform_by_pairs(op, node, inputs, outputs):
        if len(inputs) > 2 and (ufunc := ufuncs.get(type(op.scalar_op))):
            with np.errstate(all="ignore"):
                outputs[0][0] = np.asarray(reduce(ufunc, inputs), node.outputs[0].dtype)
        else:
            perform(op, node, inputs, outputs)

    return perform_by_pairs
