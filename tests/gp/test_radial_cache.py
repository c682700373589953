"""The compiled loops work where Numba cannot write its cache, as in a read-only container."""

import runpy

import numpy as np
import pytest
from numba.core.caching import CacheImpl

from pymc_gphmc.gp import radial


def test_no_cache_is_needed(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    decay = runpy.run_path(radial.__file__)["decay"]
    assert decay.stats.cache_path is None
    assert decay(2.0) == pytest.approx(np.exp(-2))
