"""Each two features together: right against a closed form with every call counted, or refused."""

from itertools import combinations

import loky
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_gphmc import GPHMC, blackbox, read_store, report
from tests.linear import DATA, DESIGN, posterior
from tests.support import LIMIT, SEED, assert_moments, postprocess, sample, standard_errors

pytestmark = pytest.mark.slow

FEATURES = (
    "named",
    "stochastic",
    "vectorised",
    "coarse",
    "chained",
    "blocks",
    "tolerance",
    "store",
    "workers",
    "another step",
)
REFUSED = {("stochastic", "coarse"): "stochastic blackbox takes no gradient and no coarse model"}

NOISE = 1.0
JITTER = 0.1
"""The standard deviations of the data, and of a stochastic simulator's predictions."""


@pytest.fixture(scope="module")
def processes():
    """Workers for all the pairs, as each takes seconds to start."""
    with loky.ProcessPoolExecutor(2) as pool:
        yield pool


def n_subjects(features):
    return 7 if "blocks" in features else 1


def simulator(features, path):
    """A function from one subject's `x` to its predictions. Each row run is noted in `path`."""
    is_named = "named" in features

    def note(x):
        with open(path, "ab") as file:
            file.write(b"." * (x.size // 2))

    def results(y):
        return {"early": y[..., :2], "late": y[..., 2]} if is_named else y

    def double(x):
        note(x)
        return 2 * x

    def solve(doubled, rng=None):
        note(doubled)
        y = doubled / 2 @ DESIGN.T
        return results(y if rng is None else rng.normal(y, JITTER))

    def wrap(function, shape, coarse, **options):
        coarse = coarse if "coarse" in features else None
        vectorized = "vectorised" in features
        return blackbox(function, shape, coarse=coarse, vectorized=vectorized, **options)

    first = wrap(double, 2, lambda x: 2.1 * x)
    second = wrap(
        solve,
        {"early": 2, "late": ()} if is_named else 3,
        lambda doubled: results(0.45 * doubled @ DESIGN.T + 0.1),
        stochastic="stochastic" in features,
    )

    def predict(x):
        doubled = first(x) if "chained" in features else 2 * x
        if not is_named:
            return second(doubled)
        named = second(doubled=doubled)
        return pt.concatenate([named["early"], named["late"][None]])

    return pt.vectorize(predict, signature="(i)->(t)") if "blocks" in features else predict


def model_of(features, path):
    shape = (n_subjects(features),) * ("blocks" in features)
    with pm.Model() as model:
        x = pm.Normal("x", shape=(*shape, 2))
        predicted = pm.Deterministic("predicted", simulator(features, path)(x))
        pm.Normal("y", predicted, NOISE, observed=np.broadcast_to(DATA, (*shape, 3)))
        if "another step" in features:
            pm.Normal("other", pm.Bernoulli("k", 0.5), observed=1.0)
    return model


def step_of(features, model, folder, processes):
    options = {
        "tolerance": 0.05 if "tolerance" in features else None,
        "store": folder / "run.db" if "store" in features else None,
        "executor": processes if "workers" in features else None,
        "workers": 4 if {"workers", "vectorised"} & set(features) else None,
    }
    return GPHMC(model=model, rng=SEED, starts=2, progressbar=False, **options)


@pytest.mark.parametrize("features", list(combinations(FEATURES, 2)), ids=" and ".join)
def test_two_features_together(features, counter, tmp_path, processes):
    if features in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[features]):
            model_of(features, counter.path)
        return
    is_stochastic = "stochastic" in features
    model = model_of(features, counter.path)
    step = step_of(features, model, tmp_path, processes)
    trace = sample(step, 400 if is_stochastic else 200)

    truth = posterior(prior=1.0, noise=np.hypot(NOISE, JITTER * is_stochastic))
    x = trace.posterior["x"].values
    assert_moments(x, truth.mean, np.sqrt(np.diag(truth.cov)))
    assert_allclose(trace.posterior["predicted"], x @ DESIGN.T, atol=0.01 + 0.6 * is_stochastic)
    if "another step" in features:
        assert abs(standard_errors(trace.posterior["k"], 1 / (1 + np.exp(-0.5)))) < LIMIT
    if "blocks" in features and not is_stochastic:
        assert "7 blocks" in report(trace, step.surrogate).facts["Structure"]

    # PyMC computes the Deterministics at the initial point, where no estimate has been drawn.
    per_call = n_subjects(features) * (1 + ("chained" in features))
    assert 0 <= len(counter) - report(trace, step.surrogate).invocations <= per_call * is_stochastic
    if "tolerance" in features and not is_stochastic:
        assert trace.sample_stats["checked"].mean() < 0.5
    counter.reset()
    postprocess(model, trace)
    assert len(counter) == 0

    if "store" in features:
        n_stored = read_store(tmp_path / "run.db").sizes["call"]
        again = model_of(features, counter.path)
        resumed = sample(step_of(features, again, tmp_path, processes), x.shape[1])
        assert np.array_equal(resumed.posterior["x"], x)
        assert read_store(tmp_path / "run.db").sizes["call"] == n_stored
