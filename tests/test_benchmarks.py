"""The benchmark's own problems and statistics, against plain calculations."""

from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

from tests.benchmarks import __main__ as command
from tests.benchmarks.problems import POSTERIORS, PROBLEMS, posteriordb, saturating
from tests.benchmarks.suites import calibration, trust


def with_data(name, **data):
    problem = object.__new__(POSTERIORS[name])
    problem.prepare(**{key: np.array(value) for key, value in data.items()})
    return problem


@pytest.fixture
def database(tmp_path, monkeypatch):
    """A folder with every posterior's files, which are empty and are not read."""
    monkeypatch.setattr(posteriordb.Published, "__init__", lambda self, folder: None)
    monkeypatch.setattr(command, "PROBLEMS", dict.fromkeys(PROBLEMS, object))  # Slow to build.
    for problem in POSTERIORS.values():
        for path in problem.files(tmp_path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    return str(tmp_path)


def test_trust_has_thirteen_posteriors_and_the_other_suites_ten_problems(database):
    options = command.parse(["--posteriordb", database])
    assert len(options.posteriors) == 13
    assert list(options.problems) == [*PROBLEMS, *list(POSTERIORS)[:4]]


def test_named_problems_replace_the_defaults(database):
    options = command.parse(["--posteriordb", database, "--problems", "saturating", "mesquite"])
    assert list(options.problems) == list(options.posteriors) == ["saturating", "mesquite"]


def test_trust_counts_each_verdict(monkeypatch, capsys):
    def measure(problem, form, seed):
        return {1: (True, True, 0.1), 2: (True, False, 0.2), 3: (False, True, 0.6)}[seed]

    monkeypatch.setattr(trust, "measure", measure)
    trust.run(command.parse(["--problems", "curved", "--seeds", "1", "2", "3", "4"]))
    assert capsys.readouterr().out.endswith("| All | - | - | 2 | 2 | 0 | 2 | 2 | 0.2 |\n")


def test_the_forward_filter_sums_over_every_path():
    y, to_first, means = np.array([2.5, 5.1, 4.0, 6.2]), np.array([0.7, 0.2]), np.array([3.0, 6.0])
    transitions = np.column_stack([to_first, 1 - to_first])
    total = sum(
        transitions[path[:-1], path[1:]].prod() * stats.norm.pdf(y, means[path]).prod() / 2
        for path in map(list, product((0, 1), repeat=len(y)))
    )
    loglik = with_data("hmm_normal", y=y).loglik(np.append(to_first, means))
    assert loglik == pytest.approx(np.log(total))


def test_the_forecasts_of_a_gp_multiply_to_its_joint_density():
    x, y = np.array([0.0, 1.0, 3.0]), np.array([0.5, -1.0, 2.0])
    K = 1.5**2 * np.exp(-(np.subtract.outer(x, x) ** 2) / 8) + 0.3 * np.eye(3)
    loglik = with_data("gp_regression", x=x, y=y).loglik(np.array([2.0, 1.5, 0.3]))
    assert loglik == pytest.approx(stats.multivariate_normal(cov=K).logpdf(y))


@pytest.mark.parametrize(("k_a", "K_m", "V_max"), [(0.8, 2.0, 1.2), (0.3, 0.01, 100.0)])
def test_saturating_elimination_follows_its_equation(k_a, K_m, V_max):
    def slope(t, c):
        return k_a * saturating.DOSE * np.exp(-k_a * t) - V_max * c / (K_m + c)

    times = saturating.INTERVAL * np.arange(1, saturating.N_SAMPLES + 1)
    exact = solve_ivp(slope, (0, times[-1]), [0.0], "LSODA", times, rtol=1e-8, atol=1e-12).y[0]
    # Backward Euler is of first order, and its step is a sixteenth.
    np.testing.assert_allclose(saturating.concentrations(k_a, K_m, V_max), exact, rtol=0.02)


@pytest.mark.parametrize(
    ("weight", "variance", "is_calibrated"),
    [(0.9, 0.1, True), (0.9, 0.02, False), (0.0, 1.0, False)],
    ids=["posterior", "too narrow", "prior"],
)
def test_calibration_passes_only_the_posterior(weight, variance, is_calibrated):
    def replicate(rng):
        truth = rng.normal(size=1)
        y = rng.normal(truth[0], 1 / 3)
        draws = rng.normal(weight * y, np.sqrt(variance), (400, 1))
        return calibration.ranks(truth, draws, lambda x: -((x[0] - y) ** 2))

    ranks = [replicate(rng) for rng in np.random.default_rng(0).spawn(100)]
    assert (calibration.uniformity(ranks) > 0.001) == is_calibrated
