import pytensor
import pytest


@pytest.fixture(scope="module")
def uncompiled():
    """Skip compilation, which would take longer than the runs of a test that is not about it."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield
