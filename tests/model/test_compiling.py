"""Compiled functions round alike whether their code is fresh or cached."""

import numpy as np
import pytensor.tensor as pt
import pytest

from pymc_gphmc.common.compat import PYTENSOR_3, compile_function


@pytest.mark.skipif(not PYTENSOR_3, reason="PyTensor 2 compiles to C by default")
def test_numba_may_not_reorder_arithmetic():
    x, values = pt.dvector(), np.resize([1e16, 1, -1e16, 1], 1024)
    [total] = compile_function([x], [x.sum()], mode="NUMBA")(values)
    assert total == values.cumsum()[-1]
