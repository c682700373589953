import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.linalg import block_diag

from pymc_gphmc import GPHMCWarning, blackbox, explore, plots, report, sensitivity
from pymc_gphmc.analysis.sensitivity_groups import grouped
from pymc_gphmc.analysis.sobol import sobol
from pymc_gphmc.emulator.global_emulator import GlobalEmulator, is_constant
from pymc_gphmc.emulator.space_filling import Levels
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.priors import dependent_groups, strict_prior_draws
from pymc_gphmc.runs.run import GIVEN, Run, Runs
from pymc_gphmc.state.prior import Prior
from tests.benchmarks.problems.designs import FieldAndTwo
from tests.handwritten import handwritten
from tests.linear import DESIGN, posterior
from tests.support import SEED, unaudited


def three(x):
    """Of standard normal inputs: a sum, a sum with an interaction, and a constant."""
    a, b, c = x.T
    return np.transpose([a + 2 * b, a + b * c, 1 + 0 * a])


def surrogate_of(prior, function=three):
    with pm.Model() as model:
        outputs = blackbox(lambda x: {"depth": function(x)}, {"depth": 3})(prior())["depth"]
        pm.Normal("y", outputs[0], 0.5, observed=0.0)
    return handwritten(model, three)


def test_a_linear_simulator_needs_no_more_calls(linear, figures):
    indices = sensitivity(linear.surrogate)
    shares = DESIGN**2 / np.sum(DESIGN**2, axis=1, keepdims=True)
    assert not len(linear.counter)
    for order in "first", "total":
        assert indices[order].dims == ("output", "input")
        assert np.allclose(indices[order], shares, atol=0.02)
        assert (indices[f"{order}_upper"] - indices[f"{order}_lower"]).max() < 0.08
    assert np.allclose(indices["r2"], 1, atol=1e-3)
    quantiles = stats.norm(0, 3).cdf(posterior().rvs(20_000, random_state=SEED))
    assert np.allclose(indices["contraction"], 1 - 12 * quantiles.var(axis=0), atol=0.02)
    assert np.allclose(plots.sensitivity(indices).flat[0].images[0].get_array().T, indices["total"])


def test_an_interaction_is_in_the_totals_alone(counter):
    surrogate = surrogate_of(lambda: pm.Normal("x", shape=3), counter.counting(three))
    counter.reset()
    with pytest.warns(GPHMCWarning, match=r"depth\[2\] are withheld. The output is the same"):
        indices = sensitivity(surrogate, max_calls=60, random_seed=SEED)
    assert len(counter) == report(unaudited(surrogate), surrogate).costs["sensitivity"].calls == 60
    assert indices["input"].values.tolist() == ["x[0]", "x[1]", "x[2]"]
    mixed = indices.sel(output="depth[1]")
    for order, true in ("first", [0.5, 0, 0]), ("total", [0.5, 0.5, 0.5]):
        assert np.allclose(mixed[order], true, atol=0.05)
    assert indices["total"].sel(output="depth[2]").isnull().all()
    assert abs(indices["contraction"].sel(parameter="x[2]")) < 0.15


def test_intervals_hold_their_level_and_are_no_wider_than_they_need_be():
    """Each output is `a . x + b x[0] x[1]`, so the variance of each term is its weight squared."""
    rng = np.random.default_rng(SEED)
    a, b = rng.normal(size=(3, 16)), rng.normal(size=16)

    def mixtures(x):
        return x @ a + b * x[..., :1] * x[..., 1:2]

    with pm.Model() as model:
        pm.Normal("y", blackbox(mixtures, 16)(pm.Normal("x", shape=3))[0], observed=0.0)
    indices = sensitivity(handwritten(model, mixtures), max_calls=40, random_seed=SEED)
    true = (
        np.array([a.T**2, a.T**2 + np.outer(b**2, [1, 1, 0])]) / (np.sum(a**2, 0) + b**2)[:, None]
    )
    lower, upper = (
        indices[[f"first{suffix}", f"total{suffix}"]].to_dataarray().values
        for suffix in ("_lower", "_upper")
    )
    assert indices.attrs["interval_level"] == 0.95
    assert np.mean((lower <= true) & (true <= upper)) > 0.95 - 3 * np.sqrt(0.95 * 0.05 / true.size)

    assert np.mean(upper - lower) < 0.1


def test_runs_that_crowd_into_the_middle_do_not_flatter_the_emulator():
    """The middle hides how a field's mean square varies, though it has the nearest runs."""
    rng = np.random.default_rng(SEED)
    cells = np.linspace(0, 1, 70)
    covariance = np.exp(-5 * abs(cells[:, None] - cells))
    draws = rng.multivariate_normal(np.zeros(71), block_diag(covariance, 1), 8192)

    def energy(x):
        return np.mean(x[:, :-1] ** 2, axis=1, keepdims=True) + x[:, -1:]

    inputs = np.r_[draws[-40:], 0.5 * draws[-300:-40]]
    groups = np.r_[np.zeros(70, int), 1]
    shares = 1 / np.bincount(groups)[groups]
    pairs = zip(inputs, energy(inputs), strict=True)
    runs = Runs(Run(*pair, ((1,),), None, None, 0.0, GIVEN) for pair in pairs)
    emulator = GlobalEmulator.fit(runs, Levels(), 300, shares)
    predicted = emulator.mean(draws)
    error = emulator.error(draws[:2000])
    assert 2 / 3 < error / np.sqrt(np.mean((predicted - energy(draws)) ** 2)) < 3 / 2
    _, lower, upper = sobol(emulator, draws, groups, error**2 / predicted.var(), rng)[1, :, 0, 0]
    assert lower < 1 - 1 / (1 + 2 * np.mean(covariance**2)) < upper


def test_dependent_inputs_form_a_group_and_the_others_keep_their_index(figures):
    covariance = [[1, 0, 0], [0, 1, 0.8], [0, 0.8, 1]]
    surrogate = surrogate_of(lambda: pm.MvNormal("x", np.zeros(3), covariance))
    with pytest.warns(GPHMCWarning, match="The output is the same"):
        indices = sensitivity(surrogate, max_calls=40)
    assert indices["input"].values.tolist() == ["x[0]", "x[1] + x[2]"]
    assert indices["group"].sel(member="x[2]") == "x[1] + x[2]"
    assert np.allclose(indices["total"][:2], [[0.2, 0.8], [1 / 2.64, 1.64 / 2.64]], atol=0.03)
    assert plots.sensitivity(indices).flat[0].images[0].get_array().shape == (2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("side", [4, 9])
def test_a_correlated_field_has_one_index(side):
    case = FieldAndTwo(np.random.default_rng(SEED), side, 3)
    surrogate = explore(case.model(), rng=SEED, progressbar=False)
    indices = sensitivity(surrogate, max_calls=300, random_seed=SEED)
    assert indices["input"].values.tolist() == ["field", "rain", "pump"]
    assert np.allclose(indices["first"], case.first, atol=0.03)
    assert np.allclose(indices["total"], case.total, atol=0.03)


@pytest.mark.slow
def test_too_many_groups_leave_the_contraction():
    def total(x):
        return x.sum(axis=-1, keepdims=True)

    with pm.Model() as model:
        pm.Normal("y", blackbox(total, 1)(pm.Normal("x", shape=70)), observed=[0.0])
    trace = xr.Dataset({"x": (("chain", "draw", "cell"), np.zeros((1, 10, 70)))})
    with pytest.warns(GPHMCWarning, match="All the Sobol indices are withheld.*70 groups"):
        indices = sensitivity(handwritten(model, total), trace=trace)
    assert indices["total"].isnull().all()
    assert indices["contraction"].min() > 0.99


@pytest.mark.parametrize(("sd", "expected"), [(1, [0.2, 0.8, 0]), (0.01, [np.nan] * 3)])
def test_a_potential_is_a_part_of_the_prior(sd, expected):
    def prior():
        a = pm.Uniform("a", -6, 6)
        pm.Potential("near_zero", -((a / sd) ** 2) / 2)
        return pm.math.stack([a, pm.Normal("b"), pm.Normal("c")])

    with pytest.warns(GPHMCWarning, match="The output is the same|Potentials accept only"):
        total = sensitivity(surrogate_of(prior), max_calls=40)["total"][0]
    assert total.values == pytest.approx(expected, abs=0.05, nan_ok=True)


def test_a_group_holds_the_interactions_within_it():
    surrogate = surrogate_of(lambda: pm.math.stack([pm.Normal(name) for name in "abc"]))
    with pytest.warns(GPHMCWarning, match="The output is the same"):
        indices = sensitivity(surrogate, groups={"pair": ["c", "b"]}, max_calls=60)
    assert indices["input"].values.tolist() == ["x[0]", "pair"]
    assert np.allclose(indices["first"][:2], [[0.2, 0.8], [0.5, 0.5]], atol=0.04)


@pytest.fixture(scope="module")
def labels_of():
    """The groups' labels for a simulator of k (2,), u and v, where v depends on u."""
    with pm.Model() as model:
        log_k = pm.Normal("log_k", shape=2)
        pm.Deterministic("first_k", log_k[0])
        u = pm.Normal("u")
        total = blackbox(lambda k, u, v: k.sum() + u + v, ())(log_k.exp(), u, pm.Normal("v", u))
        pm.Normal("y", pm.Deterministic("total", total), pm.HalfNormal("noise"), observed=0.0)
    factorisation = Factorisation(model).compile()
    prior = Prior(
        factorisation, strict_prior_draws(factorisation, 600, np.random.default_rng(SEED))
    )
    dependent = dependent_groups(factorisation, prior.draws, prior.draws[::-1])
    return lambda groups: grouped(prior, dependent, groups)[1].tolist()


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ((), ["k[0]", "k[1]", "u + v", "u + v"]),
        ("k", ["k", "k", "u + v", "u + v"]),
        (["log_k"], ["log_k", "log_k", "u + v", "u + v"]),
        (["first_k"], ["first_k", "k[1]", "u + v", "u + v"]),
        ({"rest": ["k[1]", "u", "v"]}, ["k[0]", "rest", "rest", "rest"]),
        ([["v", "u"]], ["k[0]", "k[1]", "v + u", "v + u"]),
    ],
)
def test_groups_go_by_argument_input_or_variable(labels_of, groups, expected):
    assert labels_of(groups) == expected


def test_a_group_takes_in_what_it_depends_on(labels_of):
    with pytest.warns(GPHMCWarning, match="'mine' depends on v"):
        assert set(labels_of({"mine": ["k", "u"]})) == {"k + u + v"}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("porosity", "neither a variable"),
        ("noise", "No input"),
        ("total", "No input"),
        (["k", "log_k"], "share inputs"),
        ({"k[0]": ["u", "v"]}, "name of an input"),
    ],
)
def test_bad_groups_are_named(labels_of, groups, message):
    with pytest.raises(ValueError, match=message):
        labels_of(groups)


def test_runs_in_the_posterior_alone_support_nothing():
    with pm.Model() as model:
        pm.Normal("y", blackbox(np.sinh, 2)(pm.Normal("x", shape=2)), 0.01, observed=[0.0, 0.0])
    with pytest.warns(GPHMCWarning, match="spread over the prior"):
        indices = sensitivity(handwritten(model, np.sinh))
    assert indices["total"].isnull().all()


def test_a_flat_prior_is_refused():
    with pytest.raises(ValueError, match="that of x cannot be drawn"):
        sensitivity(surrogate_of(lambda: pm.Normal("z", shape=3) + pm.Flat("x")))


def test_what_a_forecast_does_to_the_model_leaves_the_indices_alone(counter):
    with pm.Model(coords={"soil": ["sand", "clay"]}) as model:
        x = pm.Normal("x", 0, pm.Data("sd", [1.0, 1.0]), dims="soil")
        total = blackbox(np.dot)(x, pm.Data("weights", [1.0, 2.0]))
        pm.Normal("y", total, observed=0.0)
        surrogate = handwritten(model, lambda x: x @ [1.0, 2.0])
        pm.set_data({"weights": [2.0, 1.0], "sd": [5.0, 1.0]})
        pm.Normal("later", blackbox(counter.counting(np.sum), ())(x * pm.Normal("rain")))
        indices = sensitivity(surrogate, max_calls=20)
    assert not len(counter)
    assert np.allclose(indices["total"], [[0.2, 0.8]], atol=0.03)
    assert indices["parameter"].values.tolist() == ["x[sand]", "x[clay]"]
    assert [label[-6:] for label in indices["input"].values] == ["[sand]", "[clay]"]


def test_a_parameter_that_is_pushed_to_its_bound_has_contracted():
    with pm.Model() as model:
        pm.Normal("y", blackbox(np.negative, 1)(pm.Uniform("x", shape=1)), 0.05, observed=[0.05])
    indices = sensitivity(handwritten(model, np.negative), max_calls=30)
    assert indices["contraction"].item() > 0.98
    assert indices["total"].item() == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_a_category_has_no_order_and_needs_a_run_at_each_level():
    effects = np.array([0.0, 2.0, -2.0, 0.0, 1.0, -1.0])

    def response(x):
        return x[..., :1] + effects[np.rint(x[..., 1:]).astype(int).clip(0, 5)]

    with pm.Model() as model:
        x = pm.math.stack([pm.Normal("a"), pm.Categorical("law", np.ones(6) / 6)])
        pm.Normal("y", blackbox(response, 1)(x), 0.1, observed=[0.0])
        pm.Normal("seen", model["law"], 0.01, observed=0)
    surrogate = handwritten(model, response, centres=[np.zeros(2)])
    with pytest.warns(GPHMCWarning, match="withheld"):
        assert sensitivity(surrogate, max_calls=2)["total"].isnull().all()
    indices = sensitivity(surrogate, max_calls=40)
    assert np.allclose(indices["first"], [[3 / 8, 5 / 8]], atol=0.03)
    assert indices["contraction"].sel(parameter="law") == 1


def test_rounding_is_told_from_a_small_or_a_coarse_signal():
    x = np.random.default_rng(SEED).normal(size=60)
    total = (763.0 + x) + x**2 - x - x**2
    written = np.round(763.0005 + 1e-6 * x, 3)
    rounding = total, total - 763, written, np.float32(7.3) * np.float32(x) / np.float32(x)
    signals = 1e-30 * x, 1e9 + x, x > 0, 1e-9 * (x > 0), np.rint(5000 + x), np.float32(300 + x / 99)
    assert is_constant(np.transpose(rounding)).all()
    assert not is_constant(np.transpose(signals)).any()


def siblings():
    return pm.Normal("pair", pm.Normal("parent", 0, 0.01), shape=2), pm.Normal("c")


def parents():
    a, b, c = (pm.Normal(name) for name in "abc")
    pm.Normal("child", a + b + c)
    return a, b, c


def constrained():
    a, b, c = (pm.Normal(name) for name in "abc")
    pm.Potential("rarely_binding", pm.math.switch(a + b < 4, 0, -np.inf))
    return a, b, c


def boxed():
    x = pm.Normal("x", shape=3)
    pm.Potential("each_alone", pm.math.switch(x > -1, 0, -np.inf))
    return [x]


def in_a_tail():
    a, b, c = (pm.Normal(name) for name in "abc")
    return a, b + (a > 2.7), c


def mixed():
    x = pm.LogNormal("x", shape=3)
    return x[0], x[1] + 1e-3 * x[0], x[2]


@pytest.mark.parametrize(
    ("prior", "n_groups"),
    [
        (lambda: [pm.MvNormal("x", 0, [[1, 1e-3, 0], [1e-3, 1, 0], [0, 0, 1]])], 2),
        (lambda: [pm.MvNormal("x", np.zeros(3), np.diag([1e-6, 1, 1e6]))], 3),
        (lambda: [pm.MvStudentT("x", 30, mu=np.zeros(3), scale=np.eye(3))], 1),
        (lambda: [pm.Dirichlet("x", np.ones(3))], 1),
        (siblings, 2),
        (parents, 3),
        (constrained, 2),
        (boxed, 3),
        (in_a_tail, 2),
        (mixed, 2),
    ],
)
def test_dependence_is_read_from_the_model(prior, n_groups):
    with pm.Model() as model:
        x = pm.math.concatenate([each.ravel() for each in prior()])
        pm.Normal("y", blackbox(np.sum, ())(x), observed=0.0)
    factorisation = Factorisation(model).compile()
    draws = strict_prior_draws(factorisation, 2000, np.random.default_rng(SEED))
    is_allowed = np.isfinite(factorisation.before(draws)[1])
    others = np.r_[draws[~is_allowed], draws[::-1]]
    groups = dependent_groups(factorisation, draws[is_allowed], others)
    assert len(set(groups)) == n_groups
    assert (groups[0] == groups[1]) == (n_groups < 3)
