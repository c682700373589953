"""The manual's examples run, with shorter chains. `execution/clusters/` runs those marked `py`."""

import os
import re
import subprocess
import sys
from functools import partial
from io import BytesIO
from unittest.mock import Mock

import numpy as np
import pymc as pm
import pytest
import requests

import pymc_gphmc
from pymc_gphmc import GPHMC, GPHMCWarning, Surrogate
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store.store import Store
from tests.linear import assert_right
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("figures")]

SERVER = """
import socket
from functools import partial

import umbridge
from aiohttp import web

class Forward(umbridge.Model):
    def get_input_sizes(self, config): return [2]
    def get_output_sizes(self, config): return [3]
    def supports_evaluate(self): return True
    def __call__(self, parameters, config):
        [[a, b]] = parameters
        return [[a + b / 2, 2 * b, a - b]]

class Undefined(Forward):
    def __call__(self, parameters, config):
        return [[float("nan"), float("-inf"), float("inf")]]

class Likelihood(Forward):
    def get_output_sizes(self, config): return [1]
    def __call__(self, parameters, config):
        [predicted] = super().__call__(parameters, config)
        return [[-sum((a - b) ** 2 for a, b in zip(predicted, [0.4, -0.3, 0.2])) / 2]]

listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
web.run_app = partial(web.run_app, sock=listener, print=None)  # It would listen on every address.
models = [Forward("forward"), Undefined("undefined"), Likelihood("likelihood")]
umbridge.serve_models(models, port=None)
"""


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def run(source):
    exec(compile(source, "<manual>", "exec"), names := {"__name__": "__main__"})
    return names


PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PAGES = {name: page for name, page in PAGES.items() if examples(page)}
OWN_MODELS = {
    "ask-and-tell",
    "batch-queues",
    "data-worth",
    "earlier-runs",
    "failures",
    "forecasts",
    "many-inputs",
    "model-checking",
    "simulators",
    "stochastic",
    "stores",
    "tutorial",
}
NEED_SETTING_UP = {"members", "outside-programs", "store-format"}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch, tmp_path):
    sample, sizes = pm.sample, {"draws": 100, "tune": 10, "chains": 2, "cores": 1}
    monkeypatch.setattr(pm, "sample", lambda **options: sample(**options | sizes))
    monkeypatch.chdir(tmp_path)
    return sizes


@pytest.fixture
def shared_exploration(monkeypatch, tmp_path_factory):
    """Explore the demo's model once, for all the examples that keep no store."""
    path = tmp_path_factory.getbasetemp() / "influenza.npz"

    def step_method(**options):
        is_demo = "in_bed" in pm.modelcontext(None).named_vars and "surrogate" not in options
        if is_demo and path.exists() and "store" not in options:
            options["surrogate"] = Surrogate.load(path)
        step = GPHMC(**options)
        if is_demo and not path.exists():
            step.surrogate.save(path)
        return step

    monkeypatch.setattr(pymc_gphmc, "GPHMC", step_method)


@pytest.mark.usefixtures("compiled", "shared_exploration")
@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
@pytest.mark.parametrize("name", sorted(PAGES.keys() - NEED_SETTING_UP - OWN_MODELS))
def test_a_page_runs_with_no_warning(name, monkeypatch):
    if "dask" in examples(PAGES[name]):
        # Each worker process would import PyMC. The simulator's tests use real ones.
        distributed = pytest.importorskip("dask.distributed")
        monkeypatch.setattr(
            distributed, "Client", partial(distributed.Client, processes=False, protocol="tcp://")
        )
    names = run(examples(PAGES[name]))
    assert "gp" in names or names["trace"].posterior.sizes["draw"] >= 100


# The pages above share the demo's compiled code, which is quicker for that model.
@pytest.mark.filterwarnings("error::pymc_gphmc.GPHMCWarning")
@pytest.mark.parametrize("name", sorted(OWN_MODELS))
def test_a_page_with_its_own_model_runs_with_no_warning(name, short_runs):
    if "data_worth(" in examples(PAGES[name]):
        short_runs["draws"] = 600  # With under 400 effective draws, it rightly warns.
    assert run(examples(PAGES[name]))["trace"].posterior.sizes["draw"] >= 100


def test_the_page_on_members_gives_an_early_answer_and_says_so():
    with pytest.warns(GPHMCWarning) as said:
        posterior = run(examples(PAGES["members"]))["trace"].posterior
    assert any("These draws are approximate" in str(each.message) for each in said)
    assert posterior.attrs["members_misfit"] < 21  # for 7 data


def test_the_page_on_the_store():
    store = Store("run.db", "square", n_inputs=1, data_key="")
    for x, failure, seconds, phase in [
        (1.0, None, 0.5, "search"),
        (2.0, "timeout", 60.0, "search"),
        (3.0, None, 2.0, "sample"),
    ]:
        outputs, shapes = (None, ()) if failure else (np.array([x**2]), ((1,),))
        store.add_all([Run(np.array([x]), outputs, shapes, None, failure, seconds, phase)])
    names = run(examples(PAGES["store-format"]))
    assert names["failed_inputs"].values.tolist() == [[2.0]]
    assert names["seconds_by_phase"].to_series().to_dict() == {"search": 60.5, "sample": 2.0}


@pytest.mark.skipif(os.name != "posix", reason="the solver is awk")
def test_the_page_on_outside_programs(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            names = run(examples(PAGES["outside-programs"]).replace(":4242", f":{port}"))
            with pm.Model():
                likelihood = names["UmbridgeOp"](f"http://127.0.0.1:{port}", "likelihood")
                pm.Potential("loglik", likelihood(pm.Normal("x", 0, 3, shape=2)))
                with pytest.warns(GPHMCWarning, match="gradient of UmbridgeOp raised"):
                    step = GPHMC(starts=2)
                assert_right(pm.sample(step=step, random_seed=1))
            with monkeypatch.context() as patch:
                request = {"name": "undefined", "input": [[0, 0]]}
                response = requests.post(f"http://127.0.0.1:{port}/Evaluate", json=request)
                patch.setattr(requests, "post", Mock(return_value=response))
                outputs = names["ask_server"](np.zeros(2))
            assert np.array_equal(outputs, [np.nan, -np.inf, np.inf], equal_nan=True)
        finally:
            server.kill()
    for trace in "from_files", "from_server", "from_op":
        assert_right(names[trace])
    with pytest.raises(names["EvaluationError"], match="server is down"):
        names["calibrate"](names["blackbox"](names["ask_server"], shape=3))
    response = requests.Response()
    response.status_code = 200
    response.raw = BytesIO(b'{"output": [[1.5, null, NaN]]}')  # From C++ and older Python servers.
    monkeypatch.setattr(requests, "post", Mock(return_value=response))
    assert np.array_equal(names["ask_server"](np.zeros(2)), [1.5, np.nan, np.nan], equal_nan=True)
    for status, error in (
        (200, names["EvaluationError"]),  # with no JSON in it
        (503, names["EvaluationError"]),
        (429, names["EvaluationError"]),
        (500, RuntimeError),
    ):
        response = requests.Response()
        response.status_code = status
        monkeypatch.setattr(requests, "post", Mock(return_value=response))
        with pytest.raises(RuntimeError) as caught:
            names["ask_server"](names["np"].zeros(2))
        assert caught.type is error
