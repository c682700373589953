"""A control file gives the posterior that its printed assumptions state."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import softmax

from pymc_gphmc import Campaign, from_pest, report
from pymc_gphmc.model.factorisation import Factorisation
from tests.linear import DATA, assert_right_draws, predict
from tests.marks import posix
from tests.outside import Solver, write_case
from tests.support import SEED, assert_moments, postprocess

pytestmark = posix

A, B = "A none relative 0 -24 24 g 1 0 1", "b none relative 0 -24 24 g 1 0 1"


@pytest.fixture
def solver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Solver(tmp_path)


def fitted(model, exact=400):
    campaign = Campaign(model, store="case.db", rng=SEED)
    campaign.run(exact=exact, max_runs=600, workers=4, progressbar=False)
    return campaign, campaign.sample(random_seed=SEED)


def assert_on_grid(draws, log_density, *ranges):
    """Compare the draws with quadrature of a density of two parameters."""
    axes = [low + (high - low) * (np.arange(600) + 0.5) / 600 for low, high in ranges]
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    weights = softmax(log_density(*grid.T))
    mean = weights @ grid
    assert_moments(draws, mean, np.sqrt(weights @ (grid - mean) ** 2))


def loglik(a, b):
    return -np.sum((predict(np.c_[a, b]) - DATA) ** 2, axis=1) / 2


def test_a_case_from_windows_gives_labelled_draws_and_forecasts(solver, capsys):
    model = from_pest(write_case(solver.folder, newline="\r\n"))
    printed = " ".join(capsys.readouterr().out.split())
    assert all(words in printed for words in ("range / 16", "1 / weight", "cut off"))
    _, trace = fitted(model)
    n_calls = len(solver.begun())
    postprocess(model, trace)
    assert len(solver.begun()) == n_calls
    assert_right_draws(trace.posterior["parameters"].sel(parameter=["a", "b"]))
    outputs = trace.posterior["outputs"].sel(observation=["y1", "y2", "y3", "again"])
    np.testing.assert_allclose(
        outputs, predict(trace.posterior["parameters"].values)[..., [0, 1, 2, 1]], atol=1e-12
    )


@pytest.mark.slow
def test_a_correlated_prior_with_prior_information_is_cut_off_at_the_bounds(solver):
    changes = (
        (A, "a none relative 0.2 0.2 3 g 1 0 1"),
        (B, "b log factor 1 0.1 2 g -1 0.5 1"),
        ("++par", "* prior information\np 1 * a - 2 * log(b) = 1 2 pi\n++par"),
    )
    files = {"p.cov": "2 2 1\n0.25 0.3 0.3 1\n* names\nb\na\n"}
    _, trace = fitted(
        from_pest(write_case(solver.folder, *changes, files=files), parcov="p.cov"), 1000
    )
    prior = stats.multivariate_normal([0.2, 0], [[1, 0.3], [0.3, 0.25]])

    def log_density(a, b):
        return prior.logpdf(np.c_[a, b]) - 2 * (a - 2 * b - 1) ** 2 + loglik(a, 0.5 - 10**b)

    assert_on_grid(trace.posterior["parameters"], log_density, (0.2, 3), (-1, np.log10(2)))
    assert np.all((solver.begun() >= [0.2, -1.5]) & (solver.begun() <= [3, 0.4]))


@pytest.mark.slow
def test_spaces_of_four_characters_give_the_posterior_of_the_rounded_program(solver):
    changes = (
        (A, "a none relative 4 1 9 g 1 0 1"),
        (B, "b none relative 4 1 9 g 1 0 1"),
        *((f"{old} 1 near", f"{new} 10 near") for old, new in ((0.2, 1), (0.4, 4), (-0.3, 4))),
        ("range(16)", "range(4)"),
    )
    case = write_case(solver.folder, *changes, files={"in.tpl": "ptf ~\n~a ~ ~b ~\n"})
    campaign, trace = fitted(from_pest(case), 1000)

    def log_density(a, b):
        residuals = predict(np.c_[a, b].round(2)) - [4, 4, 1]
        return -((a - 4) ** 2 + (b - 4) ** 2) / 8 - 50 * np.sum(residuals**2, axis=1)

    assert_on_grid(trace.posterior["parameters"], log_density, (2.5, 3.5), (1.7, 2.3))
    assert np.array_equal(solver.begun(), solver.begun().round(2))
    assert campaign.done


@pytest.mark.parametrize("parcov", [None, "p.cov"])
def test_the_model_starts_at_the_initial_values_and_pymc_can_rewrite_it(solver, parcov):
    changes = (A, "a none relative 7 -24 24 g"), (B, "b log factor 100 1 100 g")
    files = {"p.cov": "2 2 1\n1 0.3 0.3 1\n* names\nb\na\n"}
    model = from_pest(write_case(solver.folder, *changes, files=files), parcov=parcov)
    factorisation = Factorisation(model).compile()
    np.testing.assert_allclose(factorisation.before(factorisation.initial[None])[0], [[7, 1.998]])
    fixed = pm.do(model, {"parameters": np.array([1.0, 0.0])})
    assert fixed["outputs"].eval().tolist() == [0, 1.5, 2, 2]


def test_each_group_can_have_a_factor_on_its_noise(solver):
    model = from_pest(write_case(solver.folder, ("-0.3 1 near", "-0.3 4 far")), noise="by group")
    assert model.coords["group"] == ("near", "far")
    point = {model["parameters"]: np.zeros(2), model["log_noise_factor"]: np.log([2.0, 8.0])}
    logp = pm.logp(model["observed"], [0.2, 0.4, -0.3]).eval(point)
    np.testing.assert_allclose(logp, stats.norm(0, 2).logpdf([0.2, 0.4, -0.3]))


@pytest.mark.slow
def test_a_store_is_refused_once_a_solver_on_the_path_is_rebuilt(solver, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(solver.folder), prepend=":")
    (tmp_path / "case").mkdir()
    case = write_case(tmp_path / "case")
    fitted(from_pest(case), 40)
    solver.rewrite("echo 1 $b > in.txt")
    with pytest.raises(RuntimeError, match="has changed"):
        fitted(from_pest(case), 40)


@pytest.mark.slow
def test_another_command_and_a_fixed_value_that_is_changed(solver):
    change = B, "b fixed relative 0 -24 24 g 1 0 1"
    options = {"command": ["sh", "solve"]}
    campaign, trace = fitted(from_pest(write_case(solver.folder, change), **options), 1000)
    assert report(trace, campaign.surrogate()).ok
    assert_moments(trace.posterior["parameters"], 0.6 / (2 + 1 / 9), (2 + 1 / 9) ** -0.5)
    with pytest.raises(RuntimeError, match="has changed"):
        fitted(
            from_pest(
                write_case(solver.folder, change, ("fixed relative 0", "fixed r 1")), **options
            )
        )
