import gc
import logging
import os
from copy import copy
from types import SimpleNamespace

import pytest

# Before NumPy loads, and for every child process: the test workers already fill the cores.
for library in "OPENBLAS", "MKL", "OMP", "NUMBA":
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")

# PyMC sets this itself, unless it is imported after pytest has added its handlers.
logging.getLogger("pymc").setLevel(logging.INFO)

# The fixtures import what they need, as xdist's controller needs no PyMC.


def pytest_addoption(parser):
    parser.addoption(
        "--compile-all",
        action="store_true",
        help="compile every model with PyTensor's default backend, which takes far longer",
    )


@pytest.fixture
def counter(tmp_path):
    from tests.support import Counter

    return Counter(tmp_path / "counter")


@pytest.fixture(scope="session")
def users_backend():
    """PyTensor's settings and environment variable, as they are before `interpreted`."""
    import pytensor

    flags = {"mode": pytensor.config.mode, "cxx": pytensor.config.cxx}
    return flags, os.environ.get("PYTENSOR_FLAGS", "")


@pytest.fixture(scope="session", autouse=True)
def interpreted(request, users_backend):
    """Graphs are not compiled, unless a test or `--compile-all` asks for that."""
    from tests.interpreter import FOR_CHILDREN, interpreting

    if request.config.getoption("--compile-all"):
        yield
        return
    with interpreting(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTENSOR_FLAGS", ",".join(filter(None, [users_backend[1], FOR_CHILDREN])))
        yield


@pytest.fixture(scope="session")
def users_synchronous():
    """How long SQLite waits for the disk, as that is before `no_needless_waits`."""
    from pymc_gphmc.runs.store import database

    return database.SYNCHRONOUS


@pytest.fixture(scope="session", autouse=True)
def no_needless_waits(users_synchronous):
    import arviz

    from pymc_gphmc.runs.store import database

    gc.freeze()  # The collector would search PyMC's modules again and again.
    if hasattr(arviz, "Numba"):  # ArviZ 0 compiles its statistics, for seconds.
        arviz.Numba.disable_numba()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "SYNCHRONOUS", "OFF")  # Tests kill processes, but cut no power.
        yield


@pytest.fixture
def compiled(users_backend, monkeypatch):
    """Compile this test's graphs as a user's are."""
    import pytensor

    flags, variable = users_backend
    monkeypatch.setenv("PYTENSOR_FLAGS", variable)
    with pytensor.config.change_flags(**flags):
        yield


@pytest.fixture(scope="session")
def learnt_linear(tmp_path_factory):
    from pymc_gphmc import explore
    from tests.linear import predict, traced_model
    from tests.support import SEED, Counter

    folder = tmp_path_factory.mktemp("linear")
    counter = Counter(folder / "counter")
    model = traced_model(counter.counting(predict))
    surrogate = explore(model, rng=SEED, progressbar=False)
    surrogate.save(folder / "surrogate")
    return model, surrogate, counter, folder / "surrogate"


@pytest.fixture
def linear(learnt_linear):
    """A surrogate of `traced_model`, which is learnt once, its file, and a counter of new calls."""
    model, surrogate, counter, path = learnt_linear
    counter.reset()
    return SimpleNamespace(model=model, surrogate=copy(surrogate), counter=counter, path=path)


@pytest.fixture(scope="session")
def bent(tmp_path_factory):
    from tests.bent import fit_bent

    return fit_bent(tmp_path_factory.mktemp("bent"))


@pytest.fixture
def figures():
    """Draw off screen, and close what was drawn."""
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    yield
    plt.close("all")
