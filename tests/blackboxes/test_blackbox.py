import copy
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import NullTypeGradError

from pymc_gphmc.blackboxes import memo
from pymc_gphmc.blackboxes.blackbox import blackbox
from pymc_gphmc.common.errors import ResultError, WorkerError
from pymc_gphmc.common.messages import GPHMCWarning
from pymc_gphmc.execution.call import CallFailed
from pymc_gphmc.execution.invocations import calls_made_elsewhere, simulating
from tests.marks import posix

pytestmark = pytest.mark.filterwarnings("error:Numba will use object mode")
QUIET = {"progressbar": False, "random_seed": 1, "compute_convergence_checks": False}


@pytest.fixture
def counted(tmp_path):
    """Wrap a function so that its calls, from any process, are listed by `counted.calls()`."""
    log = tmp_path / "calls"
    log.touch()

    def wrap(function):
        def logged(*args):
            with log.open("a") as file:
                print(os.getpid(), file=file)
            return function(*args)

        return logged

    wrap.calls = lambda: [int(pid) for pid in log.read_text().split()]
    return wrap


def run(box, *args, dtype="float64"):
    """Evaluate a blackbox as a compiled graph would."""
    return box(*args).owner.op.compute(list(map(np.asarray, args)), dtype)[0]


def remember(box, args, result):
    box(*args).owner.op.remember(list(map(np.asarray, args)), [np.asarray(result)])


run_in_simulator = simulating()(run)


def evaluate(variable, values=None):
    return variable.eval(values, mode="FAST_COMPILE")


class TestArgumentsAndResults:
    def test_decorators_and_names(self):
        @blackbox
        def total(x):
            return x.sum()

        @blackbox(shape=2)
        def double(x):
            return 2 * x

        assert evaluate(total(double([1, 2]))) == 6
        assert double([1, 2]).type.shape == (2,)
        assert (total.name, blackbox(partial(max, 1)).name) == ("total", "max")

    def test_arguments_arrive_as_private_arrays(self):
        seen = []

        def vandal(*args):
            seen.extend((arg.dtype.name, arg.tolist()) for arg in args)
            for arg in args:
                arg[...] = 0
            return 0.0

        x = pt.scalar(dtype="float32")
        with pm.Model():
            data = pm.Data("data", [1.5, 2.5])
        evaluate(blackbox(vandal)(data, 100, 0.1, [x, 2.0], pd.Series([3.0])), {x: np.float32(1)})
        assert seen == [
            ("float64", [1.5, 2.5]),
            ("int64", 100),
            ("float64", 0.1),
            ("float64", [1, 2]),
            ("float64", [3]),
        ]
        assert data.get_value().tolist() == [1.5, 2.5]

    @pytest.mark.parametrize(
        ("value", "expected"),
        [
            ([1, 2], [1, 2]),
            (np.float32([1, 2]), [1, 2]),
            (pd.Series([1.0, 2.0], index=["a", "b"]), [1, 2]),
            (np.ma.array([1, 2], mask=[0, 1]), [1, np.nan]),
            (-np.inf, [-np.inf, -np.inf]),
        ],
    )
    def test_accepted_results(self, value, expected):
        result = evaluate(blackbox(lambda x: value, 2)(0.0))
        np.testing.assert_array_equal(result, np.array(expected, dtype=float), strict=True)

    @pytest.mark.parametrize(
        ("value", "message"),
        [
            (np.ones(3), r"shape \(3,\), but shape \(2,\)"),
            (1.0, r"shape \(\), but shape \(2,\)"),
            (None, "NoneType"),
            ([1j, 2], "real numbers"),
            ([[1], [1, 2]], "real numbers"),
        ],
    )
    def test_a_wrong_result_is_named(self, value, message):
        with pytest.raises(ResultError, match=message):
            evaluate(blackbox(lambda x: value, 2)(0.0))

    @pytest.mark.parametrize(
        ("mistake", "message"),
        [
            (lambda: blackbox((3,)), "shape="),
            (lambda: blackbox(np.sum, (0,)), "positive integer"),
            (lambda: blackbox(np.sum, timeout=1e300), "at most"),
            (lambda: blackbox(np.sum, timeout=0), "positive number"),
            (lambda: blackbox(np.sum, gradient=True), "must be a function"),
            (lambda: blackbox(lambda x: x)(1, 2), "got 2 arguments"),
            (lambda: blackbox(lambda x: x)("mesh.vtk"), "functools.partial"),
        ],
    )
    def test_mistakes_are_refused_before_any_call(self, mistake, message):
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()

    def test_float32_models(self):
        with pytensor.config.change_flags(floatX="float32"):
            x = pt.scalar()
            y = blackbox(lambda x: x**2, gradient=lambda x: 2 * x)(x)
            results = pytensor.function([x], [y, pt.grad(y, x)], mode="FAST_COMPILE")(3)
        assert [(result.dtype, result) for result in results] == [("float32", 9), ("float32", 6)]

    def test_numba_calls_the_very_function_it_was_given(self):
        x, lock, calls = pt.scalar(), threading.Lock(), []

        def scaled(factor):
            return blackbox(lambda x: calls.append(lock) or factor * x)(x)

        results = [pytensor.function([x], scaled(factor), mode="NUMBA")(1.0) for factor in (2, 3)]
        assert (results, len(calls)) == ([2, 3], 2)


class TestGradient:
    def test_it_meets_finite_differences(self):
        op = blackbox(
            lambda a, v: np.outer([a, a**2, 1], np.sin(v)),
            (3, 2),
            gradient=lambda a, v: (
                np.outer([1, 2 * a, 0], np.sin(v)),
                np.multiply.outer([a, a**2, 1], np.diag(np.cos(v))),
            ),
        )
        point, rng = [np.array(0.7), np.array([0.2, 1.1])], np.random.default_rng(0)
        pytensor.gradient.verify_grad(op, point, rng=rng)

    @pytest.mark.parametrize("wrap", [np.asarray, list, lambda array: (array,)])
    @pytest.mark.parametrize("size", [1, 2])
    def test_one_argument_needs_no_tuple(self, wrap, size):
        x = pt.vector()
        y = blackbox(lambda x: x @ x, gradient=lambda x: wrap(2 * x))(x)
        assert evaluate(pt.grad(y, x), {x: np.ones(size)}).tolist() == [2] * size

    def test_one_call_gives_the_whole_jacobian(self, counted):
        x = pt.scalar()
        op = blackbox(lambda x, t: x * t, 3, gradient=counted(lambda x, t: (t, None)))
        y = op(x, [1, 2, 3])
        rows = pt.stack([pt.grad(y[i], x) for i in range(3)])
        assert pytensor.function([x], rows, mode="NUMBA")(1.0).tolist() == [1, 2, 3]
        assert len(counted.calls()) == 1

    def test_a_missing_broken_or_misshapen_gradient_leaves_the_value_usable(self):
        x = pt.scalar()
        for gradient, error in [
            (None, NullTypeGradError),
            (lambda x: 1 / 0, ZeroDivisionError),
            (lambda x: np.ones(2), ResultError),
        ]:
            y = blackbox(lambda x: x, gradient=gradient)(x)
            with pytest.raises(error):
                evaluate(pt.grad(y, x), {x: 1.0})
            assert evaluate(y, {x: 1.0}) == 1


class TestFailures:
    def test_nan_stands_in_only_for_a_function_that_has_worked_lately(self):
        op = blackbox(lambda x: 1 / int(x))
        with pytest.raises(ZeroDivisionError):
            run(op, 0.0)
        assert run(op, 1.0) == 1
        with pytest.raises(CallFailed, match=r"^ZeroDivisionError"):
            run_in_simulator(op, 0.0)
        with pytest.warns(GPHMCWarning, match="ZeroDivisionError"):
            assert np.isnan(run(op, 0.0))
        with pytest.raises(ZeroDivisionError):
            [run(op, x) for x in np.linspace(0, 0.9, 100)]

    @posix
    def test_a_hang_or_a_crash_costs_one_call(self):
        def solver(x):
            if x == 1:
                ctypes.PyDLL(None).sleep(600)  # Holds the GIL.
            if x == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return 1 / int(x - 3) + ("pymc" in sys.modules)

        op = blackbox(solver, timeout=0.5)
        for x, cause in enumerate(["timeout after 0.5 s", "process died", "ZeroDivisionError"], 1):
            with pytest.raises(CallFailed, match=f"^{cause}"):
                run_in_simulator(op, x)
            assert run_in_simulator(op, 4) == 1

    @posix
    def test_neither_starting_up_nor_dying_while_idle_fails_a_call(self):
        class Slow:
            def __reduce__(self):
                return time.sleep, (1,)

        op = blackbox(partial(lambda _, x: os.getpid(), Slow()), timeout=0.5)
        first = int(run(op, 0))
        os.kill(first, signal.SIGKILL)
        assert run_in_simulator(op, 0) != first

    @posix
    def test_a_timeout_also_ends_the_programs_that_the_function_started(self, tmp_path):
        os.mkfifo(pipe := tmp_path / "pipe")
        with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
            op = blackbox(lambda x: os.system(f"(echo begun; sleep 600) > '{pipe}'"), timeout=1)
            with pytest.raises(CallFailed, match="timeout"):
                run(op, 0)
            os.set_blocking(reader.fileno(), True)
            assert reader.read() == "begun\n"  # Returns only once every writer is gone.

    @posix
    @pytest.mark.parametrize(
        ("end", "cause"),
        [(partial(os._exit, 1), "process died"), (partial(time.sleep, 60), "timeout")],
    )
    def test_a_program_in_the_background_ends_with_the_call(self, tmp_path, end, cause):
        def solver(x):
            os.system(f"exec > '{pipe}'; echo begun; sleep 60 &")
            end()

        os.mkfifo(pipe := tmp_path / "pipe")
        with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
            began = time.monotonic()
            with pytest.raises(CallFailed, match=cause):
                run(blackbox(solver, timeout=1 if cause == "timeout" else 30), 0)
            os.set_blocking(reader.fileno(), True)
            assert reader.read() == "begun\n"
        assert time.monotonic() - began < 50

    def test_a_huge_message_is_cut(self):
        with pytest.raises(CallFailed, match=r"^KeyError.*characters cut") as caught:
            run_in_simulator(blackbox(lambda x: {}["log " * 10**6]), 0)
        assert len(str(caught.value)) < 11_000

    def test_a_function_that_cannot_be_pickled_gets_advice(self):
        lock = threading.Lock()
        op = blackbox(lambda x: lock)
        assert copy.deepcopy(op) == op
        for _ in range(2):
            with pytest.raises(TypeError, match="cores=1"):
                cloudpickle.dumps(op)

    def test_a_function_that_cannot_reach_its_process_is_not_a_failure(self):
        lock = threading.Lock()
        with pytest.raises(WorkerError, match="cannot be sent"):
            run(blackbox(lambda x: lock, timeout=1), 0)


class TestMemo:
    def test_a_simulator_always_calls_and_writes_through(self, counted):
        op = blackbox(counted(np.negative))
        assert [call(op, 1.0) for call in (run_in_simulator, run_in_simulator, run)] == [-1] * 3
        assert len(counted.calls()) == 2
        assert op != blackbox(np.negative)

    def test_only_real_calls_outside_a_simulator_count_as_made_elsewhere(self):
        op, before = blackbox(np.negative), calls_made_elsewhere()
        run_in_simulator(op, 1.0)
        for x in 1.0, 2.0, 2.0, 3.0:
            run(op, x)
        assert calls_made_elsewhere() - before == 2

    def test_it_is_shared_by_copies_and_returns_copies(self):
        op = blackbox(lambda x, n: 1 / 0, 2)
        remember(pickle.loads(cloudpickle.dumps(op)), [[1.0, np.inf], 3], [5, 6])
        run(op, [1.0, np.inf], 3)[:] = 0
        assert run(op, [1.0, np.inf], 3).tolist() == [5, 6]

    @pytest.mark.parametrize(("dtype", "step"), [("float64", 1e-11), ("float32", 2e-5)])
    def test_it_forgives_rounding_but_not_a_small_step(self, dtype, step):
        rng, op = np.random.default_rng(0), blackbox(lambda x, data: -1.0)
        points = (rng.lognormal(size=(200, 3)) * [1e-12, 1, 1e6]).astype(dtype)
        data = np.linspace(1e3, 1e9, 100, dtype=dtype)
        for index, point in enumerate(points):
            remember(op, [point, data], index)
        for index, point in enumerate(points):
            nudged = point + rng.integers(-4, 5, 3).astype(dtype) * np.spacing(point)
            assert run(op, nudged, data, dtype=dtype) == index
        for moved in points[0] * (1 + step * np.eye(3, dtype=dtype)):
            assert run(op, moved, data, dtype=dtype) == -1

    def test_it_forgives_cancellation_near_zero(self):
        op = blackbox(lambda x: -1.0)
        for index, x in enumerate([-1.0, 1.0, 0.1 + 0.2 - 0.3]):
            remember(op, [x], index)
        assert (run(op, 0.0), run(op, 1e-10)) == (2, -1)

    def test_it_forgets_the_oldest_to_stay_bounded(self, monkeypatch):
        monkeypatch.setattr(memo, "CAPACITY", 100_000)
        monkeypatch.setattr(memo, "_scratch_file", memo._scratch_file.__wrapped__)  # A new one.
        op = blackbox(lambda x: np.zeros(1000), 1000)
        for x in range(100):
            remember(op, [x], np.ones(1000))
        assert (run(op, 99)[0], run(op, 0)[0]) == (1, 0)
        with memo.scratch_transaction(op.memo.path) as db:
            assert len(db.serialize()) < 200_000

    @pytest.mark.filterwarnings("error")
    def test_a_missing_file_is_harmless(self, tmp_path):
        op = blackbox(np.negative)
        op.memo.path = tmp_path / "elsewhere.db"
        assert run(op, 1.0) == -1
        assert not op.memo.path.exists()

    @pytest.mark.slow
    @posix
    def test_the_file_goes_even_after_a_kill(self):
        source = (
            "import os; from pymc_gphmc.blackboxes.memo import Memo;"
            "print(Memo().path.parent, flush=True); os.kill(os.getpid(), 9)"
        )
        root = Path(__file__).parents[2]
        done = subprocess.run([sys.executable, "-c", source], cwd=root, capture_output=True)
        assert b"pymc_gphmc-" in done.stdout
        assert not Path(done.stdout.decode().strip()).exists()


class TestWithOtherSamplers:
    @staticmethod
    def model(op):
        with pm.Model() as model:
            prediction = pm.Deterministic("prediction", op(pm.LogNormal("rate", 0, 0.5)))
            pm.Normal("y", prediction, 0.5, observed=[1.0, 2.0])
        return model

    @posix
    @pytest.mark.parametrize(
        ("context", "timeout"), [("fork", 30), pytest.param("spawn", None, marks=pytest.mark.slow)]
    )
    def test_nothing_is_called_twice_with_parallel_chains(self, counted, context, timeout):
        times = np.array([1.0, 2.0])
        with self.model(blackbox(counted(lambda rate: rate * times), 2, timeout=timeout)):
            step = pm.Metropolis()
            idata = pm.sample(20, tune=10, step=step, cores=2, chains=2, mp_ctx=context, **QUIET)
            calls = counted.calls()
            pm.compute_log_likelihood(idata, progressbar=False)
            pm.sample_posterior_predictive(idata, progressbar=False)
        assert counted.calls() == calls
        assert len(set(calls)) == 3  # The parent's one call finds the shapes for its trace.
        assert len(calls) == 2 * 30 + 1
        rate = idata.posterior["rate"].values[..., None]
        np.testing.assert_allclose(idata.posterior["prediction"], rate * times)

    @pytest.mark.parametrize("sampler", ["NUTS", "Slice", "SMC"])
    def test_the_posterior_is_found(self, sampler):
        times = np.array([1.0, 2.0])
        with self.model(blackbox(lambda rate: rate * times, 2, gradient=lambda rate: times)):
            if sampler == "SMC":
                idata = pm.sample_smc(50, chains=1, cores=1, **QUIET)
            else:
                idata = pm.sample(50, tune=50, step=getattr(pm, sampler)(), chains=1, **QUIET)
        rate = idata.posterior["rate"]
        assert abs(rate.mean() - 1) < rate.std() < 0.4  # The prior's deviation is 0.6.
