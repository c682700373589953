"""Posteriors with known answers. `PROBLEMS[name]().model(form)` is a PyMC model."""

from functools import partial

from tests.benchmarks.problems.base import FORMS, Problem
from tests.benchmarks.problems.heat import Heat
from tests.benchmarks.problems.posteriordb import find_posteriors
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

__all__ = ["FORMS", "PROBLEMS", "Heat", "Problem", "Skewed", "find_posteriors"]
