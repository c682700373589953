import pytensor
import pytest

from tests.support import Counter


def pytest_addoption(parser):
    parser.addoption(
        "--compile-all",
        action="store_true",
        help="compile every model with PyTensor's default backend, which takes far longer",
    )


@pytest.fixture
def counter(tmp_path):
    return Counter(tmp_path / "counter")


@pytest.fixture(scope="module")
def interpreted(request):
    """Run a module's graphs on NumPy: compiling one takes longer than a small test does."""
    flags = {} if request.config.getoption("--compile-all") else {"mode": "FAST_COMPILE", "cxx": ""}
    with pytensor.config.change_flags(**flags):
        yield
