import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def _headless_and_interpreted(interpreted):
    plt.switch_backend("agg")
    yield
    plt.close("all")
