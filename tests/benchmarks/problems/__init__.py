"""Posteriors with known answers. `PROBLEMS[name]().model(form)` is a PyMC model."""

from functools import partial

from tests.benchmarks.problems import bent, mixtures, posteriordb, regressions
from tests.benchmarks.problems.base import FORMS, Problem
from tests.benchmarks.problems.heat import Heat
from tests.benchmarks.problems.saturating import Saturating
from tests.benchmarks.problems.small import Curved, Epidemic, TwoModes
from tests.benchmarks.problems.solvable import Gaussian, HeavyTails, Skewed

PROBLEMS = {
    "gaussian": Gaussian,
    "curved": Curved,
    "epidemic": Epidemic,
    "heavy_tails": HeavyTails,
    "two_modes": TwoModes,
    "heat": partial(Heat, dimension=12, n_sensors=10, n_times=5),
}

ON_REQUEST = {
    "saturating": Saturating,
    "hierarchy": bent.Hierarchy,
    "map": bent.Map,
    "bananas": bent.Bananas,
}

POSTERIORS = {
    "lynx_hare": posteriordb.LynxHare,
    "garch": posteriordb.Garch,
    "autoregression": posteriordb.Autoregression,
    "eight_schools": posteriordb.EightSchools,
    "gp_regression": posteriordb.GaussianProcess,
    "correlated_regression": regressions.Correlated,
    "kid_score": regressions.KidScore,
    "earnings": regressions.Earnings,
    "mesquite": regressions.Mesquite,
    "election": regressions.Election,
    "normal_mixture": mixtures.NormalMixture,
    "hmm_normal": mixtures.NormalHMM,
    "hmm_drive": mixtures.Drive,
}

DEFAULTS = (*PROBLEMS, "lynx_hare", "garch", "autoregression", "eight_schools")


def find_posteriors(folder):
    """Those of `POSTERIORS` whose data and draws are in `folder`, by name, as in `PROBLEMS`."""
    return {
        name: partial(problem, folder)
        for name, problem in POSTERIORS.items()
        if all(path.exists() for path in problem.files(folder))
    }


__all__ = [
    "DEFAULTS",
    "FORMS",
    "ON_REQUEST",
    "POSTERIORS",
    "PROBLEMS",
    "Heat",
    "Problem",
    "Skewed",
    "find_posteriors",
]
