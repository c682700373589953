import logging
import os

import pytest

# Before NumPy loads, and for every child process: the test workers already fill the cores.
for library in "OPENBLAS", "MKL", "OMP", "NUMBA":
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")

# PyMC sets this itself, unless it is imported after pytest has added its handlers.
logging.getLogger("pymc").setLevel(logging.INFO)


def pytest_addoption(parser):
    parser.addoption(
        "--compile-all",
        action="store_true",
        help="compile every model with PyTensor's default backend, which takes far longer",
    )


@pytest.fixture
def counter(tmp_path):
    from tests.support import Counter  # Imported late, as xdist's controller needs no PyMC.

    return Counter(tmp_path / "counter")


@pytest.fixture(scope="module")
def interpreted(request):
    """Run a module's graphs on NumPy: compiling one takes longer than a small test does."""
    import pytensor
    from pytensor.compile.mode import Mode
    from pytensor.link.vm import VMLinker
    from pytensor.scalar.math import Softplus

    if request.config.getoption("--compile-all"):
        yield
        return
    # FAST_COMPILE would leave Python loops over a batch's rows. Fused loops would be Python too.
    linker = VMLinker(allow_gc=False, use_cloop=False, c_thunks=False)
    mode = Mode(linker, "fast_run").excluding("fusion", "inplace", "cxx_only", "BlasOpt")
    for_children = [os.environ.get("PYTENSOR_FLAGS"), "mode=FAST_COMPILE,cxx="]
    with pytensor.config.change_flags(mode=mode, cxx=""), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTENSOR_FLAGS", ",".join(filter(None, for_children)))
        # Every bounded variable has a softplus, which PyTensor would loop over in Python.
        for op in Softplus, pytensor.tensor.softplus:
            patch.setattr(op, "nfunc_spec", ("scipy.special.softplus", 1, 1), raising=False)
        yield
