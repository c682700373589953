"""Programs that follow the released manuals, and give their arguments by name."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import Matern

from pymc_gphmc import (
    GPHMC,
    HMC,
    Campaign,
    EvaluationError,
    GPHMCWarning,
    GradientGPR,
    MetropolisHastings,
    Surrogate,
    blackbox,
    explore,
    plots,
    read_store,
    report,
)
from tests.released.models import READINGS, bend, decay, decay_slopes, quadrature
from tests.support import LIMIT, Counter, assert_moments, calls_made, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*calls? failed:pymc_gphmc.GPHMCWarning")

COUNTS = ["n_calls", "total_calls", "n_reused", "n_failures", "model_seconds"]
STATISTICS = ["lp", "acceptance_rate", "surrogate_error", "step_size", "n_steps", "energy"]
OTHERS = ["diverging", "step_seconds"]
COSTS = ["calls", "reused", "failures", "model_seconds", "sampler_seconds"]
AUDITED = ["error", "ess", "pareto_k", "total_variation", "distance", "largest_shift"]


def build(function):
    with pm.Model() as model:
        op = blackbox(function=function, shape=(4,), gradient=decay_slopes, timeout=None)
        predicted = pm.Deterministic("predicted", op(pm.Normal("x", 0, 2, shape=2)))
        pm.Normal("y", pm.math.log(predicted), 0.15, observed=np.log(READINGS))
    return model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    counter, store = Counter(folder / "counter"), folder / "run.db"
    with build(counter.counting(decay)) as model, ThreadPoolExecutor(2) as threads:
        search = {"max_calls": 150, "initvals": {"x": np.zeros(2)}, "starts": 3, "rng": 1}
        calls = {"emulate": "predicted", "store": store, "executor": threads, "workers": 2}
        step = GPHMC(vars=[model["x"]], model=model, progressbar=False, **search, **calls)
        trace = sample(step, 200)
        assert calls_made(step, trace) == len(counter)
        step.surrogate.save(path=folder / "saved.npz")
    return SimpleNamespace(
        model=model,
        surrogate=step.surrogate,
        trace=trace,
        store=store,
        counter=counter,
        n_calls=len(counter),
        saved=folder / "saved.npz",
    )


def test_exact_draws_and_their_statistics(run):
    assert_moments(run.trace.posterior["x"], *quadrature("decay")[:2])
    stats = run.trace.sample_stats
    assert all(stats[name].shape == (2, 200) for name in [*COUNTS, *STATISTICS, *OTHERS])
    assert stats["failed_inputs"].shape[:2] == (2, 200)
    point = {"x": run.trace.posterior["x"].values[0, -1]}
    assert_allclose(stats["lp"][0, -1], run.model.compile_logp()(point))
    assert (run.surrogate.n_modes, run.surrogate.last_audit) == (1, None)
    assert run.surrogate.n_calls <= 150
    assert run.surrogate.error < 1
    assert all(c.inputs[1] > 0.8 and c.phase and c.failure for c in run.surrogate.failures)


def test_the_report_and_the_store(run):
    result, calls = report(trace=run.trace, surrogate=run.surrogate), read_store(path=run.store)
    assert result.total.calls == calls.sizes["call"] == run.n_calls
    for name in COSTS:
        parts = [getattr(cost, name) or 0 for cost in result.costs.values()]
        assert getattr(result.total, name) == pytest.approx(sum(parts))
    assert result.title in str(result)
    assert result.ess_per_call > 0
    assert all(isinstance(line, str) for line in [*result.facts.values(), *result.advice])
    assert (calls["inputs"].dims, calls["outputs"].dims) == (("call", "input"), ("call", "output"))
    assert {"seconds", "repeat", "asked_jacobian"} <= set(calls)
    assert {"search", "explore", "sample"} <= set(calls["phase"].values)
    is_recorded = calls["phase"] != "tune"  # A trace keeps no statistics of tuning.
    assert (calls["failure"][is_recorded] != "").sum() == result.total.failures


@pytest.mark.usefixtures("figures")
def test_the_plots(run):
    for plot in plots.learning, plots.predictions:
        ax = plt.subplots()[1]
        assert plot(surrogate=run.surrogate, ax=ax) is ax
        assert ax.has_data()
    axes = plt.subplots(2, 2)[1]
    pairs = plots.pairs(trace=run.trace, surrogate=run.surrogate, var_names=["x"], axes=axes)
    assert pairs[1, 0] is axes[1, 0]
    options = {"mode": 0, "n_trajectories": 2, "random_seed": 1, "axes": plt.subplots(1, 2)[1]}
    slices = plots.landscape(surrogate=run.surrogate, x="x[0]", y="x[1]", **options)
    assert [ax.has_data() for ax in slices] == [True, True]


def test_approximate_draws_the_audit_the_evidence_and_refining(run, tmp_path):
    options = {"emulate": "predicted", "store": tmp_path / "more.db", "executor": None}
    surrogate = Surrogate.load(path=run.saved, model=run.model, workers=1, **options)
    trace = surrogate.sample(draws=100, audit=50, chains=2, random_seed=1)
    attrs, audit = trace.posterior.attrs, surrogate.last_audit
    assert trace.posterior["predicted"].shape == (2, 100, 4)
    assert (attrs["approximate"], attrs["audit_calls"]) == (1, 50)
    assert (attrs["audit_passed"], attrs["audit_verdict"]) == (audit.passed, audit.verdict)
    assert_allclose([attrs[f"audit_{n}"] for n in AUDITED], [getattr(audit, n) for n in AUDITED])
    assert_allclose(attrs["audit_shift_x"], audit.shifts["x"])
    assert audit.predicted.shape == audit.actual.shape == audit.is_typical.shape == (50,)
    assert np.isnan(report(trace, surrogate).ess_per_call)
    log_z, standard_error = surrogate.log_evidence(audit=None, random_seed=1)
    assert abs(log_z - quadrature("decay")[2]) < LIMIT * standard_error < 0.5
    assert surrogate.refine(max_calls=10, rng=1, progressbar=False) is surrogate
    with pytest.warns(GPHMCWarning, match="audit"):
        assert not surrogate.sample(10, audit=0).posterior.attrs["audit_passed"]
    step = GPHMC(surrogate=surrogate, model=run.model, workers=1)
    assert step.surrogate.error == surrogate.error


def test_an_evaluation_error_stops_exploration(tmp_path):
    def down(x):
        raise EvaluationError("The server is down.")

    search = {"max_calls": 100, "initvals": {"x": np.zeros(2)}, "starts": 1, "rng": 1}
    calls = {"emulate": "loglik", "store": tmp_path / "run.db", "executor": None, "workers": 1}
    with pytest.raises(EvaluationError, match="server is down"):
        explore(model=build(down), progressbar=False, **search, **calls)


@pytest.mark.parametrize("metric", ["dense", "diagonal", "unit"])
@pytest.mark.parametrize(("method", "options"), [(MetropolisHastings, {}), (HMC, {"n_steps": 2})])
def test_the_reference_samplers(method, options, metric, counter):
    with build(counter.counting(decay)) as model:
        step = method([model["x"]], step_size=0.01, metric=metric, model=model, rng=1, **options)
        trace = sample(step, 10, chains=1)
    assert set(COUNTS) <= set(trace.sample_stats)
    assert report(trace).total.calls == calls_made(step, trace)
    # Before any step runs, PyMC may make a call of its own to learn the Deterministics' shapes.
    assert len(counter) - calls_made(step, trace) in (0, 1)


def test_the_gaussian_process():
    X, at = np.linspace(-2, 2, 9)[:, None], [[0.3]]
    search = {"optimizer": "fmin_l_bfgs_b", "n_restarts_optimizer": 1, "max_iter": 20}
    priors = {"kernel": Matern(nu=2.5), "trend": "linear", "length_scale_spread": 1.0}
    gp = GradientGPR(alpha=1e-8, random_state=0, **search, **priors)
    gp.fit(X[1:], np.sin(X[1:, 0]), gradients=np.cos(X[1:]), noise=np.zeros(8))
    gp.update(X[:1], np.sin(X[:1, 0]), gradients=np.cos(X[:1]), noise=[0.0])
    assert (gp.L_.shape, gp.alpha_.shape, gp.n_iter_ > 0) == ((18, 18), (18,), True)
    assert_allclose(gp.log_marginal_likelihood(gp.kernel_.theta), gp.log_marginal_likelihood_value_)
    assert_allclose(gp.predict(at, return_std=True), [np.sin([0.3]), gp.latent_std(at)], atol=1e-3)
    assert_allclose(gp.predict(at, return_cov=True)[1], gp.latent_cov(at))
    assert_allclose(gp.predict_gradient(at), np.cos(at), atol=1e-2)
    assert_allclose(gp.predictor().mean(np.array(at))[0], gp.predict(at))
    assert gp.predict_std_gradient(at).shape == (1, 1)


@pytest.mark.slow
@pytest.mark.usefixtures("figures")
def test_a_batch_queue_as_version_0_1_0_describes_it(tmp_path):
    def calibration(simulator):
        with pm.Model() as model:
            x = pm.Normal("x", 0, 2, shape=2)
            pm.Normal("y", simulator(x), 0.3, observed=[0.8, 0.1])
        return model

    model = calibration(blackbox(shape=2))
    campaign = Campaign(model=model, store=tmp_path / "campaign.db", rng=1)
    while not campaign.done:
        for run, *x in campaign.ask(n=40).itertuples(index=False):
            outputs = "," if run == 50 else ",".join(map(str, bend(x)))  # One job is lost.
            (tmp_path / f"{run}.csv").write_text(f"run,y[0],y[1]\n{run},{outputs}\n")
        campaign.tell(runs=pd.concat(map(pd.read_csv, tmp_path.glob("*.csv"))))
        campaign.give_up()
        assert len(read_store(tmp_path / "campaign.db")["call"]) <= 400
    surrogate = campaign.surrogate()
    trace = surrogate.sample(200, random_seed=1)
    assert_moments(trace.posterior["x"], *quadrature("bend")[:2])
    with model, surrogate.emulated():
        pm.sample_posterior_predictive(trace, extend_inferencedata=True, progressbar=False)
        pm.compute_log_likelihood(trace, progressbar=False)
    assert_allclose(surrogate.predict([[0.5, 0.4]])[0], [bend([0.5, 0.4])], atol=0.02)
    assert plots.coverage(surrogate=surrogate).has_data()

    runs = read_store(tmp_path / "campaign.db")
    with calibration(blackbox(lambda rows: bend(rows.T).T, 2, vectorized=True)):
        step = GPHMC(runs=runs, starts=1, tolerance=0.05, workers=4, progressbar=False)
        trace = sample(step, 400)
    assert_moments(trace.posterior["x"], *quadrature("bend")[:2])
    assert {"checked", "tolerance", "error_bound"} <= set(trace.sample_stats)
