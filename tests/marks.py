"""Marks that many tests share. They are apart from `support`, as the benchmarks have no pytest."""

import os

import pytest

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def slow(*values):
    """Values of a test's one parameter that only the slow tier tries."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
